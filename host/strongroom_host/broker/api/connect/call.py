"""One HTTP request as one call. `Call` has the methods of gRPC's context that the broker uses."""

import asyncio
import math
import re
import ssl
import struct
import time
from collections.abc import Awaitable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.message import Message

from strongroom_host.broker.api.connect import errors, messages
from strongroom_host.broker.api.connect.errors import NotServedError
from strongroom_host.broker.api.connect.places import Places
from strongroom_host.broker.api.connect.reply import CallerLeftError, Reply
from strongroom_host.broker.api.dispatch import Route
from strongroom_proto import tracing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most
from strongroom_proto.v1 import access_pb2

PATIENCE_SECONDS = 60  # for each message of a request to arrive

_T = TypeVar("_T")

_UNARY = "application/json", "application/proto"
_STREAMING = "application/connect+json", "application/connect+proto"
_ENVELOPE, _COMPRESSED, _END = struct.Struct(">BI"), 1, 2  # a flag and a length, and the flags
_SMALL = 16 << 10
# A large request can take seconds, and must hold up neither the event loop nor runs' threads.
_DECODER = ThreadPoolExecutor(1, "json")


async def answer(
    routes: Mapping[str, Route], places: Places, request: web.BaseRequest
) -> web.StreamResponse:
    reply = Reply(request)
    with suppress(CallerLeftError):
        try:
            route, content_type = _admit(routes, request)
        except NotServedError as error:
            await reply.fail(error)
        else:
            await Call(route, places, request, content_type, reply).run()
    return reply.response


def _admit(routes: Mapping[str, Route], request: web.BaseRequest) -> tuple[Route, str]:
    # A browser shows its certificate for any page that asks. No page can leave these headers out,
    # nor send one of our content types unless a preflight allows it, which none ever does.
    if "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        hint = "Call it from a program, without the header Origin or Sec-Fetch-Site."
        raise NotServedError(403, "The broker takes no request from a browser.", hint)
    if not (route := routes.get(request.path)):
        hint = "Use a path like /strongroom.v1.RunService/RunAgent. See docs/reference/grpc.md."
        raise NotServedError(404, "The broker has no RPC at this path.", hint)
    if request.method != "POST":
        raise NotServedError(405, "An RPC must be called with POST.", "Send a body, if only {}.")
    method = route.method
    if method.client_streaming and method.server_streaming:
        raise NotServedError(
            501,
            f"{method.name} streams in both directions, which HTTP cannot serve here.",
            "Use gRPC.",
        )
    is_stream = method.client_streaming or method.server_streaming
    content_type = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if content_type not in (accepted := _STREAMING if is_stream else _UNARY):
        message = f"{method.name} takes the Content-Type {' or '.join(accepted)}."
        hint = (
            "It is a stream: see docs/reference/clients.md#http-and-json."
            if is_stream
            else "Set that header."
        )
        raise NotServedError(415, message, hint)
    return route, content_type


class Call:
    def __init__(
        self,
        route: Route,
        places: Places,
        request: web.BaseRequest,
        content_type: str,
        reply: Reply,
    ) -> None:
        self._route, self._places, self._request, self._reply = route, places, request, reply
        self._is_json, self._is_stream = content_type.endswith("json"), content_type in _STREAMING
        self._is_gzip = False
        self._deadline: float | None = None
        self._certificates = _certificates_of(request)
        reply.response.content_type = content_type

    async def run(self) -> None:
        try:
            self._read_headers()
            result = await self._serve()
        except StrongroomError as error:
            if error.code == Code.UNAUTHENTICATED:  # or it could keep its place for ever
                self._reply.response.force_close()
            if self._is_stream:
                await self._send(messages.as_json({"error": errors.describe(error)}), _END)
            else:
                await self._reply.fail(error)
            return
        if result is not None:
            await self.write(result)
        if self._is_stream:
            await self._send(b"{}", _END)

    def _read_headers(self) -> None:
        headers = self._request.headers
        if headers.get("Connect-Protocol-Version", "1") != "1":
            raise StrongroomError(Code.INVALID_ARGUMENT, "Connect-Protocol-Version must be 1.")
        if (timeout := headers.get("Connect-Timeout-Ms")) is not None:
            if not re.fullmatch("[0-9]{1,10}", timeout) or not int(timeout):
                message = "Connect-Timeout-Ms must be a positive number of at most 10 digits."
                raise StrongroomError(Code.INVALID_ARGUMENT, message)
            self._deadline = time.monotonic() + int(timeout) / 1000
        header = "Connect-Content-Encoding" if self._is_stream else "Content-Encoding"
        if (encoding := headers.get(header, "identity").lower()) not in ("gzip", "identity"):
            raise NotServedError(
                501,
                f"{header} must be gzip or identity.",
                "Compress with gzip, or leave the header out.",
            )
        self._is_gzip = encoding == "gzip"

    async def _serve(self) -> Any:
        try:
            async with asyncio.timeout(self.time_remaining()):
                if not self._is_stream:
                    check_at_most(self._request.content_length or 0, messages.MAX_BODY, "The body")
                if self._request.headers.get("Expect", "").lower() == "100-continue":
                    self._reply.invite_the_body()
                request = await self._only_request()
                # Anyone can make a guest's call, and SignIn can wait for an issuer's keys.
                is_a_guests = self._route.method.GetOptions().Extensions[access_pb2.access].guest
                with self._places.in_a_call(self._request.protocol, gives_way=is_a_guests):
                    return await self._route.serve(request, self)
        except TimeoutError:
            raise StrongroomError(Code.DEADLINE_EXCEEDED, "The deadline passed.") from None

    async def _only_request(self) -> Message | StrongroomError | None:
        """None if the handler reads a stream of them. An error is for the dispatch to raise."""
        if self._route.method.client_streaming:
            return None
        is_small = (self._request.content_length or math.inf) <= _SMALL and not self._is_gzip
        turn = nullcontext() if is_small else self._places.turn_to_send_much(self._certificates[0])
        try:
            async with turn:
                return await self._whole_request()
        except StrongroomError as error:
            return error

    async def _whole_request(self) -> Message:
        if not self._is_stream:
            return await self._decode(await _patiently(self._body()), self._is_gzip)
        if (first := await self.read()) is grpc.aio.EOF or await self.read() is not grpc.aio.EOF:
            message = f"{self._route.method.name} takes exactly one message."
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
        return cast(Message, first)

    async def _body(self) -> bytes:
        body = bytearray()
        while part := await self._request.content.readany():
            body += part
            check_at_most(len(body), messages.MAX_BODY, "The body")
        return bytes(body)

    async def _envelope(self) -> tuple[int, bytes] | None:
        content = self._request.content
        if not (start := await content.read(1)):
            return None
        flag, size = _ENVELOPE.unpack(start + await content.readexactly(_ENVELOPE.size - 1))
        if flag and not (flag == _COMPRESSED and self._is_gzip):
            message = "A message of the stream does not start with a flag and its length."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "See docs/reference/clients.md#http-and-json."
            )
        check_at_most(size, messages.MAX_BODY, "A message of the stream")
        return flag, await content.readexactly(size)

    async def _decode(self, data: bytes, is_gzip: bool) -> Message:
        decode = partial(
            messages.decode, data, self._route.method.input_type, self._is_json, is_gzip
        )
        is_large = is_gzip or len(data) > _SMALL
        return await asyncio.wrap_future(_DECODER.submit(decode)) if is_large else decode()

    async def _send(self, data: bytes, flag: int = 0) -> None:
        if self._is_stream:
            await self._reply.send(_ENVELOPE.pack(flag, len(data)) + data)
        else:
            await self._reply.send_whole(data)

    async def read(self) -> Any:
        if not (envelope := await _patiently(self._envelope())):
            return grpc.aio.EOF
        return await self._decode(envelope[1], envelope[0] == _COMPRESSED)

    async def write(self, message: Message) -> None:
        encode = partial(messages.encode, message, self._is_json)
        await self._send(
            await asyncio.to_thread(encode) if message.ByteSize() > _SMALL else encode()
        )

    async def send_initial_metadata(self, _: object) -> None:
        await self._reply.send(b"")

    def invocation_metadata(self) -> list[tuple[str, str]]:
        """No other header is passed on. In particular, nobody calls for someone else here."""
        return [(tracing.HEADER, self._request.headers.get(tracing.HEADER, ""))]

    def auth_context(self) -> dict[str, list[bytes]]:
        own, *chain = self._certificates
        return {"x509_pem_cert": [own], "x509_pem_cert_chain": chain}

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def done(self) -> bool:
        return not self._request.transport or self._request.transport.is_closing()


async def _patiently(reading: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await reading
    except TimeoutError:
        message = f"The request did not arrive within {PATIENCE_SECONDS} s."
        raise StrongroomError(Code.DEADLINE_EXCEEDED, message, "Send it again.") from None
    except (EOFError, OSError, HttpProcessingError, web.RequestPayloadError):
        raise StrongroomError(Code.INVALID_ARGUMENT, "The request is cut short.") from None


def _certificates_of(request: web.BaseRequest) -> list[bytes]:
    """The caller's own and then those that it sent with it, in PEM."""
    if not (tls := request.get_extra_info("ssl_object")):
        raise CallerLeftError
    own = ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))
    sent = tls._sslobj.get_unverified_chain() or []  # which is public only from Python 3.13
    return [text.encode() for text in (own, *(issuer.public_bytes() for issuer in sent[1:]))]
