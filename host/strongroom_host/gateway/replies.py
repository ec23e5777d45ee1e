"""What the agent reads: HTTP/1.1, written afresh and without the gateway's credentials."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from http.client import responses

import aiohttp

from strongroom_host.gateway.scrubbing import Scrubber
from strongroom_proto.errors import REFUSED, Code, StrongroomError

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
_READABLE = ("identity", "gzip", "deflate")


def of_json(body: bytes, status: int = 200, code: str = "") -> bytes:
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    return _head(status, headers + [(b"Strongroom-Error", code.encode())] * bool(code)) + body


def of_bytes(body: bytes) -> bytes:
    return _head(200, [(b"Content-Length", b"%d" % len(body))]) + body


def of_an_error(error: StrongroomError, with_body: bool) -> bytes:
    """In the shape that model SDKs show to their callers."""
    status = 403 if error.code.exit_code == REFUSED else 429 if error.code == Code.BUSY else 502
    said = {"type": "strongroom_gateway", "code": error.code.name, "message": error.message}
    body = json.dumps({"error": said | {"hint": error.hint}}).encode()
    return of_json(body * with_body, status, error.code.name)


async def relayed(
    response: aiohttp.ClientResponse, scrubber: Scrubber, thread: Executor
) -> AsyncIterator[tuple[bytes, bool]]:
    """Each piece as it comes, and whether it is the last."""
    encodings = [
        it.lower() or "identity" for it in response.headers.getall("Content-Encoding", ["identity"])
    ]
    framing = ",".join(response.headers.getall("Transfer-Encoding", ["chunked"])).lower()
    if (
        encodings[1:]
        or encodings[0] not in _READABLE
        or framing != "chunked"
        or response.status < 200
    ):
        message = "The reply is in an encoding that the gateway cannot check for credentials."
        raise StrongroomError(Code.DESTINATION_FAILED, message)
    headers = [(name, it) for name, it in response.raw_headers if not _DROPPED.fullmatch(name)]
    size = response.content_length if encodings == ["identity"] else None
    empty = response.method == "HEAD" or response.status in (204, 304)
    if chunked := size is None and not empty:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif size is not None:
        headers.append((b"Content-Length", b"%d" % size))

    unsent, data = scrubber.whole(_head(response.status, headers)), response.content.read_nowait()
    while True:
        last = response.content.at_eof()
        if len(data) > _SMALL:  # some text is slow to search, and other runs must not wait
            data = await asyncio.wrap_future(thread.submit(scrubber.feed, data))
        else:
            data = scrubber.feed(data)
        data += scrubber.finish() if last else b""
        unsent += b"%x\r\n%b\r\n" % (len(data), data) if chunked and data else data
        if (unsent := unsent + b"0\r\n\r\n" * (chunked and last)) or last:
            yield unsent, last
        if last:
            return
        unsent, data = b"", await response.content.readany()


def _head(status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
    start = f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}".encode()
    return b"\r\n".join([start, *map(b": ".join, headers), b"", b""])
