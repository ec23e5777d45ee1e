"""Identities, and the certificates that belong to them.

No RPC issues a certificate for an identity that someone else has claimed. So an admin can create
and revoke identities, but cannot impersonate one.

A fleet is an identity that nobody claims. Each use of its invitation creates a worker's identity.
That identity expires unless it is renewed, because autoscaled workers disappear without notice.
"""

import re
import secrets
from collections.abc import Iterable
from datetime import datetime, timedelta

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import names
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.core.transaction import (
    BROKER,
    Actor,
    Transaction,
    new_id,
    not_found,
    timestamp,
)
from strongroom_host.broker.settings.sso import SUBJECT_PREFIX
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_name
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_UNSPECIFIED, ROLE_WORKER, Role

ROLES = frozenset(Role.values()) - {ROLE_UNSPECIFIED}
HUMAN_ROLES = ROLES - {ROLE_WORKER}
MAX_FLEET = 10_000  # live identities

_MAX_FLEET_NAME = 52  # leaves room for a worker's suffix

_KIND = names.Kind.IDENTITY
MAX_CERTIFICATES = 1000  # per identity; one more ends the certificate that would expire first
CERTIFICATE_LIFE, INVITATION_LIFE = timedelta(days=365), timedelta(days=7)
_FLEET_TOKEN_LIFE, _FLEET_CERTIFICATE_LIFE = timedelta(days=90), timedelta(days=7)
_FINGERPRINT = re.compile("[0-9a-fA-F]{64}")  # longer than any name
_SUBJECT = re.compile("([a-z0-9._-]+):((?:uri|dns|email|subject|oidc):.+)")
_ASK_THEM = "Ask them, and not an admin, for what `strongroom identity fingerprint` prints"


def recognise(authority: Authority, sha256: str, now: datetime) -> Actor | None:
    """The actor for a certificate.

    Checked on every call, because a connection can outlast its certificate.

    Returns None on the first use of a certificate that supersedes others. In that case call
    `authenticate`, which records the change.
    """
    certificate = authority.find(Certificate, sha256)
    if (
        not certificate
        or certificate.expires < now
        or not is_live(authority, certificate.identity_id)
    ):
        message = "This certificate or invitation is revoked, replaced, expired or already used."
        hint = "Ask an admin for a new invitation. If you use single sign-on, sign in again."
        raise StrongroomError(Code.UNAUTHENTICATED, message, hint)
    identity = authority.get(Identity, certificate.identity_id)
    roles = frozenset(() if certificate.invitation else identity.roles)
    actor = Actor(identity.id, identity.name, roles, sha256, certificate.invitation)
    return None if certificate.supersedes else actor


def authenticate(tx: Transaction, sha256: str) -> Actor:
    if actor := recognise(tx, sha256, tx.now):
        return actor
    certificate = tx.get(Certificate, sha256)
    tx.drop(*tx.where(Certificate, identity_id=certificate.identity_id))
    tx.put(certificate.replace(supersedes=False))
    tx.log("certificate.superseded", identity=certificate.identity_id, by=sha256)
    return authenticate(tx, sha256)


def holder_of(tx: Transaction, sha256: str) -> Identity | None:
    """The identity that has this certificate, even if it is revoked or the certificate expired."""
    certificate = tx.find(Certificate, sha256)
    return tx.get(Identity, certificate.identity_id) if certificate else None


def require_live(tx: Transaction, identity_id: str) -> None:
    if (identity := tx.get(Identity, identity_id)).revoked:
        message = f"The identity '{identity.name}' has been revoked."
        raise StrongroomError(Code.UNAUTHENTICATED, message)


def is_live(authority: Authority, identity_id: str) -> bool:
    return bool((identity := authority.find(Identity, identity_id)) and not identity.revoked)


def signs_in(identity: Identity) -> bool:
    """Whether the identity gets its certificates by single sign-on."""
    return identity.subject.startswith(SUBJECT_PREFIX)


def is_still_valid(authority: Authority, actor: Actor) -> bool:
    """Whether the identity is not revoked and its certificate not replaced. Expiry is ignored."""
    return is_live(authority, actor.id) and bool(
        authority.find(Certificate, actor.certificate) or authority.get(Identity, actor.id).company
    )


def expiry_of(tx: Transaction, identity_id: str) -> datetime | None:
    """When the identity's last certificate expires. None until it accepts its invitation."""
    own = tx.where(Certificate, identity_id=identity_id)
    return max(
        (certificate.expires for certificate in own if not certificate.invitation), default=None
    )


def resolve_for_grant(tx: Transaction, reference: str) -> Identity:
    """The identity to which the actor wants to give something.

    A sealed broker requires a fingerprint or a company subject.
    """
    is_proof = (
        "@" in reference or _FINGERPRINT.fullmatch(reference) or _SUBJECT.fullmatch(reference)
    )
    if tx.settings.sealed and not is_proof and reference not in (tx.actor.id, tx.actor.name):
        message = (
            f"{quoted(reference)} needs a fingerprint, as an admin of a sealed broker can give "
            "a name to anyone."
        )
        hint = (
            f"{_ASK_THEM}, and give that. For a company's identity, you can give COMPANY:SUBJECT "
            "instead."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    return resolve(tx, reference)


def require_fingerprints(
    tx: Transaction, identity_ids: Iterable[str], references: Iterable[str]
) -> None:
    """On a sealed broker, requires a fingerprint or subject for each id that is given access.

    Policy text has only ids, so `references` must show who the actor believes each one is.
    """
    known = {resolve_for_grant(tx, reference).id for reference in references}
    if whom := sorted(needing_fingerprints(tx, {*identity_ids} - known).values()):
        message = (
            f"That needs the fingerprint of {' and of '.join(whom)}, as an admin of a sealed "
            "broker can give a name to anyone."
        )
        options = " ".join(f"--identity {name}@FINGERPRINT" for name in whom)
        raise StrongroomError(Code.INVALID_ARGUMENT, message, f"{_ASK_THEM}, and add {options}.")


def needing_fingerprints(tx: Transaction, identity_ids: set[str]) -> dict[str, str]:
    """Whom the actor must identify by fingerprint to give them access: their names, by id."""
    if not tx.settings.sealed:
        return {}
    return {
        identity_id: name_of(tx, identity_id)
        for identity_id in identity_ids - {tx.actor.id}
        if is_live(tx, identity_id)
    }


def resolve(tx: Transaction, reference: str) -> Identity:
    """Finds an identity by NAME, NAME@FINGERPRINT, FINGERPRINT, COMPANY:SUBJECT or id.

    Checks any fingerprint, and refuses a bare name that was reused. See also `resolve_for_grant`.
    """
    identity = resolve_unchecked(tx, reference)
    name, pinned, fingerprint = reference.partition("@")
    if _SUBJECT.fullmatch(reference):
        return identity
    if _FINGERPRINT.fullmatch(reference):
        require_fingerprint(tx, identity, reference)
    elif pinned:
        require_fingerprint(tx, identity, fingerprint)
    elif identity.id not in (name, tx.actor.id) and names.is_reused(tx, _KIND, name):
        hint = (
            "Ask the person you mean for their id, or for what `strongroom identity fingerprint` "
            "prints. Give that instead of the name."
        )
        raise names.reused(_KIND, name, hint)
    return identity


def resolve_unchecked(tx: Transaction, reference: str) -> Identity:
    """Like `resolve`, but without its checks. Use it only to take access away."""
    if subject := _SUBJECT.fullmatch(reference):
        found = {
            identity.id
            for identity in tx.where(Identity, company_subject=" ".join(subject.groups()))
        }
    elif _FINGERPRINT.fullmatch(reference):
        certificates = tx.where(Certificate, public_key=reference.lower())
        found = {
            certificate.identity_id for certificate in certificates if not certificate.invitation
        }
    else:
        return find(tx, reference.partition("@")[0])
    if len(live := [identity_id for identity_id in found if is_live(tx, identity_id)]) != 1:
        message = f"{quoted(reference)} is not the key or the subject of exactly one identity."
        raise StrongroomError(Code.NOT_FOUND, message, f"{_ASK_THEM}, and give all of it.")
    return tx.get(Identity, live[0])


def find(tx: Transaction, reference: str) -> Identity:
    """The live identity with this id or current name."""
    if names.is_id(_KIND, reference):
        identity = tx.find(Identity, reference)
    else:
        identity = tx.find_by(Identity, live_name=reference)
    if identity and not identity.revoked:
        return identity
    raise not_found("identity", reference)


def require_fingerprint(tx: Transaction, identity: Identity, given: str) -> str:
    """Raises unless the fingerprint is this identity's.

    Returns it in lower case, without colons.
    """
    holder = holder_of(tx, fingerprint := given.replace(":", "").lower())
    of_a_company = identity.company and fingerprint == pem.subject_fingerprint(
        identity.company, identity.subject
    )
    of_a_certificate = not tx.settings.sealed and holder and holder.id == identity.id
    keys = _keys_of(tx, identity.id)
    if not (of_a_company or of_a_certificate or fingerprint in keys):
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"The identity named {identity.name} has no certificate with that fingerprint.",
            "Ask them again for `strongroom identity fingerprint`. If it is the same, someone else "
            "holds that name.",
        )
    # An admin could accept the invitation, then renew with a certificate request that the victim
    # had signed. The identity would then have both their keys.
    if tx.settings.sealed and len(keys) > 1:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"The identity named {identity.name} has {len(keys)} keys, and a fingerprint "
            "identifies the holder of only one of them.",
            "Ask them to run `strongroom identity renew`, which ends their other keys, and then "
            "to give you the new fingerprint.",
        )
    return fingerprint


def with_fingerprint(tx: Transaction, identity_id: str) -> str:
    """NAME@FINGERPRINT, to compare with what the holder reports.

    Only NAME, unless the identity has exactly one key.
    """
    identity, keys = tx.get(Identity, identity_id), _keys_of(tx, identity_id)
    if identity.company:
        keys = {pem.subject_fingerprint(identity.company, identity.subject)}
    return name_of(tx, identity_id) + (f"@{min(keys)}" if len(keys) == 1 else "")


def _keys_of(tx: Transaction, identity_id: str) -> set[str]:
    """The keys that can act as this identity.

    An invitation's key is left out, because the admin who made the invitation has it.
    """
    return {
        certificate.public_key
        for certificate in tx.where(Certificate, identity_id=identity_id)
        if certificate.public_key and not certificate.invitation and certificate.expires >= tx.now
    }


def name_for_review(tx: Transaction, identity_id: str) -> str:
    """The name to show an owner who is asked to sign for an identity that someone else chose.

    It warns of a reused name.
    """
    name = name_of(tx, identity_id)
    return name + " (NOT THE FIRST OF THAT NAME)" * names.is_reused(tx, _KIND, name)


def for_a_command(tx: Transaction, identity_id: str) -> str:
    """How a command must name this identity: by name, or by id if that name has been reused."""
    name = name_of(tx, identity_id)
    if tx.settings.sealed:  # the owner must get the fingerprint from its holder
        return f"{name}@FINGERPRINT"
    return identity_id if names.is_reused(tx, _KIND, name) else name


def record_name(tx: Transaction, name: str, identity_id: str, company: str, subject: str) -> None:
    """Records who has a name.

    A company identity is recorded by its subject, which no admin can take over, so readmitting it
    does not count as reusing the name.
    """
    names.record(tx, _KIND, name, f"{company} {subject}" if company else identity_id)


def with_role(tx: Transaction, role: int) -> list[str]:
    """The ids of the live identities that have this role."""
    return [identity.id for identity in tx.where(Identity, live_roles=role)]


def name_of(tx: Transaction, identity_id: str) -> str:
    identity = tx.find(Identity, identity_id)
    return identity.name + " (revoked)" * identity.revoked if identity else ""


def describe(tx: Transaction, identity_id: str) -> pb.Identity:
    identity = tx.get(Identity, identity_id)
    return pb.Identity(
        id=identity.id,
        name=identity.name,
        roles=map(Role.ValueType, identity.roles),
        create_time=timestamp(identity.created),
        expire_time=timestamp(expiry_of(tx, identity_id)),
        revoked=identity.revoked,
        company=identity.company,
        subject=identity.subject,
        fleet_id=identity.fleet_id,
    )


def create(
    tx: Transaction, name: str, roles: Iterable[int], identity_id: str, **facts: str
) -> Identity:
    roles = sorted(set(roles))
    if not roles or not ROLES.issuperset(roles) or (ROLE_WORKER in roles and len(roles) > 1):
        message = "An identity needs at least one role, and a worker can have no other."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Choose with --role.")
    if tx.find_by(Identity, live_name=check_name(name, "identity")):
        raise StrongroomError(Code.ALREADY_EXISTS, f"There is already an identity named '{name}'.")
    record_name(tx, name, identity_id, facts.get("company", ""), facts.get("subject", ""))
    tx.log("identity.created", identity=identity_id, name=name, roles=role_names(roles), **facts)
    return tx.get(Identity, identity_id)


def role_names(roles: Iterable[int]) -> list[str]:
    return [Role.Name(Role.ValueType(role)) for role in roles]


def life_of_a_certificate(tx: Transaction, identity_id: str, *, invitation: bool) -> timedelta:
    """How long a new certificate is valid.

    Raises for a company identity. Otherwise a one-hour company certificate could be traded for a
    one-year certificate that the company cannot revoke.
    """
    if (identity := tx.get(Identity, identity_id)).company:
        message = f"This identity's certificates come from the company {identity.company}."
        hint = (
            "Run `strongroom login --sso`."
            if signs_in(identity)
            else "Get a new certificate from that company's CA."
        )
        raise StrongroomError(Code.ACCESS_REFUSED, message, hint)
    if invitation:
        return _FLEET_TOKEN_LIFE if identity.fleet_id == identity.id else INVITATION_LIFE
    return _FLEET_CERTIFICATE_LIFE if identity.fleet_id else CERTIFICATE_LIFE


def record_certificate(tx: Transaction, certificate: Certificate) -> None:
    if tx.count(Certificate, identity_id=certificate.identity_id) >= MAX_CERTIFICATES:
        own = tx.where(Certificate, identity_id=certificate.identity_id)
        tx.drop(min(own, key=lambda earlier: earlier.expires))
    tx.put(certificate)
    tx.log(
        "certificate.issued",
        sha256=certificate.id,
        identity_id=certificate.identity_id,
        invitation=certificate.invitation,
        expires=certificate.expires,
    )


def spend_invitation(tx: Transaction) -> str:
    """Uses the actor's invitation, and returns the id of the identity that they now hold."""
    authenticate(tx, tx.actor.certificate)  # check again in the transaction that uses it up
    if tx.get(Identity, tx.actor.id).fleet_id == tx.actor.id:
        return _join_fleet(tx)
    tx.drop(*tx.where(Certificate, identity_id=tx.actor.id))
    return tx.actor.id


def create_identity(
    tx: Transaction, request: pb.CreateIdentityRequest
) -> tuple[Identity, timedelta | None]:
    """Returns the new identity, and the invitation's lifetime if the request sets one."""
    _require_unreserved(tx, request.name)
    identity_id, life = new_id("id"), None
    if request.HasField("token_expire_time"):
        seconds = request.token_expire_time.seconds - tx.now.timestamp()
        if not 0 < seconds <= CERTIFICATE_LIFE.total_seconds():
            message = f"A token must expire in the future, and within {CERTIFICATE_LIFE.days} days."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Change --expires.")
        life = timedelta(seconds=seconds)
    if request.reusable and {*request.roles} != {ROLE_WORKER}:
        message = "Only workers can share a token."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use --role worker alone.")
    if request.reusable and len(request.name) > _MAX_FLEET_NAME:
        message = (
            f"A fleet's name has at most {_MAX_FLEET_NAME} characters, and this one has "
            f"{len(request.name)}."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Choose a shorter name.")
    facts = {"fleet": identity_id} if request.reusable else {}
    return create(tx, request.name, request.roles, identity_id, **facts), life


def revoke_identity(
    tx: Transaction, request: pb.RevokeIdentityRequest
) -> pb.RevokeIdentityResponse:
    identity = find(tx, request.name)
    if identity.id == tx.constants.embedded_worker:
        message = "The embedded worker cannot be revoked."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "To run without it, use `strongroom serve --no-worker`."
        )
    if tx.actor != BROKER:  # during a restore the actor is the broker
        require_live(tx, tx.actor.id)
    # The broker does not store company certificates. So a company's admin counts as a remaining
    # admin only when making this request.
    if not any(
        admin == tx.actor.id or (expiry_of(tx, admin) or tx.now) > tx.now
        for admin in with_role(tx, ROLE_ADMIN)
        if admin != identity.id
    ):
        message = f"'{identity.name}' is the last admin."
        raise StrongroomError(Code.CONFLICT, message, "Add another admin first.")
    fleet = [member.id for member in tx.where(Identity, live_fleet=identity.id)]
    for ended in dict.fromkeys([identity.id, *fleet]):
        tx.log("identity.revoked", identity=ended)
    return pb.RevokeIdentityResponse(identity=describe(tx, identity.id))


def list_identities(
    tx: Transaction, request: pb.ListIdentitiesRequest
) -> pb.ListIdentitiesResponse:
    shown = (
        identity
        for identity in tx.values(Identity)
        if not identity.revoked or identity.fleet_id in ("", identity.id)
    )
    found, token = paging.page(shown, request)
    messages = [describe(tx, identity.id) for identity in found]
    return pb.ListIdentitiesResponse(identities=messages, next_page_token=token)


def _join_fleet(tx: Transaction) -> str:
    """Creates a worker's identity in the calling fleet, and returns its id."""
    fleet = tx.actor
    for member in tx.where(Identity, live_fleet=fleet.id):
        expiry = expiry_of(tx, member.id)
        if member.id != fleet.id and (not expiry or expiry < tx.now):
            tx.log("identity.revoked", identity=member.id, lapsed=True)
    # The count includes the fleet's own identity.
    if tx.count(Identity, live_fleet=fleet.id) > MAX_FLEET:
        message = f"The fleet '{fleet.name}' has {MAX_FLEET} identities, which is the limit."
        raise StrongroomError(Code.TOO_LARGE, message, "Create another fleet, and revoke this one.")
    _require_unreserved(tx, name := f"{fleet.name}-{secrets.token_hex(5)}")
    return create(tx, name, [ROLE_WORKER], new_id("id"), fleet=fleet.id).id


def _require_unreserved(tx: Transaction, name: str) -> None:
    by_rule = tx.settings.company.keeper_of(name)
    if keeper := by_rule[0] if by_rule else tx.settings.sso.keeper_of(name):
        message = f"The name {quoted(name)} is reserved for the company {keeper}."
        raise StrongroomError(Code.ALREADY_EXISTS, message)
