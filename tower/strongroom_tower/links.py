"""Lineage, the log and a run's family can name runs that the reader may not open."""

from collections.abc import Iterable

from strongroom_proto.v1.run_pb2 import ListRunsRequest
from strongroom_tower.visit import Visit

_AT_ONCE = 500


def openable_runs(visit: Visit, run_ids: Iterable[str | None]) -> set[str]:
    """Those that a page may link to."""
    wanted = sorted({*filter(None, run_ids)})
    if {"admin", "auditor"} & {*visit.tower.roles}:
        return {*wanted}
    requests = (
        ListRunsRequest(ids=wanted[start : start + _AT_ONCE], page_size=_AT_ONCE)
        for start in range(0, len(wanted), _AT_ONCE)
    )
    return {run.id for request in requests for run in visit.broker.runs.ListRuns(request).runs}
