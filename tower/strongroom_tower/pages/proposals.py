"""A change that needs several owners' signatures."""

from collections.abc import Iterator

from strongroom import _deciding, _review
from strongroom._building.reviews import Examiner
from strongroom._review import Proposed
from strongroom_attestation.mandate import Motion
from strongroom_attestation.policy import permits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.agent_pb2 import AgentVersion, GetAgentVersionRequest
from strongroom_proto.v1.dataset_pb2 import ListDatasetFilesRequest, ListDatasetFilesResponse
from strongroom_tower import signing, terms
from strongroom_tower.remedies import or_back_to
from strongroom_tower.visit import Done, Page, Visit


def show(visit: Visit, proposal_id: str, problem: StrongroomError | None = None) -> Page:
    proposal = visit.broker.review.GetProposal(pb.GetProposalRequest(id=proposal_id)).proposal
    is_owner = signing.is_among(visit, signing.owners_of(visit, proposal.dataset))
    is_own = is_owner and proposal.proposer == visit.tower.identity.name
    common = {"path": ("inbox", "proposals", proposal_id), "is_own": is_own, "problem": problem}
    if proposal.problem:
        title = f"A proposal for {proposal.dataset}"
        return Page("proposal", title, live=0, proposal=proposal, motion=None, **common)

    proposed = _review.fetch(visit.broker, proposal_id)
    motion, old, new = proposed.motion, proposed.given.old_cedar, proposed.given.new_cedar
    names = {  # a version goes by its measurement, as its label is the author's text
        key: f"{label.partition(' ')[0]}@{key[:8]}" if len(key) == 64 else label
        for key, label in proposed.given.labels.items()
    }
    names |= {owner["id"]: owner["name"] for owner in motion.detail.get("add", ())}

    def name(key: str) -> str:
        return names.get(key, key)

    examiner, share = Examiner(visit.broker), 1 / max(1, len(proposed.reviews))
    newcomers = sorted(proposed.given.needs_fingerprints.items())
    removed = terms.only_in(old, new, name, motion.dataset, visit.now)
    upload = _upload(visit, proposed) if is_owner and motion.kind == "upload" else None
    is_cut = bool(upload and (upload.next_page_token or visit.get("page")))
    return Page(
        "proposal",
        f"A proposal for {motion.dataset_name}",
        live=0,
        proposal=proposed.given.proposal,
        motion=motion,
        name=name,
        added=terms.only_in(new, old, name, motion.dataset, visit.now),
        removed=removed,
        cautions=[*_cautions(motion, removed, is_cut)],
        cedar=_review.policy_diff(proposed),
        readings=[signing.read(examiner, review, share) for review in proposed.reviews],
        versions=_unreviewed_versions(visit, proposed),
        upload=upload,
        may_sign=is_owner and not proposed.given.proposal.signed,
        fingerprints=signing.fingerprint_fields(visit, newcomers),
        changed=signing.has_changed(visit, motion.digest),
        **common,
    )


@or_back_to(show)
def sign(visit: Visit, proposal_id: str) -> Done:
    """The digest says which proposal, and against which version of the policy."""
    identities = signing.fingerprints(visit)
    return signing.outcome(
        _deciding.sign(visit.broker, visit.get("digest"), signing.workspace(), identities)
    )


@or_back_to(show)
def withdraw(visit: Visit, proposal_id: str) -> Done:
    closed = _deciding.withdraw(visit.broker, proposal_id)
    return Done(
        f"You {'cancelled the proposal' if closed else 'took your signature back'}.", ("inbox",)
    )


def _cautions(motion: Motion, removed: list[terms.Terms], is_cut: bool) -> Iterator[str]:
    """`is_cut` is whether the page lists only some of an upload's files."""
    if any(not statement.permits for rule in removed for statement in rule.statements):
        yield "This removes a prohibition, so something that is refused today may become permitted."
    if motion.kind == "destruction":
        yield "This cannot be undone."
    if motion.kind == "withdrawal":
        yield "This cannot be undone, and runs that use the withdrawn version are stopped."
        yield "Grants then serve the newest version that is left, which may be an older one."
    if motion.kind == "upload":
        yield "Existing grants would cover this data, and only its uploader has seen it."
    if replaced := motion.detail.get("replaced"):
        yield f"This removes or replaces {replaced['files']:,} of the files that agents get today."
    if is_cut:
        yield "This page lists only some of the files, and you sign for all of them."


def _unreviewed_versions(visit: Visit, proposed: Proposed) -> dict[str, AgentVersion | None]:
    """The code that it permits with no request, and so with no source on the page."""
    given = proposed.given
    reviewed = {(review.fields["version"] or {}).get("mrenclave") for review in proposed.reviews}
    permitted = permits.images_in(permits.added(given.old_cedar, given.new_cedar))
    return {
        mrenclave: _version(visit, mrenclave)
        for mrenclave in sorted(permitted)
        if mrenclave not in reviewed
    }


def _version(visit: Visit, measurement: str) -> AgentVersion | None:
    try:
        with visit.broker.errors():
            asked = GetAgentVersionRequest(agent=f"@{measurement}")
            found: AgentVersion = visit.broker.agents.GetAgentVersion(asked).agent_version
    except StrongroomError as error:
        if error.code not in (Code.NOT_FOUND, Code.INVALID_ARGUMENT):
            raise
        return None
    return found if found.mrenclave == measurement else None


def _upload(visit: Visit, proposed: Proposed) -> ListDatasetFilesResponse:
    version = f"{proposed.motion.dataset_name}@{proposed.motion.proposal}"
    request = ListDatasetFilesRequest(dataset=version, **visit.paging)
    found: ListDatasetFilesResponse = visit.broker.datasets.ListDatasetFiles(request)
    return found
