"""Asks for a version's grants again, for the same source and wheels on a new base.

A copy is the text of the old grant with another measurement and another id, so it has exactly the
old terms. It is made only if the review would label it base-only, and it permits nothing until the
dataset's owners approve it. The operator's policy takes no requests: a grant there is copied at
once if an admin is rebuilding, and otherwise left.
"""

from datetime import datetime

from strongroom_attestation.log.fold import Identity
from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy import grants, limits, syntax
from strongroom_attestation.policy.grants import Grant
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import blocks
from strongroom_host.broker.core.governance import grant_requests, reviews
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.policy.grant_overlaps import statements_in
from strongroom_host.broker.core.records.catalog import AgentVersion, Dataset
from strongroom_host.broker.core.records.governance import CopiedGrant, StoredPolicy
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN
from strongroom_proto.v1.agent_pb2 import RebuildAgentsResponse


def policies_naming(tx: Transaction, version: AgentVersion) -> list[StoredPolicy]:
    """The policies in force, of datasets and of the operator, that name its measurement."""
    naming = (policy for policy in tx.values(StoredPolicy) if version.mrenclave in policy.cedar)
    found = (policy for policy in naming if policy.id == OPERATOR or tx.find(Dataset, policy.id))
    return sorted(found, key=lambda policy: policy.id)


def carry_over(tx: Transaction, old: AgentVersion, new: AgentVersion) -> RebuildAgentsResponse:
    """Returns only counts, since an author may not read policies. Repeating it adds nothing."""
    counts = RebuildAgentsResponse()
    for scope, cedar in ((policy.id, policy.cedar) for policy in policies_naming(tx, old)):
        found = grants.find_grants(cedar)
        granted = [grant for grant in found if grant.measurement == new.mrenclave]
        counts.grants_left += _count_other_permits(cedar, found, old.mrenclave, new.mrenclave)
        for grant in found:
            if grant.measurement != old.mrenclave or not _can_apply(tx, scope, grant):
                continue
            copy = _copy(grant, new.mrenclave)
            if any(_overlap(copy, other) for other in granted) or _was_made(tx, scope, copy):
                continue
            if copy.measurement != new.mrenclave or not reviews.same_but_for_base(
                tx, cedar, copy, new
            ):
                counts.grants_left += 1
            elif scope != OPERATOR:
                counts.grants_requested += _request(tx, scope, copy)
            elif tx.actor.has(ROLE_ADMIN):
                operator_policy = policies.current(tx, OPERATOR).cedar
                policies.store(tx, OPERATOR, syntax.append(operator_policy, copy.text))
                tx.put(CopiedGrant(copy.id))
                counts.operator_grants_copied += 1
            else:
                counts.operator_grants_left += 1
    return counts


def _copy(grant: Grant, measurement: str) -> Grant:
    # An owner's grant and the operator's permit for its calls share an id, by which `revoke` finds
    # both. Deriving the new id from the old one keeps the two copies together.
    new_id = grants.ID_PREFIX + sha256(f"{grant.id} {measurement}")[:12]
    text = grant.text.replace(syntax.string(grant.measurement), syntax.string(measurement))
    return grants.find_grants(text.replace(syntax.string(grant.id), syntax.string(new_id)))[0]


def _request(tx: Transaction, dataset_id: str, copy: Grant) -> bool:
    """Returns False if the owners have been asked for the same already."""
    earlier = grant_requests.asked_for(tx, dataset_id, copy.measurement)
    if _terms(copy.text) in (_terms(request.cedar) for request in earlier):
        return False
    grant_requests.request_copy(tx, dataset_id, copy.text)
    return True


def _can_apply(tx: Transaction, scope: str, grant: Grant) -> bool:
    """False once a grant has expired, or its caller is revoked, or its dataset is destroyed."""
    first = statements_in(grant.text)[0]
    if first["effect"] != "permit":
        return False
    for condition in syntax.conditions(first):
        match condition:
            case {"<": {"left": fact, "right": {"datetime": [{"Value": str(expiry)}]}}}:
                is_expiry = syntax.fact_named(fact) == "time" and expiry.endswith("Z")
                if is_expiry and datetime.fromisoformat(expiry) <= tx.now:
                    return False
    if (caller := tx.find(Identity, grant.caller)) and caller.revoked:
        return False
    # What was made from a dataset outlives it.
    is_a_download = ("Action", Action.GET) in syntax.entities(first["action"])
    if is_a_download or "derived" in syntax.facts_used(first):
        return True
    try:
        blocks.require_intact(tx, scope)
    except StrongroomError:
        return False
    return True


def _overlap(copy: Grant, other: Grant) -> bool:
    """Grants add up, so the old terms would lift any that were since chosen for the new version."""
    first, second = statements_in(copy.text)[0], statements_in(other.text)[0]
    same_parties = all(first[part] == second[part] for part in ("principal", "resource"))
    # A grant to run and a grant of tracebacks may both give diagnostics, for different runs.
    copied, chosen = _read(copy), _read(other)
    shared = copied.abilities & chosen.abilities
    if limits.are_apart(copied, chosen, by=["output_name"]):
        return False
    return same_parties and bool(shared - {Action.DIAGNOSTICS, Action.FAILURE})


def _read(grant: Grant) -> limits.Terms:
    return limits.read(grants.find_grants(grant.text)[0], statements_in(grant.text))


def _was_made(tx: Transaction, scope: str, copy: Grant) -> bool:
    """A copy that has been revoked is not made again."""
    if scope == OPERATOR:
        return bool(tx.find(CopiedGrant, copy.id))
    asked = grant_requests.asked_for(tx, scope, copy.measurement)
    return any(request.state == "granted" and copy.id in request.cedar for request in asked)


def _count_other_permits(cedar: str, found: list[Grant], old: str, new: str) -> int:
    """Permits that were written by hand, and name the old measurement but not the new one.

    Those that share an id count as one, as a grant's statements do.
    """
    of_grants = {
        position for grant in found if grant.measurement == old for position in grant.positions
    }
    permits = {
        statement.get("annotations", {}).get("id") or position
        for position, statement in enumerate(statements_in(cedar))
        if position not in of_grants
        and statement["effect"] == "permit"
        and old in str(statement)
        and new not in str(statement)
    }
    return len(permits)


def _terms(cedar: str) -> list[syntax.Node]:
    return [statement | {"annotations": {}} for statement in statements_in(cedar)]
