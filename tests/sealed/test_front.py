"""The launcher's front, before a server that only echoes."""

import asyncio
import os
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import pytest

from strongroom_host.launcher import front
from tests.site import free_port, on_a_loop

TLS, HTTP = front.TLS + bytes(20), b"GET /steward HTTP/1.1\r\n"


async def echo(reader, writer):
    with closing(writer), suppress(OSError, asyncio.CancelledError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


@asynccontextmanager
async def dialling(behind=echo, **options):
    """Gives a function that connects, and sends its argument. As in an enclave, TLS has a port."""

    async def dial(first):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        stack.callback(lambda: writer.transport.abort())  # a writer that is not kept closes
        writer.write(first)
        return reader, writer

    def port_for(first):
        return servers[first.startswith(front.TLS)].sockets[0].getsockname()[1]

    async with AsyncExitStack() as stack:
        servers, port = (
            [await asyncio.start_server(behind, "127.0.0.1", 0) for _ in "ab"],
            free_port(),
        )
        for server in servers:
            stack.callback(server.close)
        await stack.enter_async_context(front.forwarding(f"127.0.0.1:{port}", port_for, **options))
        yield dial


async def heard(connection):
    """Empty if it was dropped."""
    with suppress(ConnectionError):
        return await connection[0].read(100)
    return b""


@pytest.mark.parametrize(
    ("first", "most", "other"), [(TLS, 3, HTTP), (HTTP, 2, TLS)], ids=["tls", "http"]
)
@on_a_loop
async def test_each_kind_of_connection_has_its_own_cap(monkeypatch, first, most, other):
    monkeypatch.setattr(front, "_MOST_TLS", 3)
    monkeypatch.setattr(front, "_MOST_HTTP", 2)
    async with dialling() as dial:
        held = [await dial(first) for _ in range(most)]
        assert [await heard(each) for each in held] == [first] * most
        assert await heard(await dial(first)) == b""
        assert await heard(await dial(other)) == other
        held[0][1].close()
        while not await heard(await dial(first)):  # until its place is free
            pass
        assert await heard(await dial(first)) == b""


@on_a_loop
async def test_two_addresses_of_one_enclave_share_the_cap_on_tls(monkeypatch):
    monkeypatch.setattr(front, "_MOST_TLS", 1)
    async with dialling(taken=(taken := Counter())) as one, dialling(taken=taken) as other:
        assert await heard(await one(TLS)) == TLS
        assert await heard(await other(TLS)) == b""


@on_a_loop
async def test_front_without_a_cap_refuses_nobody(monkeypatch):
    monkeypatch.setattr(front, "_MOST_HTTP", 1)
    async with dialling(capped=False) as dial:
        assert [await heard(await dial(HTTP)) for _ in range(3)] == [HTTP] * 3


@pytest.mark.parametrize("sent", [b"", b"GET /"])
@on_a_loop
async def test_connection_that_never_says_what_it_is_for_is_dropped(monkeypatch, sent):
    monkeypatch.setattr(front, "_FIRST_SECONDS", 0.01)
    async with dialling() as dial:
        assert await heard(await dial(sent)) == b""


@on_a_loop
async def test_silence_ends_http_and_not_tls(monkeypatch):
    monkeypatch.setattr(front, "_SILENT_SECONDS", 0.05)
    async with dialling() as dial:
        tls = await dial(TLS)
        assert await heard(tls) == TLS
        await (await dial(HTTP))[0].read()  # to its end
        tls[1].write(b"still here")
        assert await heard(tls) == b"still here"


@on_a_loop
async def test_all_arrives_in_order_though_the_sender_has_closed():
    sent = os.urandom(8 << 20)

    async def send_and_close(reader, writer):
        with closing(writer):
            writer.write(await reader.readexactly(len(TLS + sent)))

    async with dialling(send_and_close) as dial:
        reader, _ = await dial(TLS + sent)
        is_same = await reader.read() == TLS + sent
    assert is_same


@on_a_loop
async def test_sender_is_held_back_while_nothing_reads():
    """Or a stranger could fill the launcher's memory."""
    async with dialling() as dial:
        _, writer = await dial(TLS)
        for _ in range(256):
            writer.write(bytes(1 << 20))
            if not await is_drained(writer):
                return
    pytest.fail("256 MiB went in, and nothing came out")


async def is_drained(writer):
    with suppress(TimeoutError):
        await asyncio.wait_for(writer.drain(), 0.3)
        return True
    return False
