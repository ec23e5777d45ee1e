"""Rule 10 inside the broker: its store, rounds and gate, in this process, with one steward."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, closing, nullcontext
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import aiohttp
import pytest

from strongroom import Code, StrongroomError
from strongroom_host.blobs import Blobs
from strongroom_host.broker import clock
from strongroom_host.broker.api import dispatch
from strongroom_host.broker.api.door import Door
from strongroom_host.broker.api.gate import Gate
from strongroom_host.broker.app import first_start, sealed
from strongroom_host.broker.core.transaction import BROKER, Actor, Process
from strongroom_host.broker.keys.keyring import Custodies, Keyring, stored_masters
from strongroom_host.broker.keys.private_keys import Keys, open_journal
from strongroom_host.broker.operations import stewards as stewards_module
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.measured import NAME, PUBLIC_CAS
from strongroom_host.broker.store import schema
from strongroom_host.broker.store import store as store_module
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.broker.store.store import Store
from strongroom_proto.sealed import FIRST_PROFILE
from strongroom_proto.v1 import broker_pb2
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, Access
from tests import outside
from tests.sealing.parties import Parties, hardware
from tests.site import fails, on_a_loop


@pytest.fixture
def open_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    council = {"stewards": [str(Parties("a", 1).council.stewards[0])], "threshold": 1}
    council |= {"root": "ab" * 32, "first_identity": "admin", "first_key": ""}
    settings = Settings.model_validate({"listen": "127.0.0.1:7443", "sealed": council})
    custodies = Custodies(folder, settings.custody)
    with closing(Sqlite(folder / "broker.db")) as database:
        with database.begin() as link:
            schema.create(link.connection)
            first_start.create_keys(link, custodies, settings, None)
            keyring = Keyring(custodies, stored_masters(link.connection))
        parts = Blobs(folder), Blobs(folder), open_journal(database, keyring), keyring

        def opened():
            store = Store(database, *parts, Process(settings))
            store.keys = store.read(BROKER, Keys, keyring)
            return closing(store)

        opened.settings, opened.database, opened.keyring = settings, database, keyring
        yield opened


@pytest.fixture
def witnessed(open_store, monkeypatch):
    """Gives a store and its stewards. The one steward answers until `silence` is called."""

    def quote(report_data):
        return hardware().quote(report_data=report_data), hardware().collateral

    async def answer(parties, inbox, outbox):
        steward = parties.stewards["a"]
        outbox.put_nowait((hello := steward.hello()).encode())
        attested, offer = steward.unlock(hello, await inbox.get(), parties.now)
        outbox.put_nowait(offer.encode())
        while True:
            outbox.put_nowait(steward.answer(attested, await inbox.get(), datetime.now(UTC)))

    @asynccontextmanager
    async def running():
        def silence():
            answering.cancel()
            monkeypatch.setattr(stewards_module, "PATIENCE", 0.05)

        parties, inbox, outbox = Parties("a", 1), asyncio.Queue(), asyncio.Queue()
        stewards = Stewards(parties.council, quote, "", b"")
        with open_store() as store:
            store.submit(BROKER, change).result()
            answering = asyncio.create_task(answer(parties, inbox, outbox))
            link = asyncio.create_task(stewards.converse(outbox.get, inbox.put))
            rounds = asyncio.create_task(stewards.keep_rounds(store, store.keys))
            try:
                await stewards.arrived.wait()
                await stewards.witness(clock.now())
                yield SimpleNamespace(store=store, stewards=stewards, silence=silence, link=link)
            finally:
                for task in (answering, link, rounds):
                    task.cancel()

    return running


def change(tx):
    tx.log("test.changed")
    return "a result"


def read(tx):
    return "a result"


def refuse(tx):
    raise StrongroomError(Code.POLICY_REFUSED, "A refusal.")


@pytest.mark.parametrize("way", ["transact", "consult"])
@pytest.mark.parametrize("work", [change, read, refuse])
@on_a_loop
async def test_no_outcome_is_heard_before_the_stewards_have_answered(witnessed, way, work):
    async with witnessed() as broker:
        with fails("POLICY_REFUSED") if work is refuse else nullcontext():
            assert await getattr(broker.store, way)(BROKER, work) == "a result"
        broker.silence()
        with fails("STEWARDS_MISSING"):
            await getattr(broker.store, way)(BROKER, work)


@on_a_loop
async def test_request_is_let_in_only_by_a_round_of_its_own(witnessed):
    async with witnessed() as broker:
        await Gate(broker.stewards, "ListBases").enter()
        broker.silence()
        with fails("STEWARDS_MISSING"):
            await Gate(broker.stewards, "ListBases").enter()


@on_a_loop
async def test_reply_or_error_waits_for_what_has_committed_since_the_request(witnessed):
    refusal = StrongroomError(Code.POLICY_REFUSED, "A refusal.")
    async with witnessed() as broker:
        await (gate := Gate(broker.stewards, "ListBases")).enter()
        broker.silence()
        await gate.before_a_reply()
        assert await gate.instead_of(refusal) is refusal
        broker.store.submit(BROKER, change).result()
        with fails("STEWARDS_MISSING"):
            await gate.before_a_reply()
        assert (await gate.instead_of(refusal)).code == Code.STEWARDS_MISSING


@pytest.mark.parametrize("commits", [False, True])
@on_a_loop
async def test_handlers_reply_waits_for_what_committed_while_it_ran(
    witnessed, monkeypatch, commits
):
    async def authenticate(*_):
        return Actor("id-1", "admin", frozenset({ROLE_ADMIN}))

    async def handler(*_):
        broker.silence()
        if commits:
            broker.store.submit(BROKER, change).result()
        return "a listing"

    caller = SimpleNamespace(metadata={}, forwarded=True, authenticate=authenticate)
    monkeypatch.setattr(dispatch, "Caller", lambda _: caller)
    method = broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods_by_name["GetStatus"]
    async with witnessed() as broker:
        behaviour = dispatch._guarded(broker, method, Access(roles=[ROLE_ADMIN]), handler)
        with fails("STEWARDS_MISSING") if commits else nullcontext():
            assert await behaviour(broker_pb2.GetStatusRequest(), None) == "a listing"


@on_a_loop
async def test_run_whose_caller_was_let_in_by_a_stopped_clock_is_dropped(witnessed, monkeypatch):
    async with witnessed() as broker:
        with monkeypatch.context() as patch:
            patch.setattr(clock, "_source", lambda: datetime.now(UTC) - timedelta(minutes=2))
            await Gate(broker.stewards, "RunAgent").enter()
        monkeypatch.setattr(stewards_module, "PATIENCE", 0.3)
        with fails("STEWARDS_MISSING"):
            await broker.store.transact(BROKER, read)


@on_a_loop
async def test_run_is_not_let_in_while_its_stewards_are_known_to_be_gone(witnessed):
    async with witnessed() as broker:
        await Gate(broker.stewards, "RunAgent").enter()
        broker.link.cancel()
        await asyncio.wait([broker.link])
        with fails("STEWARDS_MISSING"):
            await Gate(broker.stewards, "RunAgent").enter()


@on_a_loop
async def test_first_profile_waits_for_the_stewards_too(witnessed):
    async with witnessed() as broker, aiohttp.ClientSession() as session:
        url = f"http://127.0.0.1:{await (door := Door(broker.stewards)).open()}{FIRST_PROFILE}"
        door.first_profile = {"ca": "ours"}
        async with session.get(url) as response:
            assert "ours" in await response.text()
        broker.silence()
        async with session.get(url) as response:
            assert response.status == 503


def test_sealed_store_does_not_follow_another_broker(open_store):
    with open_store() as ours, open_store() as theirs:
        theirs.submit(BROKER, change).result()
        with fails("STORAGE_FAILED", "another broker, which has taken over"):
            ours.read(BROKER, read)
        assert ours.superseded.is_set()


@on_a_loop
async def test_round_for_a_new_batch_asks_the_database_nothing(witnessed, monkeypatch):
    """Each question would cross to the launcher, while the event loop waited."""
    monkeypatch.setattr(store_module, "_REMEMBERED", 8)
    async with witnessed() as broker:
        asked, peek = [], broker.store.database.peek
        with monkeypatch.context() as patch:
            patch.setattr(broker.store.database, "peek", lambda sql: asked.append(sql) or peek(sql))
            patch.setattr(stewards_module, "_HEARTBEAT", 60)
            for _ in range(20):
                await broker.store.transact(BROKER, change)
    assert asked == []


@pytest.fixture
def start(open_store, monkeypatch, tmp_path):
    """An enclave's start, on that state. Its host's environment names a CA of the host's own."""

    def with_root(root):
        council = open_store.settings.sealed.model_copy(update={"root": root})
        settings = open_store.settings.model_copy(update={"sealed": council, "bases": ["0" * 64]})
        public = SimpleNamespace(files={}, with_operators=lambda _: settings)
        monkeypatch.setattr(sealed.Measured, "read", lambda _: public)
        orders = SimpleNamespace(
            settings={}, dialect="sqlite", in_a_bucket=False, has_a_collateral_source=False
        )
        return sealed._Start(None, orders, tmp_path)

    (tmp_path / NAME).touch()
    outside.make_ca(tmp_path / "measured.pem").rename(tmp_path / PUBLIC_CAS)
    monkeypatch.setenv("SSL_CERT_FILE", str(outside.make_ca(tmp_path / "hosts.pem")))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", socket.getaddrinfo)  # which a start replaces
    monkeypatch.setattr(sealed, "RemoteDatabase", lambda *_: open_store.database)
    monkeypatch.setattr(sealed, "RemoteBlobs", lambda *_: Blobs(tmp_path))
    monkeypatch.setattr(sealed.Installation, "around", lambda store, *_: closing(store))
    with open_store() as store:
        store.submit(BROKER, change).result()
        with_root.own = store.constants.root.hex()
    return with_root


def test_enclave_trusts_the_measured_cas_and_not_its_hosts(start, tmp_path):
    start(start.own)
    measured = ssl.PEM_cert_to_DER_cert((tmp_path / PUBLIC_CAS).read_text())
    assert ssl.create_default_context().get_ca_certs(binary_form=True) == [measured]


def test_release_with_another_root_does_not_open_the_state(start, open_store):
    with fails("CONFLICT", "another attestation root"):
        start("cd" * 32)._open(open_store.keyring)


def test_time_starts_no_earlier_than_the_logs_last_entry(start, open_store, monkeypatch):
    later = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    with open_store() as store, monkeypatch.context() as patch:
        patch.setattr(clock, "_source", lambda: later)
        store.submit(BROKER, change).result()
    with (starting := start(start.own))._open(open_store.keyring):
        assert starting._stewards.clock.now(0) >= later
