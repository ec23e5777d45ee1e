import json
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from strongroom._broker.connection import pages
from strongroom_attestation.log.fold import ends_a_receipt
from strongroom_attestation.receipt import findings
from strongroom_proto.errors import Code
from strongroom_proto.v1.log_pb2 import ListLogEntriesRequest
from strongroom_tower import links, lists
from strongroom_tower.visit import PAGE_SIZE, Page, Visit

_OUTCOMES = "succeeded failed refused denied raised permitted granted rejected released read"
_TEXTS = "dataset", "agent", "caller", "outcome", "receipt"
_BAD = "refused", "denied", "rejected", "raised", "lapsed", "failed"
_CANCELLED = {"run.failed": "The run was cancelled", "gateway.denied": "A call was cancelled"}

likeness = itemgetter("receipt", "event", "cause", "actor")  # equal for two events that repeat


def search(visit: Visit) -> Page:
    return lists.filtered(visit, "log", "Log", _matching, outcomes=_OUTCOMES.split())


def _matching(visit: Visit) -> dict[str, Any]:
    asked = {name: visit.get(name) for name in _TEXTS}
    entries, after = newest(visit, **lists.period(visit), **asked, **visit.paging)
    return {"entries": linked(visit, entries), "after": after}


def linked(visit: Visit, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each keeps its run only if the reader may open it."""
    runs = links.openable_runs(visit, (event["run"] for event in events))
    return [event if event["run"] in runs else event | {"run": None} for event in events]


def newest(visit: Visit, **filters: Any) -> tuple[list[dict[str, Any]], str]:
    """With the token of the next page."""
    with visit.broker.errors():
        page = visit.broker.log.ListLogEntries(ListLogEntriesRequest(newest_first=True, **filters))
    return [with_record(visit, json.loads(text)) for text in page.entries], page.next_page_token


def each_newest(visit: Visit, **filters: Any) -> Iterator[dict[str, Any]]:
    """The entries as they are logged. A page is fetched only when it is reached."""
    request = ListLogEntriesRequest(newest_first=True, page_size=PAGE_SIZE, **filters)
    for page in pages(visit.broker.log.ListLogEntries, request):
        yield from map(json.loads, page.entries)


def is_cancellation(entry: dict[str, Any]) -> bool:
    """The log has these as a failure or a denial, with this reason."""
    return entry["kind"] in _CANCELLED and entry["reason"] == Code.CANCELLED.name


def with_record(visit: Visit, entry: dict[str, Any]) -> dict[str, Any]:
    """A refused run's record says more than its entry, but no receipt proves it."""
    shown = described(visit, entry)
    if entry["kind"] == "run.refused":
        shown["cause"] = visit.tower.causes.from_record(entry["run"]) or shown["cause"]
    return shown


def described(visit: Visit, entry: dict[str, Any]) -> dict[str, Any]:
    def name(key: str) -> str:
        return str(entry.get("names", {}).get(key) or visit.tower.names(key))

    worded = dict(entry)
    if "destination" in entry and "url" in entry:
        worded["url"] = name(entry["destination"]).partition(" (")[0]
    if "reason" in entry:
        worded["reason"] = str(entry["reason"]).replace("_", " ").lower()
    about = [entry.get(field) for field in ("identity", "identity_id", "dataset", "scope")]
    asked = [
        decision["request"]["context"]["measurement"] for decision in entry.get("decisions", ())
    ]
    about += [entry.get("mrenclave") or entry.get("agent"), *asked, *entry.get("ancestors", ())]
    about += [dataset for dataset, _ in entry.get("inputs", {}).values()]
    about += [
        decision["scope"]
        for decision in entry.get("decisions", ())
        if decision["scope"] != "operator"
    ]
    named = [name(subject) for subject in about if subject and isinstance(subject, str)]
    event, cancelled = findings.event(worded), is_cancellation(entry)
    if entry["kind"] == "call.refused":  # of the broker's API, and not by an agent
        event = f"A request for {entry['method']} was refused: {worded['reason']}"
    if entry["kind"] == "broker.unlocked":
        named = [f"release {entry['measurement'][:16]}"]
    return {
        "index": entry["index"],
        "time": entry["time"],
        "event": _CANCELLED[entry["kind"]] if cancelled else event,
        "cause": visit.tower.causes.from_entry(entry, name) or _erased(entry, name),
        "bad": entry["kind"].endswith(_BAD) and not cancelled,
        "actor": name(entry["actor"]),
        "about": [*dict.fromkeys(named)] or ([entry["name"]] if "name" in entry else []),
        "run": entry.get("run") if entry.get("receipt") in (None, entry.get("run")) else None,
        "receipt": entry.get("receipt"),
        "has_receipt": _has_receipt_for_the_reader(visit, entry),
        "text": json.dumps(entry, indent=2),
    }


def _has_receipt_for_the_reader(visit: Visit, entry: dict[str, Any]) -> bool:
    """An owner is listed only entries that concern them. An admin is listed everyone's."""
    roles = visit.tower.roles
    if not entry.get("receipt") or not visit.may("receipts"):
        return False
    if "auditor" in roles:
        return True
    is_theirs = "admin" not in roles or entry["actor"] == visit.tower.identity.id
    return is_theirs and ends_a_receipt(entry["kind"])


def _erased(entry: dict[str, Any], name: Callable[[str], str]) -> str:
    """The versions of other datasets that a destruction took."""
    lead, erased = "Erased with it", entry.get("derived", {})
    if entry["kind"] == "versions.erased":
        lead, erased = (
            f"Erased with {name(entry['destroyed'])}",
            {entry["dataset"]: entry["numbers"]},
        )
    versions = [
        f"{name(dataset)}@{first}" + f" to {last}" * (last > first)
        for dataset, ranges in erased.items()
        for first, last in ranges
    ]
    return f"{lead}: {', '.join(versions)}." if versions else ""


def folded(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Repeats within one receipt, as the first of them with their number."""
    groups = ([*group] for _, group in groupby(events, likeness))
    return [group[0] | {"times": len(group)} for group in groups]
