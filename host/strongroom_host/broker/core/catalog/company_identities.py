"""Identities that a company's CA vouches for.

Each identity is one subject of one company. It may use any number of certificates, and none of them
is stored. Its name and roles come from broker.toml. No RPC creates such an identity, or binds a
subject to one.
"""

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.transaction import Actor, Transaction, new_id
from strongroom_host.broker.settings.company import NAME_HINT, Member
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_name


def authenticate(tx: Transaction, member: Member, sha256: str) -> Actor:
    if actor := recognise(tx, member, sha256):
        return actor
    roles = member.rule.role_numbers
    if not (identity := holder_of(tx, member)):
        _require_room(tx, member)
        _require_name(tx, member)
        bound = {"company": member.company, "subject": member.subject}
        identity = identities.create(tx, member.name, roles, new_id("id"), **bound)
    else:
        if identity.name != member.name:
            _require_name(tx, member)
            identities.record_name(tx, member.name, identity.id, member.company, member.subject)
        shown = identities.role_names(roles)
        tx.log("identity.changed", identity=identity.id, name=member.name, roles=shown)
    return Actor(identity.id, member.name, frozenset(roles), sha256)


def holder_of(authority: Authority, member: Member) -> Identity | None:
    """The identity of this subject, even if it is revoked."""
    return authority.find_by(Identity, company_subject=f"{member.company} {member.subject}")


def enrol_named(tx: Transaction) -> list[str]:
    """Creates the identities that rules name without a wildcard, and returns any problems.

    Owners can then grant to them before their first call.
    """
    settings, problems = tx.settings.company, []
    for company, rule in settings.rules:
        rules = (named for named in settings.root[company].identities if named.kind == rule.kind)
        if (
            "*" not in rule.name
            and next(matching for matching in rules if matching.name_for(rule.pattern)) is rule
        ):
            try:
                authenticate(
                    tx, Member(company, f"{rule.kind}:{rule.pattern}", rule.name, rule), ""
                )
            except StrongroomError as error:
                problems.append(f"In [company.{company}]: {error}")
    return problems


def readmit(tx: Transaction, name: str) -> list[str]:
    """Lets the subjects that were revoked under this name come back, as new identities."""
    found = [
        identity
        for identity in tx.where(Identity, names=name)
        if identity.name == name and identity.revoked and identity.company
    ]
    if not found:
        message = f"No company identity named {quoted(name)} has been revoked."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom identity list`.")
    for revoked in found:
        tx.log(
            "identity.readmitted",
            identity=revoked.id,
            company=revoked.company,
            subject=revoked.subject,
        )
    return [identity.subject for identity in found]


def _require_room(tx: Transaction, member: Member) -> None:
    most = tx.settings.company.root[member.company].max_identities
    if tx.count(Identity, company=member.company) >= most:
        message = f"The company {member.company} has reached its `max_identities`, {most}."
        raise StrongroomError(Code.UNAUTHENTICATED, message, "Ask the operator to raise it.")


def _require_name(tx: Transaction, member: Member) -> None:
    try:
        name = check_name(member.name, "identity")
    except StrongroomError as error:
        hint = "Ask the operator for a rule that names this subject."
        raise StrongroomError(Code.UNAUTHENTICATED, error.message, hint) from None
    kept = tx.settings.company.keeper_of(name) == (member.company, member.rule)
    if not kept or tx.find_by(Identity, live_name=name):
        message = (
            f"{quoted(member.subject)} would be named '{name}', but that name is someone else's."
        )
        raise StrongroomError(Code.UNAUTHENTICATED, message, NAME_HINT)


def recognise(authority: Authority, member: Member, sha256: str) -> Actor | None:
    """The actor, or None if the identity is new or its name or roles have changed.

    In that case call `authenticate`, which records the change.
    """
    identity, roles = holder_of(authority, member), tuple(member.rule.role_numbers)
    if identity and identity.revoked:
        message = f"The identity '{identity.name}' has been revoked."
        raise StrongroomError(
            Code.UNAUTHENTICATED,
            message,
            "A new certificate does not restore it. Ask an admin to readmit it.",
        )
    if identity and (identity.name, {*identity.roles}) == (member.name, {*roles}):
        return Actor(identity.id, member.name, frozenset(roles), sha256)
    return None
