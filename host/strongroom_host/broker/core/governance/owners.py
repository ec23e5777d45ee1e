"""Changes of a dataset's owners and quorum. Each is a signed proposal, even for a sole owner."""

from dataclasses import replace

from strongroom_attestation.log.fold import Identity, Ownership
from strongroom_attestation.policy import permits
from strongroom_attestation.policy.leaving import without_caller
from strongroom_host.broker.core.catalog import blocks, datasets, identities, proposals
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.governance import reconfirmation
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_at_most
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_OWNER

MAX_OWNERS = 32


def get_owners(tx: Transaction, request: pb.GetOwnersRequest) -> pb.GetOwnersResponse:
    policies.readable_scope(tx, (dataset := datasets.named(tx, request.dataset)).name)
    before = policies.governance(tx, dataset.id)
    response = pb.GetOwnersResponse(quorum=before.quorum, version=before.version)
    owners = (tx.get(Identity, owner_id) for owner_id in before.owners)
    for owner in sorted(owners, key=lambda owner: owner.name):
        response.owners.add(id=owner.id, name=owner.name, revoked=owner.revoked)
    return response


def propose_owners(tx: Transaction, request: pb.ProposeOwnersRequest) -> pb.ProposeOwnersResponse:
    dataset = datasets.owned(tx, request.dataset)
    before = policies.governance(tx, dataset.id)
    detail = {
        "add": [_newcomer(tx, *added) for added in sorted(request.add.items())],
        "remove": [_leaver(tx, before, name) for name in dict.fromkeys(request.remove)],
        "quorum": request.quorum,
    }
    _changed(tx, dataset.id, detail, before)
    return pb.ProposeOwnersResponse(
        proposal=proposals.propose(tx, dataset.id, proposals.OWNERS, detail)
    )


def adopt(tx: Transaction, request: pb.AdoptDatasetRequest) -> pb.AdoptDatasetResponse:
    dataset = datasets.owned(tx, request.dataset)
    if (request.id, request.version) != (dataset.id, policies.current(tx, dataset.id).version):
        message = (
            f"The policy or the owners of '{dataset.name}' have changed since they were shown."
        )
        raise StrongroomError(
            Code.CONFLICT, message, f"Run `strongroom dataset adopt {dataset.name}` again."
        )
    if tx.actor.id in tx.get(Ownership, dataset.id).newcomers:
        before = policies.governance(tx, dataset.id)
        others = {*before.owners, *permits.identities_in(permits.added("", before.cedar))}
        identities.require_fingerprints(tx, others, request.identities)
        tx.log("dataset.adopted", dataset=dataset.id, version=request.version)
    return pb.AdoptDatasetResponse()


def describe(detail: Detail) -> str:
    said = [f"Add the owner {added['name']}." for added in detail["add"]]
    said += [f"Remove the owner {removed['name']}." for removed in detail["remove"]]
    return " ".join(said + [f"Set the quorum to {detail['quorum']}."] * bool(detail["quorum"]))


def plan(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    return _changed(tx, proposal.dataset_id, proposal.detail, before)


def apply(tx: Transaction, proposal: Proposal) -> None:
    """Closes the proposals of removed owners, because nobody else could withdraw them."""
    leavers = {owner["id"] for owner in proposal.detail["remove"]}
    for other in proposals.of_dataset(tx, proposal.dataset_id):
        if other.proposer_id in leavers:
            proposals.close(tx, other, "superseded", by=proposal.id)


def _changed(tx: Transaction, dataset_id: str, detail: Detail, before: Governance) -> Governance:
    for newcomer in detail["add"]:
        if newcomer["id"] in before.owners or not identities.is_live(tx, newcomer["id"]):
            raise _invalid(f"{newcomer['name']} is an owner already, or has been revoked.")
    added, removed = ({named["id"] for named in detail[which]} for which in ("add", "remove"))
    reconfirmation.require_leavers_confirmed(tx, dataset_id, removed.intersection(before.owners))
    if added or not removed or detail["quorum"] > before.quorum:
        blocks.require_no_other_owner_waits(tx, dataset_id)
    owners = sorted(set(before.owners) - removed | added)
    after = replace(before, owners=owners, quorum=detail["quorum"] or before.quorum)
    if after == before:
        raise _invalid("That would change nothing.", "Use --add, --remove or --quorum.")
    check_at_most(len(owners), MAX_OWNERS, "The number of owners", "")
    live = sum(identities.is_live(tx, owner) for owner in owners)
    if not 1 <= after.quorum <= live:
        message = (
            f"That would leave a quorum of {after.quorum}, and the number of owners who can sign "
            f"would be {live}."
        )
        raise _invalid(message, "Add an owner, or lower --quorum in the same command.")
    for leaver in sorted(removed.intersection(before.owners)):
        after = replace(after, cedar=without_caller(after.cedar, leaver))
    return after


def _newcomer(tx: Transaction, name: str, certificate: str) -> dict[str, str]:
    """Checks a new owner.

    An admin chooses who gets a name, so only the fingerprint identifies them.
    """
    identity = identities.find(tx, name)
    if ROLE_OWNER not in identity.roles:
        raise _invalid(
            f"{name} lacks the owner role.", "Ask an admin to invite them with the owner role."
        )
    if not identities.expiry_of(tx, identity.id) and not identity.company:
        raise _invalid(f"{name} has not accepted their invitation.", "Wait until they log in.")
    certificate = identities.require_fingerprint(tx, identity, certificate)
    return {"id": identity.id, "name": identity.name, "certificate": certificate}


def _leaver(tx: Transaction, before: Governance, given: str) -> dict[str, str]:
    owners = (tx.get(Identity, owner_id) for owner_id in before.owners)
    found = [
        {"id": owner.id, "name": owner.name} for owner in owners if given in (owner.id, owner.name)
    ]
    if len(found) != 1:
        message = f"{quoted(given)} is not the name or id of exactly one owner."
        raise _invalid(message, "See the owners' ids with `strongroom dataset owners DATASET`.")
    return found[0]


def _invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
