"""The page where an owner approves or declines an author's request, for one dataset."""

from strongroom import _deciding, _review
from strongroom._building.reviews import Examiner
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_tower import signing, terms
from strongroom_tower.remedies import or_back_to
from strongroom_tower.visit import Done, Page, Visit


def show(
    visit: Visit, request_id: str, dataset: str, problem: StrongroomError | None = None
) -> Page:
    review = _open_review(visit, request_id, dataset)
    fields, owners = review.fields, signing.owners_of(visit, dataset)
    people = {person["id"]: person["name"] for person in (fields["caller"], *fields["approvers"])}
    names = people | {
        destination["id"]: destination["name"] for destination in fields["destinations"]
    }
    if version := fields["version"]:
        names[version["mrenclave"]] = f"{version['name']}@{version['mrenclave'][:8]}"
    scope = fields["dataset"]["id"]
    return Page(
        "request",
        f"A request for {fields['dataset']['name']}",
        asked=fields,
        path=("inbox", "requests", request_id, dataset),
        reading=signing.read(Examiner(visit.broker), review),
        terms=terms.of_policy(fields["cedar"], lambda key: names.get(key, key), scope, visit.now),
        quorum=owners.quorum,
        may_decide=signing.is_among(visit, owners),
        fingerprints=signing.fingerprint_fields(visit, people.items()),
        changed=signing.has_changed(visit, review.digest),
        problem=problem,
    )


@or_back_to(show)
def approve(visit: Visit, request_id: str, dataset: str) -> Done:
    found = _deciding.open_reviews(visit.broker, id=request_id, dataset=dataset)
    shown = _deciding.with_digests(found, {visit.get("digest")})
    if visit.get("quorum") != str(signing.owners_of(visit, dataset).quorum):
        message = "The number of owners who must sign has changed, so nothing was signed."
        raise StrongroomError(Code.CONFLICT, message, "Read it again before you decide.")
    replace, identities = bool(visit.get("replace")), signing.fingerprints(visit)
    ((_, signed),) = _deciding.approve(
        visit.broker, shown, signing.workspace(), replace, identities
    )
    return signing.outcome(signed)


@or_back_to(show)
def decline(visit: Visit, request_id: str, dataset: str) -> Done:
    (declined,) = _deciding.decline(visit.broker, request_id, dataset, visit.get("reason"))
    return Done(f"You declined {declined.asker}'s request for {declined.dataset}.", ("inbox",))


def _open_review(visit: Visit, request_id: str, dataset: str) -> _review.Review:
    for request in _review.requests(visit.broker, id=request_id, dataset=dataset, closed=True):
        if request.review:
            return _review.Review(request.review)
        if request.state != "open":
            message = f"This request is closed: it was {request.state}."
            raise StrongroomError(Code.NOT_FOUND, message, "Your inbox has those that are open.")
    message = f"There is no request {quoted(request_id)} that is yours to review."
    raise StrongroomError(Code.NOT_FOUND, message, "Your inbox has those that are.")
