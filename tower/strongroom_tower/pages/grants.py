"""Makes a grant in three steps: a form, the broker's preview, and the grant that was previewed."""

from collections.abc import Callable
from datetime import date
from typing import TypeVar

from strongroom import _grant_terms, _granting, _sealed
from strongroom._arguments import INT32
from strongroom._connection import pages
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.text import parse_size
from strongroom_proto.v1.access_pb2 import ROLE_APPROVER, ROLE_CALLER
from strongroom_proto.v1.dataset_pb2 import GetDatasetRequest
from strongroom_proto.v1.destination_pb2 import Destination, ListDestinationsRequest
from strongroom_proto.v1.identity_pb2 import ListIdentitiesRequest
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest
from strongroom_tower import signing, terms, wording
from strongroom_tower.pages import agents
from strongroom_tower.remedies import or_back_to, reworded
from strongroom_tower.visit import Done, Page, Visit

_Value = TypeVar("_Value")

_LABELS = {
    "agent": "Agent",
    "to": "Caller",
    "expires": "Ends on",
    "runs": "Most runs",
    "result": "Largest result",
    "calls": "Most calls",
    "sent": "Most data sent",
    "approver": "Approver",
    "reveals": "Most tokens revealed",
    "version": "Only this version of the data",
}
_NOT_TERMS = "token", "after", "digest"


def form(visit: Visit, name: str, problem: StrongroomError | None = None) -> Page:
    if not signing.is_among(visit, signing.owners_of(visit, name)):
        raise StrongroomError(Code.ACCESS_REFUSED, f"Only an owner of {name} can make a grant.")
    listed = pages(visit.broker.identities.ListIdentities, ListIdentitiesRequest(page_size=500))
    people = [identity for page in listed for identity in page.identities if not identity.revoked]
    labels = {field for field, label in _LABELS.items() if problem and label in problem.message}
    return Page(
        "grant_form",
        f"Make a grant on {name}",
        name=name,
        labels=_LABELS,
        agents=agents.every(visit),
        callers=[person.name for person in people if ROLE_CALLER in person.roles],
        approvers=[person.name for person in people if ROLE_APPROVER in person.roles],
        destinations=_destinations(visit),
        kinds=wording.KINDS,
        sealed=_sealed.is_sealed(visit.broker),
        wrong=labels,
        problem=problem,
    )


@or_back_to(form)
def preview(visit: Visit, name: str) -> Page:
    request = _drafted(visit, name)
    found = _granting.describe(visit.broker, request, signing.workspace())
    grant, names = found.grant, visit.tower.names
    scope = visit.broker.datasets.GetDataset(GetDatasetRequest(name=name)).dataset.id
    known = {grant.mrenclave: f"{grant.agent}@{grant.mrenclave[:8]}", grant.caller_id: grant.caller}

    def name_of(key: str) -> str:
        return known.get(key) or names(key)

    quorum, notices = signing.owners_of(visit, name).quorum, [*map(reworded, found.notices)]
    if request.destinations and quorum == 1 and "admin" in visit.tower.roles:
        notices = [notice for notice in notices if not notice.startswith("An admin must")]
        notices.append("As you are an admin, this also gives the operator's permit for its calls.")
    chosen = {reference.partition("@")[0] for reference in request.destinations}
    return Page(
        "grant_preview",
        f"Make this grant on {name}?",
        name=name,
        grant=grant,
        digest=found.digest,
        terms=terms.of_policy(grant.cedar, name_of, scope, visit.now),
        replaced=[
            old_terms
            for old in found.replaced
            for old_terms in terms.of_policy(old.cedar, name_of, scope, visit.now)
        ],
        notices=notices,
        destinations=[
            destination for destination in _destinations(visit) if destination.id in chosen
        ],
        quorum=quorum,
        sealed=_sealed.is_sealed(visit.broker),
        fields={key: value for key, value in visit.given.items() if key not in _NOT_TERMS},
    )


@or_back_to(form)
def make(visit: Visit, name: str) -> Done:
    """If the grant becomes a proposal, this does not sign it: the owner has not seen it yet."""
    if not (digest := visit.get("digest")):
        raise StrongroomError(Code.INVALID_ARGUMENT, "First see what the grant will permit.")
    request = _drafted(visit, name)
    request.preview_digest = digest
    made = _granting.create(visit.broker, request, signing.workspace())
    if made.proposal:
        notice = "Nothing has changed yet. The grant is now a proposal, for you and others to sign."
        return Done(notice, ("inbox", "proposals", made.proposal))
    notices = ["The grant is in force.", *map(reworded, made.notices)]
    return Done(" ".join(notices), ("datasets", name))


def _drafted(visit: Visit, dataset: str) -> CreateGrantRequest:
    for field in ("agent", "to"):
        if not visit.get(field):
            raise StrongroomError(Code.INVALID_ARGUMENT, f"“{_LABELS[field]}” is needed.")

    def ticked(prefix: str) -> list[str]:
        return [value for field, value in visit.given.items() if field.startswith(prefix)]

    def budget(field: str, parse: Callable[[str], int] = _count) -> str | None:
        amount = _typed(visit, field, parse)
        return None if amount is None else f"{amount}/{visit.get(f'{field}-per')}"

    if visit.get("approver") and not ticked("approve-"):
        message = "“Approver” is filled in, and nothing is ticked for them to approve."
        raise StrongroomError(Code.INVALID_ARGUMENT, message)
    return _grant_terms.draft(
        dataset,
        visit.get("agent"),
        to=visit.get("to"),
        expires=_typed(visit, "expires", _date),
        max_runs=budget("runs"),
        max_result=_typed(visit, "result", _size),
        allow=ticked("call-"),
        max_calls=budget("calls"),
        max_bytes_out=budget("sent", _size),
        require_approval=ticked("approve-"),
        approver=visit.get("approver") or None,
        passed=ticked("pass-"),
        reveal=budget("reveals"),
        version=_typed(visit, "version", _count),
        diagnostics=bool(visit.get("diagnostics")),
        failures=False if visit.get("no-failures") else None,
        outputs=bool(visit.get("outputs")),
        write=bool(visit.get("write")),
        delegate=bool(visit.get("delegate")),
        derived=bool(visit.get("derived")),
        replace=bool(visit.get("replace")),
    )


def _typed(visit: Visit, field: str, parse: Callable[[str], _Value]) -> _Value | None:
    try:
        return parse(text) if (text := visit.get(field)) else None
    except ValueError as error:
        message = f"“{_LABELS[field]}” cannot be {quoted(text)}: {error}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message) from None


def _count(text: str) -> int:
    """Refuses commas, because 1,000 means 1 in some countries."""
    if not (text.isdecimal() and len(text) < 11 and 0 < int(text) <= INT32):
        raise ValueError("expected a whole number in digits alone, like 1000")
    return int(text)


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("expected at least 1 byte")
    return size


def _date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ValueError("expected a date, like 2027-01-31") from None


def _destinations(visit: Visit) -> list[Destination]:
    listing = visit.broker.destinations.ListDestinations
    found = pages(listing, ListDestinationsRequest(page_size=500))
    return [destination for page in found for destination in page.destinations]
