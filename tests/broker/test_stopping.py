"""A stop leaves no work behind, to find the store closed or the event loop gone."""

import asyncio
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from types import SimpleNamespace

import grpc
import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID
from grpc_health.v1 import health_pb2

from strongroom_host.blobs import Blobs
from strongroom_host.broker.api.connect.server import HttpServer
from strongroom_host.broker.api.dispatch import Route
from strongroom_host.broker.api.listening import listen_on
from strongroom_host.broker.api.server import GrpcServer
from strongroom_host.broker.api.tls import ServerTls, for_http
from strongroom_host.broker.app import monitor
from strongroom_host.broker.store.database import Statement
from strongroom_host.broker.store.remote.launcher import Launcher
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.launcher.host_calls import HostCalls
from strongroom_host.telemetry.signals import handling_stops
from strongroom_proto.pem import key_pem
from strongroom_proto.v1 import run_pb2
from tests.connect.client import tls_of
from tests.keys import pki
from tests.site import Site, eventually, fails, free_port, gone, on_a_loop

CHECK = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"]


async def stop_over_grpc(route, begun):
    server = GrpcServer([route])
    port = await server.start("", grpc.local_server_credentials())
    with grpc.secure_channel(f"127.0.0.1:{port}", grpc.local_channel_credentials()) as channel:
        call = channel.unary_unary(route.path).future(b"")
        await begun.wait()
        await server.stop(0)
        call.cancel()


async def stop_over_http(route, begun):
    ca, listener = pki.root("CN=CA"), listen_on("", "")
    own, client = ca.leaf("localhost", purposes=[ExtendedKeyUsageOID.SERVER_AUTH]), ca.leaf("a")
    server = HttpServer([route], lambda: for_http(ServerTls(own.key, own.chain, ca.pem)), listener)
    _, writer = await asyncio.open_connection(
        *listener.getsockname(),
        ssl=tls_of(ca.pem, client.chain, key_pem(client.key)),
        server_hostname="localhost",
    )
    headers = "Host: a\r\nContent-Type: application/proto\r\nContent-Length: 0"
    writer.write(f"POST {route.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    await begun.wait()
    await server.stop(0.01)
    writer.transport.abort()


def stopped_during_a_call(stop, clean_up):
    """Whether a call that the stop cancelled had ended when the stop returned."""

    async def story():
        begun, ended = asyncio.Event(), asyncio.Event()

        async def serve(*_):
            begun.set()
            try:
                await asyncio.Future()
            finally:
                await clean_up()
                ended.set()

        await stop(Route(CHECK, serve), begun)
        return ended.is_set()

    return asyncio.run(story())


@pytest.mark.parametrize("stop", [stop_over_grpc, stop_over_http])
def test_server_waits_for_the_calls_that_it_cancels(stop):
    assert stopped_during_a_call(stop, lambda: asyncio.sleep(0.05))


@pytest.mark.parametrize("stop", [stop_over_grpc, stop_over_http])
def test_server_does_not_wait_for_ever(stop):
    assert not stopped_during_a_call(stop, asyncio.Future)


@on_a_loop
async def test_connection_that_comes_just_as_the_http_server_stops_is_no_error(caplog):
    server = HttpServer([], lambda: None, listener := listen_on("", ""))
    await asyncio.sleep(0)  # it now waits for a connection
    with socket.create_connection(listener.getsockname()):
        await asyncio.sleep(0)  # the loop sees the connection, but resumes this task first
        await server.stop(0.01)
    assert not caplog.records


@pytest.mark.parametrize("is_answered", [False, True])
def test_scrape_that_overlaps_the_loops_end_is_no_error(is_answered, monkeypatch, caplog):
    """A scrape asks the loop twice: first whether the broker is ready, and then for gauges."""
    port, asked, closed, pages = free_port(), threading.Event(), threading.Event(), []

    def ask_slowly(work, loop, ask=asyncio.run_coroutine_threadsafe):
        work.close()
        pages.append(threading.current_thread())
        answer = ask(asyncio.sleep(0 if is_answered else 60, []), loop)

        def result(seconds):
            if is_answered:
                answer.result()
            asked.set()
            closed.wait(20)
            return answer.result(seconds)

        return SimpleNamespace(result=result, cancel=answer.cancel)

    async def serve():
        with (
            monitor.monitor(f"127.0.0.1:{port}", broker=None),
            socket.create_connection(("127.0.0.1", port)) as scraper,
        ):
            scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert await asyncio.to_thread(asked.wait, 20)

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", ask_slowly)
    asyncio.run(serve())
    closed.set()
    pages[0].join()
    assert not caplog.records


def refuses_connections(site):
    host, port = site.address.split(":")
    with suppress(ConnectionError), socket.create_connection((host, int(port))):
        return False
    return True


@pytest.mark.ordinary("A launcher listens until its enclave has ended.")
def test_run_that_is_being_recorded_as_the_broker_stops_is_ended(template, tmp_path, backend):
    site = Site.copy_of(template, tmp_path, backend, max_runs=2)  # and one for a caller
    try:
        spec = site.start("--no-worker").spec("", site.granted())
        with (
            site.connect() as broker,
            ThreadPoolExecutor() as threads,
            closing(sqlite3.connect(site.home / "broker/broker.db", timeout=20)) as database,
        ):
            database.execute("BEGIN IMMEDIATE")
            request = run_pb2.CreateRunRequest(spec=spec)
            both = [threads.submit(broker.runs.CreateRun, request) for _ in range(2)]
            # So the other has been let in, and waits for the database.
            assert "unfinished runs" in str(next(as_completed(both)).exception())
            site.process.terminate()
            eventually(lambda: refuses_connections(site))
        assert site.process.wait(30) == 0
    finally:
        site.stop()
    kinds = [entry["kind"] for entry in site.log() if "run" in entry]
    assert kinds == ["run.created", "run.failed"]


@pytest.mark.ordinary("A sealed broker cannot answer while its database is locked.")
def test_refusal_of_a_caller_who_has_left_is_no_error(template, tmp_path, backend):
    site = Site.copy_of(template, tmp_path, backend).start("--no-worker")
    request = run_pb2.CreateRunRequest(spec=run_pb2.RunSpec(agent="nobody"))
    try:
        with closing(sqlite3.connect(site.home / "broker/broker.db", timeout=20)) as database:
            database.execute("BEGIN IMMEDIATE")
            with fails("DEADLINE_EXCEEDED"), site.connect() as broker:
                broker.runs.CreateRun(request, 0.5)
            time.sleep(0.3)  # in which the broker hears of that
        with fails("NOT_FOUND"), site.connect() as broker:  # so the first has been refused too
            broker.runs.CreateRun(request)
    finally:
        site.stop()  # which fails on a traceback


@pytest.mark.ordinary("A sealed broker has no file of keys.")
def test_sigterm_during_the_start_is_an_orderly_stop(template, tmp_path, backend):
    site = Site.copy_of(template, tmp_path, backend)
    (keys := site.home / "broker/master-keys.json").unlink()
    os.mkfifo(keys, 0o600)
    site.launch()
    with keys.open("w"):  # which returns once the broker is reading it
        site.stop()


def test_more_sigterms_during_a_stop_do_not_make_it_fail(own_site):
    site = own_site.start()
    for server in (site, *site.stewards):
        while server.process.poll() is None:
            server.process.terminate()
            time.sleep(0.002)
        assert server.process.returncode == 0, server.output


@on_a_loop
async def test_many_sigterms_while_the_loop_is_busy_are_no_error(monkeypatch):
    stopped, errors = asyncio.Event(), []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    with handling_stops(stopped.set):
        for _ in range(5000):  # more than its socket holds
            signal.raise_signal(signal.SIGTERM)
        await stopped.wait()
    assert not errors


def test_launcher_waits_for_its_worker_to_end(sealed_template, tmp_path, backend):
    site = Site.copy_of(sealed_template, tmp_path, backend).start()
    children = site.descendants()
    (worker,) = (child for child in children if "strongroom_host.worker" in child.cmdline())
    try:
        worker.send_signal(signal.SIGSTOP)
        site.process.terminate()
        eventually(lambda: all(gone(child) for child in children if child != worker))
        with pytest.raises(subprocess.TimeoutExpired):
            site.process.wait(1)
    finally:
        if not gone(worker):
            worker.send_signal(signal.SIGCONT)
        site.stop()
    assert gone(worker)


def test_enclaves_last_call_cannot_keep_the_write_lock(tmp_path, caplog):
    """The launcher is still waiting for that lock when it clears up after the enclave."""
    asked = threading.Event()

    class Announcing(Sqlite):
        def begin(self, *query, write=True):
            asked.set()
            return super().begin(*query, write=write)

    with closing(Announcing(path := tmp_path / "broker.db")) as database:
        calls = HostCalls(database, blobs := Blobs(tmp_path / "blobs"), blobs, {})
        with ThreadPoolExecutor() as threads, database.begin(), calls.serving() as port:
            asked.clear()
            threads.submit(Launcher(port, calls.token).tell, "begin", True, [])
            assert asked.wait(20)
        with closing(sqlite3.connect(path, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
    assert not caplog.records


def test_enclaves_transaction_is_not_rolled_back_under_a_statement(tmp_path):
    """The statement would then be in no transaction, and so be committed alone."""
    asked, write = threading.Event(), Statement("CREATE TABLE half_done (id)")

    class Slow(Sqlite):
        def exchange(self, connection, statements):
            if statements[0].sql == write.sql:
                asked.set()
                time.sleep(0.3)
            return super().exchange(connection, statements)

    with closing(Slow(tmp_path / "broker.db")) as database:
        calls = HostCalls(database, blobs := Blobs(tmp_path / "blobs"), blobs, {})
        with ThreadPoolExecutor() as threads, calls.serving() as port:
            launcher = Launcher(port, calls.token)
            handle, _ = launcher.call(tuple[int, list], "begin", True, [])
            threads.submit(launcher.tell, "send", handle, [write])
            assert asked.wait(20)
        assert database.peek(Statement("SELECT name FROM sqlite_master")) == []
