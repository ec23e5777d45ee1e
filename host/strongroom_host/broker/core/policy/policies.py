"""Stored policies. Every version is kept, and only valid text is stored.

A policy changes in two ways. `store` applies a change that one owner may make alone, and turns any
other into a proposal. `enact` takes a mandate, which needs the owners' signatures.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from strongroom_attestation import schemas
from strongroom_attestation.mandate import Charter, Mandate, sha256
from strongroom_attestation.policy import counters, domains, exceptions, grants, permits, rules
from strongroom_attestation.policy.evaluate import SCHEMA_TEXT, Policy, load
from strongroom_attestation.policy.narrowing import narrows
from strongroom_attestation.policy.question import OPERATOR, Edition
from strongroom_host.broker.core.catalog import agents, datasets, identities, proposals, secrets
from strongroom_host.broker.core.policy import sealed_policies
from strongroom_host.broker.core.records.governance import PolicyVersion, StoredPolicy
from strongroom_host.broker.core.transaction import Transaction, lost, timestamp
from strongroom_host.gateway import addresses, scanning
from strongroom_host.gateway.destination import METHODS
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most, check_name
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR, ROLE_OWNER

MAX_PATTERNS = 32
MAX_WARNINGS = 100


@dataclass(frozen=True)
class Governance:
    """A dataset's charter, with the policy's text in place of its hash."""

    version: int
    cedar: str
    owners: list[str]
    quorum: int

    @property
    def charter(self) -> Charter:
        return Charter(self.version, sha256(self.cedar), self.owners, self.quorum)


def current(tx: Transaction, scope: str) -> StoredPolicy:
    return tx.find(StoredPolicy, scope) or StoredPolicy(scope)


def as_of(tx: Transaction, scope: str, version: int) -> StoredPolicy:
    """The policy at this version. Version 0 means the one in force."""
    if version in (0, (latest := current(tx, scope)).version):
        return latest
    if not 0 < version < latest.version:
        raise StrongroomError(
            Code.NOT_FOUND,
            f"The policy has no version {version}.",
            f"Its latest version is {latest.version}.",
        )
    return archived(tx, scope, version).policy


def archived(tx: Transaction, scope: str, version: int) -> PolicyVersion:
    if not (found := tx.recall(PolicyVersion, scope, version)):
        raise lost(f"version {version} of the policy")
    return found


def in_force(tx: Transaction, scope: str) -> Edition:
    stored = current(tx, scope)
    return Edition(stored.version, tx.parsed(stored.cedar))


def governance(tx: Transaction, dataset_id: str) -> Governance:
    stored, owners = current(tx, dataset_id), datasets.owners_of(tx, dataset_id)
    return Governance(stored.version, stored.cedar, owners, datasets.quorum_of(tx, dataset_id))


def store(tx: Transaction, scope: str, cedar: str, *, by_a_task: bool = False) -> str:
    """Returns "" if the text is now in force, or the id of a proposal if owners must sign it."""
    policy, old = validate(cedar), current(tx, scope)
    refuse_new_mistakes(tx, scope, policy)
    sealed_policies.require_allowed(tx, scope, old.cedar, cedar)
    mandate = _mandate_for_a_narrowing(old)
    # Setting a quorum makes a version. With no version yet, the dataset is being created.
    shared = old.version and datasets.quorum_of(tx, scope) > 1
    if (shared or mandate) and not narrows(load(old.cedar), policy):
        if shared:
            return proposals.propose_policy(tx, scope, old.cedar, cedar)
        mandate = ""
    _write(tx, scope, old.version + 1, cedar, mandate, tx.actor.id if by_a_task else "")
    return ""


def enact(tx: Transaction, mandate: Mandate, cedar: str) -> None:
    scope, old, new = mandate.motion.dataset, mandate.motion.replaces, mandate.motion.result
    if governance(tx, scope).charter != old or validate(cedar).sha256 != new.policy:
        raise StrongroomError(Code.CONFLICT, "The owners signed for another version or text.")
    _write(tx, scope, new.version, cedar, mandate.write())
    if (new.owners, new.quorum) != (old.owners, old.quorum):
        tx.log("owners.changed", dataset=scope, owners=new.owners, quorum=new.quorum)


def validate(cedar: str) -> Policy:
    exceptions.require_bounded(policy := load(cedar))
    _check_annotations(policy)
    counters.permits_with_counters(policy)
    return policy


def refuse_new_mistakes(tx: Transaction, scope: str, policy: Policy) -> None:
    """Refuses mistakes in new statements only.

    Otherwise a mistake in an existing statement would block every grant and revocation.
    """
    stored = set(in_force(tx, scope).policy.contents.values())
    new = [name for name, content in policy.contents.items() if content not in stored]
    for name, mistake in _mistakes(tx, policy, new):
        message = f"In {policy.label(name)}, {mistake.problem}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, mistake.remedy)


def _mistakes(
    tx: Transaction, policy: Policy, names: Iterable[str]
) -> Iterator[tuple[str, domains.Mistake]]:
    """The mistakes in the named statements.

    The operator's patterns count as defined, because they apply to every run.
    """
    defined = [kind for kind, _ in rules.patterns([policy, in_force(tx, OPERATOR).policy])]
    known = domains.of_facts([*scanning.BUILT_IN, scanning.UNSCANNED], defined, METHODS, _is_path)
    for name in names:
        yield from ((name, mistake) for mistake in domains.mistakes(policy.statements[name], known))


def _is_path(path: str) -> bool:
    try:
        return addresses.normalise(path) == path
    except ValueError:
        return False


def _warnings(tx: Transaction, policy: Policy) -> list[str]:
    return [
        f"In {policy.label(name)}, {mistake.problem}, so it may not do what was meant. "
        f"{mistake.remedy} Correct it with `strongroom policy set`."
        for name, mistake in islice(_mistakes(tx, policy, policy.statements), MAX_WARNINGS)
    ]


def _write(
    tx: Transaction, scope: str, version: int, cedar: str, mandate: str, task_of: str = ""
) -> None:
    stored = tx.put(StoredPolicy(scope, version, cedar, tx.now, mandate))
    tx.archive(PolicyVersion(scope, version, stored, task_of))
    tx.next_number("policy change")
    signed = {"mandate": tx.cite(mandate)} if mandate else {}
    tx.log("policy.changed", scope=scope, version=version, sha256=tx.cite(cedar), **signed)


def _mandate_for_a_narrowing(old: StoredPolicy) -> str:
    """The mandate for a version that only narrows a signed policy.

    It includes the signed text, so that an auditor can compare the two.
    """
    if not old.mandate:
        return ""
    mandate, signed = Mandate.read(old.mandate)
    return mandate.write(old.cedar if signed is None else signed)


def _check_annotations(policy: Policy) -> None:
    check_at_most(len(rules.patterns([policy])), MAX_PATTERNS, "The number of patterns", "")
    for text in rules.schemas([policy]).values():
        schemas.load(text)
    for name, notes in policy.annotations.items():
        if notes.keys().isdisjoint((rules.DETECT, rules.PATTERN, rules.REDACT)):
            continue
        kind = check_name(notes.get(rules.DETECT) or "", "@detect")
        if kind == scanning.UNSCANNED or (
            rules.PATTERN not in notes and kind not in scanning.BUILT_IN
        ):
            message = (
                f"'{kind}' is not a built-in detector and has no pattern, or is a reserved name."
            )
            hint = f"Write NAME=PATTERN, or use one of {', '.join(scanning.BUILT_IN)}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        if rules.REDACT in notes and policy.statements[name]["effect"] != "forbid":
            raise StrongroomError(
                Code.INVALID_ARGUMENT,
                f"@redact is allowed only on a forbid, and {policy.label(name)} is a permit.",
                "Move @redact to a forbid.",
            )
        if rules.PATTERN in notes:
            scanning.check_pattern(notes[rules.PATTERN] or "")


def scope_named(tx: Transaction, name: str, *, own: bool) -> str:
    """The id of a dataset or a secret. With `own`, the actor must own it."""
    if name.startswith(secrets.PREFIX):
        return (secrets.owned if own else secrets.named)(tx, name).id
    return (datasets.owned if own else datasets.named)(tx, name).id


def readable_scope(tx: Transaction, dataset: str) -> str:
    if dataset:
        return scope_named(tx, dataset, own=not tx.actor.has(ROLE_AUDITOR))
    if not tx.actor.has(ROLE_ADMIN, ROLE_OWNER, ROLE_AUDITOR):
        message = "Only admins, owners and auditors read the operator's policy."
        raise StrongroomError(Code.ROLE_REFUSED, message)
    return OPERATOR


def get_policy(tx: Transaction, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
    scope = readable_scope(tx, request.dataset)
    return pb.GetPolicyResponse(policy=_message(tx, scope, request.dataset, request.version))


def set_policy(tx: Transaction, request: pb.SetPolicyRequest) -> pb.SetPolicyResponse:
    scope = writable_scope(tx, request.dataset)
    if request.replaces_version not in (0, version := current(tx, scope).version):
        message = f"The policy is at version {version}, not {request.replaces_version}."
        raise StrongroomError(
            Code.CONFLICT,
            message,
            "Read it again with `strongroom policy show`, and redo your change.",
        )
    old = current(tx, scope).cedar
    proposal = store(tx, scope, request.cedar)
    if scope != OPERATOR:
        permitted = permits.identities_in(permits.added(old, request.cedar))
        identities.require_fingerprints(tx, permitted, request.identities)
    return pb.SetPolicyResponse(policy=_message(tx, scope, request.dataset), proposal=proposal)


def writable_scope(tx: Transaction, dataset: str) -> str:
    if dataset:
        return scope_named(tx, dataset, own=True)
    if not tx.actor.has(ROLE_ADMIN):
        message = "With no dataset this changes the operator's policy, which needs the admin role."
        raise StrongroomError(Code.ROLE_REFUSED, message)
    return OPERATOR


def _message(tx: Transaction, scope: str, dataset: str, version: int = 0) -> pb.Policy:
    stored = as_of(tx, scope, version)
    return pb.Policy(
        dataset=dataset,
        scope=scope,
        version=stored.version,
        cedar=stored.cedar,
        schema=SCHEMA_TEXT,
        grants=[grant_message(tx, grant) for grant in grants.find_grants(stored.cedar)],
        update_time=timestamp(stored.created),
        warnings=_warnings(tx, load(stored.cedar)),
    )


def grant_message(tx: Transaction, grant: grants.Grant) -> pb.Grant:
    version = agents.measured(tx, grant.measurement)
    return pb.Grant(
        id=grant.id,
        caller_id=grant.caller,
        caller=identities.name_of(tx, grant.caller),
        agent=version.name if version else agents.name_of(tx, grant.agent),
        mrsigner=grant.signer,
        mrenclave=grant.measurement,
        cedar=grant.text,
    )


def changes(tx: Transaction) -> int:
    """A number that increases whenever any policy changes."""
    return tx.last_number("policy change")
