import heapq
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from typing import Any

from strongroom._broker.connection import pages
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import attestation_pb2, broker_pb2, log_pb2, run_pb2
from strongroom_tower.causes import REFUSALS
from strongroom_tower.chart import PERIODS, chart
from strongroom_tower.pages import inbox, log
from strongroom_tower.visit import Page, Visit

_RUNS = {f"run.{outcome}": outcome for outcome in ("succeeded", "failed", "refused")}
_CALLS = {
    "gateway.permitted": "permitted",
    "gateway.delegated": "permitted",
    "gateway.denied": "denied",
}
_RECENT = 5


def show(visit: Visit) -> Page:
    broker = visit.broker
    recent = run_pb2.ListRunsRequest(page_size=_RECENT)
    return Page(
        "overview",
        "Overview",
        live=15,
        status=broker.broker.GetStatus(broker_pb2.GetStatusRequest()),
        runs=broker.runs.ListRuns(recent).runs if visit.may("runs") else [],
        waiting=[item for item in inbox.waiting(visit) if item.is_yours],
        **_from_the_log(visit) if visit.may("log") else {},
    )


def _from_the_log(visit: Visit) -> dict[str, Any]:
    period, now = PERIODS.get(visit.get("period"), PERIODS["day"]), visit.now
    starts = period.starts(now)
    request = log_pb2.CountLogEntriesRequest()
    request.start_time.FromDatetime(starts[0])
    request.end_time.FromDatetime(starts[-1] + period.step)
    counts = visit.broker.log.CountLogEntries(request).counts

    def total(*kinds: str) -> int:
        return sum(count.entries - count.cancelled for count in counts if count.kind in kinds)

    return {
        "periods": PERIODS,
        "period": period,
        "start": starts[0],
        "ended": chart(counts, _RUNS, period, now),
        "calls": chart(counts, _CALLS, period, now),
        "refused": total(*REFUSALS),
        "alerted": total("alert.raised"),
        "rejected": total("enclave.rejected"),
        "refusals": _latest_refusals(visit, starts[0]),
        "alerts": _latest_alerts(visit, starts[0]),
        "collateral": _collateral(visit),
    }


def _latest_refusals(visit: Visit, start: datetime) -> list[dict[str, Any]]:
    """A run's calls that were refused alike are one line, with their number.

    An approver's denial is not listed, as the run or the call that it refuses is.
    """
    found = (
        log.each_newest(visit, outcome=word, start_time=start) for word in ("refused", "denied")
    )
    lines: dict[object, dict[str, Any]] = {}
    for entry in heapq.merge(*found, key=itemgetter("index"), reverse=True):
        if entry["kind"] not in REFUSALS or log.is_cancellation(entry):
            continue
        line = log.with_record(visit, entry)
        if lines.setdefault(log.likeness(line), line) is not line:
            continue
        if entry["kind"] == "gateway.denied" and line["receipt"]:
            calls = log.each_newest(
                visit, outcome="denied", receipt=line["receipt"], start_time=start
            )
            alike = [log.likeness(log.described(visit, call)) for call in calls]
            line["times"] = alike.count(log.likeness(line))
        if len(lines) == _RECENT:
            break
    return [_with_subject(visit, line) for line in log.linked(visit, [*lines.values()])]


def _latest_alerts(visit: Visit, start: datetime) -> list[dict[str, Any]]:
    alerts, _ = log.newest(visit, outcome="raised", start_time=start, page_size=_RECENT)
    return [_with_subject(visit, alert) for alert in log.linked(visit, alerts)]


def _with_subject(visit: Visit, line: dict[str, Any]) -> dict[str, Any]:
    """Of a run's entries, only some name its agent and its data."""
    if line["run"] and not line["about"]:
        with suppress(StrongroomError), visit.broker.errors():
            run = visit.broker.runs.GetRun(run_pb2.GetRunRequest(id=line["run"])).run
            datasets = [given.dataset for given in run.inputs]
            return line | {"about": [visit.tower.names(run.mrenclave), *datasets]}
    return line


def _collateral(visit: Visit) -> list[dict[str, Any]]:
    """Those that end first come first."""
    request, found = attestation_pb2.ListCollateralRequest(), []
    for page in pages(visit.broker.attestation.ListCollateral, request):
        for piece in page.pieces:
            issued, ends = piece.issue_time.ToDatetime(UTC), piece.expire_time.ToDatetime(UTC)
            left, life = ((ends - since) / timedelta(days=1) for since in (visit.now, issued))
            found.append({"name": piece.name, "ends": ends, "days": left, "life": life})
    return sorted(found, key=lambda row: row["ends"])
