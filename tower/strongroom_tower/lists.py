"""What the pages with lists share: a form that outlives a typo, dates and pages."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, TypeVar

from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_tower.outages import is_outage
from strongroom_tower.visit import PAGE_SIZE, Page, Visit

_T = TypeVar("_T")


def filtered(
    visit: Visit, template: str, title: str, find: Callable[[Visit], Mapping[str, Any]], **form: Any
) -> Page:
    """If `find` fails, the page has its form as it was filled in, and the problem."""
    try:
        with visit.broker.errors():
            return Page(template, title, problem=None, **form, **find(visit))
    except StrongroomError as error:
        if is_outage(error):
            raise
        return Page(template, title, problem=error, **form)


def period(visit: Visit) -> dict[str, Any]:
    """The fields `from` and `to`, for a request. Days are UTC's, and both are included."""
    start, end = _midnight(visit.get("from"), 0), _midnight(visit.get("to"), 1)
    if start and end and start >= end:
        message = "The first day is after the last."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Swap the two dates.")
    return {"start_time": start, "end_time": end}


def page_of(visit: Visit, items: Sequence[_T], size: int = PAGE_SIZE) -> tuple[Sequence[_T], str]:
    """For a list that the tower holds whole. With the token of the next page, if there is one."""
    if not re.fullmatch("[0-9]{0,9}", token := visit.paging["page_token"]):
        message = "The page token is not valid."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Go back to the first page.")
    end = (start := int(token or 0)) + size
    return items[start:end], str(end) if end < len(items) else ""


def _midnight(text: str, days_later: int) -> datetime | None:
    if not text:
        return None
    try:
        return datetime.combine(date.fromisoformat(text) + timedelta(days_later), time(), UTC)
    except (ValueError, OverflowError):
        message = f"{quoted(text)} is not a date."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Write it like 2027-01-31.") from None
