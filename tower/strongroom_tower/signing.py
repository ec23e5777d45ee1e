"""What the pages for requests, proposals and grants have in common."""

from collections.abc import Iterable
from dataclasses import dataclass

from strongroom._broker.profiles import default_home
from strongroom._files import first_few
from strongroom._images.examiner import Difference, Examiner
from strongroom._policy import sealed_brokers
from strongroom._policy.reviews import Review
from strongroom._workspace import Workspace
from strongroom_proto.v1.review_pb2 import GetOwnersRequest, GetOwnersResponse, SignProposalResponse
from strongroom_tower import listings
from strongroom_tower.visit import Done, Visit

_FINGERPRINT = "fingerprint-"  # and an identity's id, is the name of a field


@dataclass(frozen=True)
class Reading:
    """A review, with the code that it is about."""

    review: Review
    difference: Difference | None
    files: list[listings.Listing]
    cautions: list[str]


def read(examiner: Examiner, review: Review, share: float = 1) -> Reading:
    how_to_save = "You can save the file, and open it yourself."
    difference, cautions = examiner.examine(review.fields, how_to_save)
    files = listings.for_a_page(difference.source, share) if difference else []
    if left_out := [ascii(file.name) for file in files if file.length and not file.lines]:
        cautions.append(f"This page has only a link to {first_few(left_out)}, for lack of room.")
    packages = difference.packages if difference and not review.fields["base_only"] else []
    if brought := [ascii(package.name) for package in packages if package.after]:
        cautions.append(f"The agent adds packages whose code is not shown: {first_few(brought)}.")
    return Reading(review, difference, files, cautions)


def workspace() -> Workspace:
    """The folder keeps rebuilt images, which are nobody's own. Pages say what notices would."""
    return Workspace(default_home(), lambda _: None)


def owners_of(visit: Visit, dataset: str) -> GetOwnersResponse:
    found: GetOwnersResponse = visit.broker.review.GetOwners(GetOwnersRequest(dataset=dataset))
    return found


def is_among(visit: Visit, owners: GetOwnersResponse) -> bool:
    """An auditor reads the same pages, and has no buttons."""
    own_id = visit.tower.identity.id
    return "owner" in visit.tower.roles and any(owner.id == own_id for owner in owners.owners)


def fingerprint_fields(visit: Visit, people: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From ids and names, to fields and names. The broker's word must never fill them in."""
    if not sealed_brokers.is_sealed(visit.broker):
        return {}
    others = ((key, name) for key, name in people if key != visit.tower.identity.id)
    return {_FINGERPRINT + key: name for key, name in others}


def fingerprints(visit: Visit) -> list[str]:
    typed = (visit.get(field) for field in visit.given if field.startswith(_FINGERPRINT))
    return [*filter(None, typed)]


def has_changed(visit: Visit, digest: str) -> bool:
    """Whether a form that is shown again is about something else than when it was sent."""
    return visit.get("digest") not in ("", digest)


def outcome(signed: SignProposalResponse) -> Done:
    proposal = signed.proposal
    if not signed.passed:
        count = f"{len(proposal.signers)} of {proposal.quorum} owners have signed"
        notice = f"You signed. It is not in force on {proposal.dataset} yet: {count}."
        return Done(notice, ("inbox",))
    stopped = f" Runs stopped: {len(signed.stopped_runs)}." * bool(signed.stopped_runs)
    return Done(f"You signed, and it is now in force on {proposal.dataset}.{stopped}", ("inbox",))
