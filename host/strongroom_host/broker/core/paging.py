"""Paging of lists. A page ends at a key and not an offset, so new items cause no gap or repeat."""

import heapq
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Protocol, TypeVar

from strongroom_proto.errors import Code, StrongroomError

DEFAULT_PAGE, MAX_PAGE = 100, 500
_T = TypeVar("_T")


class Paged(Protocol):
    page_size: int
    page_token: str


def page_bounds(request: Paged) -> tuple[int, int | None]:
    try:
        after = bytes.fromhex(request.page_token)
        if request.page_size < 0 or len(after) not in (0, 7):
            raise ValueError
    except ValueError:
        message = "The page token or the page size is not valid."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "List again without a page token, and with a page size that is not negative.",
        ) from None
    size = min(request.page_size or DEFAULT_PAGE, MAX_PAGE)
    return size, int.from_bytes(after) if after else None


def page_token(key: int) -> str:
    return key.to_bytes(7).hex()


def page(
    items: Iterable[_T],
    request: Paged,
    key: Callable[[_T], int] = attrgetter("seq"),
    newest_first: bool = False,
) -> tuple[list[_T], str]:
    """Returns one page of items, and the token of the next page if there is one."""
    size, after = page_bounds(request)
    if after is not None:
        items = (
            item for item in items if (key(item) < after if newest_first else key(item) > after)
        )
    found = (heapq.nlargest if newest_first else heapq.nsmallest)(size + 1, items, key)
    return found[:size], page_token(key(found[size - 1])) if len(found) > size else ""
