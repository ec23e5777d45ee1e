"""Slow and numerous callers, against a server whose handlers only make replies."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

from cryptography.x509.oid import ExtendedKeyUsageOID

from strongroom import StrongroomError
from strongroom_host.broker.api import tls
from strongroom_host.broker.api.connect import call, places, reply, server
from strongroom_host.broker.api.dispatch import Route
from strongroom_host.broker.api.listening import listen_on
from strongroom_proto.pem import key_pem
from strongroom_proto.v1 import identity_pb2, run_pb2
from tests.connect.client import JSON, STREAM, Reply, framed, tls_of
from tests.keys import pki
from tests.site import on_a_loop

METHODS = run_pb2.DESCRIPTOR.services_by_name["RunService"].methods_by_name
SIGN_IN = identity_pb2.DESCRIPTOR.services_by_name["IdentityService"].methods_by_name["SignIn"]


def head(method="GetRun", length=2, kind=JSON, more=""):
    lines = f"Host: a\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n{more}"
    return f"POST /strongroom.v1.RunService/{method} HTTP/1.1\r\n{lines}\r\n".encode()


@asynccontextmanager
async def serving():
    ca, stopped, writers = pki.root("CN=CA"), asyncio.Queue(), []
    waiting = asyncio.Event()
    own, client = ca.leaf("localhost", purposes=[ExtendedKeyUsageOID.SERVER_AUTH]), ca.leaf("a")
    known = tls_of(ca.pem, client.chain, key_pem(client.key))

    async def once(request, _):
        if isinstance(request, StrongroomError):
            raise request
        return run_pb2.GetRunResponse()

    async def without_end(request, context):
        await once(request, context)
        try:
            while True:
                await context.write(run_pb2.ReadRunResponse(data=bytes(3 << 20)))
        finally:
            stopped.put_nowait(None)

    async def for_an_issuer(*_):
        waiting.set()
        await asyncio.Future()

    async def dial(first=b"", context=known):
        name = "localhost" if context else None
        reader, writer = await asyncio.open_connection(*address, ssl=context, server_hostname=name)
        writers.append(writer)
        writer.write(first)
        return reader, writer

    routes = Route(METHODS["GetRun"], once), Route(METHODS["ReadRun"], without_end)
    routes += (Route(SIGN_IN, for_an_issuer),)
    given, listener = tls.ServerTls(own.key, own.chain, ca.pem), listen_on("", "")
    address, served = (
        listener.getsockname(),
        server.HttpServer(routes, lambda: tls.for_http(given), listener),
    )
    try:
        yield SimpleNamespace(dial=dial, stopped=stopped, waiting=waiting, ca=ca)
    finally:
        for writer in writers:
            writer.transport.abort()
        await served.stop(0.1)


async def heard(dialling, until=b"}"):
    """Empty if it was dropped."""
    with suppress(OSError, EOFError):
        reader, _ = await dialling
        return await reader.readuntil(until)
    return b""


@on_a_loop
async def test_only_a_certificate_from_a_known_ca_gets_a_reply():
    async with serving() as served:
        stranger = pki.root("CN=CA").leaf("a")
        for pair in ((), (stranger.chain, key_pem(stranger.key))):
            assert await heard(served.dial(head() + b"{}", tls_of(served.ca.pem, *pair))) == b""
        assert await heard(served.dial(head() + b"{}", None)) == b""
        assert b" 200 " in await heard(served.dial(head() + b"{}"))


@on_a_loop
async def test_no_ticket_lets_a_caller_come_back_without_its_chain():
    async with serving() as served:
        reader, writer = await served.dial(head() + b"{}")
        await reader.readuntil(b"}")
        assert not writer.get_extra_info("ssl_object").session.has_ticket


@on_a_loop
async def test_slow_handshake_headers_and_body_are_cut_off(monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 0.5)
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(call, "PATIENCE_SECONDS", 0.1)
    async with serving() as served:
        handshake, headers, body, stream = await asyncio.gather(
            heard(served.dial(b"\x16", None)),
            heard(served.dial(head()[:-2])),
            heard(served.dial(head() + b"{")),
            heard(served.dial(head("ReadRun", 7, STREAM) + b"\0")),
        )
    assert handshake == headers == b""
    assert b" 504 " in body
    assert b"did not arrive" in stream


@on_a_loop
async def test_huge_body_is_refused_unread_and_another_is_invited():
    async with serving() as served:
        expect = "Expect: 100-continue\r\n"
        assert b" 400 " in await heard(served.dial(head(length=1 << 40, more=expect)), b"\n")
        assert b" 100 " in await heard(served.dial(head(more=expect)), b"\n")


@on_a_loop
async def test_caller_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(reply, "STALLED_SECONDS", 0.1)
    async with serving() as served:
        await served.dial(head("ReadRun", 7, STREAM) + framed({}))
        await served.stopped.get()
        assert b" 200 " in await heard(served.dial(head() + b"{}"))


@on_a_loop
async def test_deadline_does_not_tear_the_message_that_is_being_sent():
    async with serving() as served:
        request = head("ReadRun", 7, STREAM, "Connect-Timeout-Ms: 400\r\n") + framed({})
        reader, _ = await served.dial(request.replace(b"HTTP/1.1", b"HTTP/1.0"))  # so no chunks
        await served.stopped.get()
        _, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert Reply(200, {"Content-Type": STREAM}, body).reason == "DEADLINE_EXCEEDED"


@on_a_loop
async def test_strangers_and_idle_connections_give_way_and_calls_do_not(monkeypatch):
    monkeypatch.setattr(places, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 600)
    async with serving() as served:
        stranger, _ = await served.dial(b"", None)
        idle, _ = await served.dial(head() + b"{}")
        await idle.readuntil(b"}")
        for reader in (stranger, idle):
            assert await heard(served.dial(head("ReadRun", 7, STREAM) + framed({})), b"data")
            assert await reader.read() == b""
        assert await heard(served.dial(head() + b"{}")) == b""


@on_a_loop
async def test_sign_in_that_waits_gives_way(monkeypatch):
    monkeypatch.setattr(places, "MAX_CONNECTIONS", 1)
    async with serving() as served:
        await served.dial(head("SignIn").replace(b"RunService", b"IdentityService") + b"{}")
        await served.waiting.wait()
        assert b" 200 " in await heard(served.dial(head() + b"{}"))


def test_whoever_has_the_most_idle_connections_loses_the_longest_unused(monkeypatch):
    monkeypatch.setattr(places, "MAX_CONNECTIONS", 3)
    taken, dropped = places.Places(), []
    for name in (b"a1", b"b1", b"b2"):
        taken.take(name, name[:1], partial(dropped.append, name))
    with taken.in_a_call(b"b1"):
        pass
    assert taken.make_room()
    assert taken.make_room()
    assert dropped == [b"b2"]


@on_a_loop
async def test_large_bodies_of_one_certificate_take_turns_and_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(places, "LARGE_AT_ONCE", 1)
    large = head(length=20_000, more="Connect-Timeout-Ms: 300\r\n") + b"{}".ljust(20_000)
    async with serving() as served:
        await heard(served.dial(head(length=20_000, more="Expect: 100-continue\r\n")), b"\n")
        other = served.ca.leaf("b")
        others = tls_of(served.ca.pem, other.chain, key_pem(other.key))
        assert b" 504 " in await heard(served.dial(large))
        assert b" 200 " in await heard(served.dial(head() + b"{}"))
        assert b" 200 " in await heard(served.dial(large.replace(b": 300", b": 9000"), others))
