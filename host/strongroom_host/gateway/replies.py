"""What the agent reads: HTTP/1.1, written afresh and without the gateway's credentials."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from http.client import responses

import aiohttp

from strongroom_host.gateway.bodies import Body
from strongroom_host.gateway.events import EventScrubber
from strongroom_host.gateway.scrubbing import Scrubber
from strongroom_proto.errors import REFUSED, Code, StrongroomError

MAX_REPLY = 16 << 20

# An interim reply, sent a dot at a time, keeps a client's read timeout from ending a pause.
WAITING, STILL_WAITING, WAITED = (
    b"HTTP/1.1 100 Continue\r\nStrongroom-Approval: .",
    b".",
    b"\r\n\r\n",
)

_DROPPED = re.compile(
    rb"alt-svc|connection|content-(encoding|length)|keep-alive|proxy-.*|set-cookie2?|strongroom-.*"
    rb"|trailer|transfer-encoding|upgrade",
    re.I,
)
_SMALL = 4096
_EVENTS = re.compile("event-stream|ndjson|jsonl|json-seq|stream[+]json")
_TEXT = re.compile("^text/|json")

Headers = Sequence[tuple[bytes, bytes]]


def of_json(body: bytes, status: int = 200, code: str = "", more: Headers = ()) -> bytes:
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    headers += [(b"Strongroom-Error", code.encode())] * bool(code)
    return _head(status, [*headers, *more]) + body


def of_nothing(status: int, more: Headers = ()) -> bytes:
    return _head(status, [(b"Content-Length", b"0"), *more])


def of_bytes(body: bytes) -> bytes:
    return _head(200, [(b"Content-Length", b"%d" % len(body))]) + body


def of_an_error(error: StrongroomError, with_body: bool) -> bytes:
    """In the shape that model SDKs show to their callers."""
    status = 403 if error.code.exit_code == REFUSED else 429 if error.code == Code.BUSY else 502
    said = {"type": "strongroom_gateway", "code": error.code.name, "message": error.message}
    body = json.dumps({"error": said | {"hint": error.hint}}).encode()
    return of_json(body * with_body, status, error.code.name)


def ending_if_cut(first_piece: bytes) -> bytes:
    """Starts a chunk: read by lines, a body that stops between two just ends in `http.client`."""
    head = first_piece.partition(b"\r\n\r\n")[0]
    return b"1\r\n" if head.endswith(b"\r\nTransfer-Encoding: chunked") else b""


async def relayed(
    response: aiohttp.ClientResponse, scrubber: Scrubber, thread: Executor
) -> AsyncIterator[tuple[bytes, bool]]:
    """Each piece as it comes, and whether it is the last."""
    body = Body(response, MAX_REPLY)
    headers = [header for header in response.raw_headers if not _DROPPED.fullmatch(header[0])]
    if chunked := body.size is None and not body.absent:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif body.size is not None:
        headers.append((b"Content-Length", b"%d" % body.size))

    events = None
    if scrubber.secrets and _may_be_events(response):
        events = EventScrubber(scrubber.secrets)
    unsent, data = scrubber.whole(_head(response.status, headers)), body.read_nowait()
    while True:
        if len(data) > _SMALL:  # some text is slow to search, and other runs must not wait
            data = await asyncio.wrap_future(thread.submit(scrubber.feed, data))
        else:
            data = scrubber.feed(data)
        data += scrubber.finish() if body.ended else b""
        if events:
            data = await _through(events, data, body.ended, thread)
        unsent += b"%x\r\n%b\r\n" % (len(data), data) if chunked and data else data
        if (unsent := unsent + b"0\r\n\r\n" * (chunked and body.ended)) or body.ended:
            yield unsent, body.ended
        if body.ended:
            return
        unsent, data = b"", await _read_until(body, events.due if events else None)


def _may_be_events(response: aiohttp.ClientResponse) -> bool:
    """Some servers stream lines as plain text or JSON, which shows only in the lack of a length."""
    kind = response.headers.get("Content-Type", "text/plain").lower()
    return bool(_EVENTS.search(kind) or (response.content_length is None and _TEXT.search(kind)))


async def _through(events: EventScrubber, data: bytes, last: bool, thread: Executor) -> bytes:
    loop = asyncio.get_running_loop()
    events.feed(data, now := loop.time())
    if last:
        return await loop.run_in_executor(thread, events.finish)
    if events.due is not None and events.due <= now:
        return await loop.run_in_executor(thread, events.release, now)
    return b""


async def _read_until(body: Body, deadline: float | None) -> bytes:
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            return await body.read()
    except TimeoutError:
        if not timeout.expired():  # it is the destination's
            raise
        return b""


def _head(status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
    start = f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}".encode()
    return b"\r\n".join([start, *map(b": ".join, headers), b"", b""])
