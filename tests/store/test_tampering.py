"""No decision believes a table, or a blob.

A broker is given a history in which much was taken back. Then its stores are changed in one way at
a time, and it is asked for everything. It must answer as before, or refuse with a clear error.
"""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace

import botocore.session
import pytest

from strongroom import Client, StrongroomError
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import LogKey
from strongroom_host.broker.api.server import start_server
from strongroom_host.broker.app import process
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_proto.v1 import dataset_pb2, identity_pb2, log_pb2, policy_pb2, run_pb2, secret_pb2
from strongroom_proto.v1.pseudonym_pb2 import RevealRequest
from tests.broker.test_key_release import exchange
from tests.outside import script, serving
from tests.site import Site, pinned, unique
from tests.spoils import REPORT, World
from tests.store.tampering import writer_of

pytestmark = pytest.mark.slow

CLEAR_ERRORS = {
    "STORAGE_FAILED",
    "DATA_CORRUPT",
    "LOG_REWRITTEN",
    "NOT_FOUND",
    "UNSUPPORTED",
    "CUSTODY_UNAVAILABLE",
}
READ = "return ctx.open('data').read()"
OUTSIDE = "--release", "--mrenclave", REPORT.mrenclave.hex()


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def story(request, template, tmp_path_factory):
    shared = map(request.getfixturevalue, ("postgres", "s3") * (request.param == "postgresql"))
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), "process").moved(*shared)
    with serving() as server, writer_of(site) as writer:
        try:
            yield tell(site.start(), server, writer)
        finally:
            site.stop()


def tell(site, server, writer):
    def set_secret(name, value):
        request = secret_pb2.CreateSecretRequest(name=name, value=value, replace=True)
        broker.secrets.CreateSecret(request)

    def compact():
        with site.opened() as opened:
            opened.store.compact(every=1)

    told = SimpleNamespace(site=site, server=server, writer=writer, world=World(site.vendor()))
    with site.connect() as broker:
        set_secret("key", b"the old key"), set_secret("token", b"the-old-token")
        site.cli("grant", "secret:key", *OUTSIDE)
        site.cli("destination", "add", "api", server.url, "--header", "X-Key: {secret:token}")
        told.open = site.granted({"a": "first", "b": "second"}, destinations=["api"], outputs=True)
        site.grant(told.open, site.scripted(), transcripts=True)
        site.cli("grant", told.open, *OUTSIDE)
        site.grant(told.open, "", get="uploads")
        site.grant(copy := site.dataset(), site.scripted(), write=True, outputs=True)
        told.copy, told.revoked, told.destroyed = copy, site.granted(), site.granted()
        told.spent, told.gone = site.granted(max_runs=1), site.identity("caller").name
        told.suspended = site.agent("def main(ctx): return 1")
        site.grant(told.open, told.suspended)
        site.run("ctx.create('out').write('x')", told.open, outputs={"out": copy})
        told.closed_runs = [site.run(READ, name).run_id for name in (told.revoked, told.destroyed)]
        told.with_tokens = [pseudonymised(site, names) for names in ("Ann", "Bo\nCy")]
        compact()
        told.earlier = writer.copy()

        site.dataset({"a": "first and more"}, told.open, append=True)
        told.call = script(f"return call('{server.url}/ok')")
        told.run_id = site.run(told.call, told.open, idempotency_key="once").run_id
        with Client(home=site.home) as client:
            client.session(pinned(site.scripted()), inputs={"data": told.open}).close()
        site.run(READ, told.spent)
        compact()
        set_secret("key", b"the new key"), set_secret("token", b"the-new-token")
        broker.policies.RevokeGrants(
            policy_pb2.RevokeGrantsRequest(dataset=told.revoked, caller="admin")
        )
        broker.identities.RevokeIdentity(identity_pb2.RevokeIdentityRequest(name=told.gone))
        site.cli("agent", "suspend", told.suspended.name)
        site.cli("dataset", "destroy", told.destroyed, "--yes")
        site.cli("keys", "rotate", "log")
        reply = broker.log.GetCheckpoint(log_pb2.GetCheckpointRequest())
    told.key = LogKey.parse(reply.log_key, reply.successions)
    told.checkpoint = told.key.open(reply.checkpoint)
    (dataset,) = site.records(Dataset, name=told.open)
    query = "SELECT blob FROM segments WHERE dataset_id = ? ORDER BY version, path"
    told.blobs = [blob for (blob,) in site.sql(query, dataset.id)]
    return told


def pseudonymised(site, names):
    """A run whose result has the tokens of those names, under a budget of one token."""
    (path := site.folder / "people.csv").write_text(f"name\n{names}\n")
    site.cli("dataset", "add", name := unique("people"), path, "--pseudonymise", "name")
    site.grant(name, site.scripted(), budgets={"reveals_in_total": 1})
    return site.run(READ, name).run_id


def requests(story, broker):
    """Each gives what the broker let out. None needs an enclave."""
    site, old = story.site, story.checkpoint

    def run(dataset, code="", agent=None, **fields):
        spec = site.spec(code, dataset, **fields)
        spec.agent = pinned(agent) if agent else spec.agent
        reply = broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec), timeout=20)
        return reply.run.id, reply.result_json

    def read(run_id, part):
        request = run_pb2.ReadRunRequest(id=run_id, part=f"RUN_PART_{part}")
        return b"".join(reply.data for reply in broker.runs.ReadRun(request))

    def download(name):
        replies = broker.datasets.ReadDataset(dataset_pb2.ReadDatasetRequest(dataset=name))
        return [(reply.file, reply.data) for reply in replies]

    def is_one_history():
        reply = broker.log.GetCheckpoint(log_pb2.GetCheckpointRequest(old_size=old.size))
        new = story.key.open(reply.checkpoint)
        merkle.verify_consistency(old.size, old.root, new.size, new.root, reply.proof)
        return reply.log_key

    def earlier_checkpoint():
        request = log_pb2.GetReceiptRequest(id=story.run_id, log_size=old.size)
        receipt = b"".join(reply.data for reply in broker.log.GetReceipt(request))
        return json.loads(receipt)["checkpoint"]

    def as_the_revoked_identity():
        with site.connect(story.gone) as gone:
            gone.runs.ListRuns(run_pb2.ListRunsRequest())

    def reveal(run_id):
        return dict(broker.pseudonyms.Reveal(RevealRequest(run_id=run_id)).values)

    def of_the_output():
        request = dataset_pb2.GetLineageRequest(dataset=story.copy)
        return [*broker.datasets.GetLineage(request).bound_by]

    return {
        "a secret": lambda: exchange(site, story.world, "secret:key")["secret"],
        "an earlier version": lambda: download(f"{story.open}@1"),
        "the latest version": lambda: download(story.open),
        "what binds an output": of_the_output,
        "a repeated request": lambda: run(story.open, story.call, idempotency_key="once"),
        "a transcript": lambda: read(story.run_id, "TRANSCRIPT"),
        "today's checkpoint": is_one_history,
        "an earlier checkpoint": earlier_checkpoint,
        "a list of files": lambda: broker.datasets.ListDatasetFiles(
            dataset_pb2.ListDatasetFilesRequest(dataset=story.open)
        ),
        "a token's value": lambda: reveal(story.with_tokens[0]),
        "more tokens than the budget": lambda: reveal(story.with_tokens[1]),
        "a revoked grant": lambda: run(story.revoked),
        "a spent budget": lambda: run(story.spent),
        "a suspended agent": lambda: run(story.open, agent=story.suspended),
        "a revoked grant's result": lambda: read(story.closed_runs[0], "RESULT"),
        "a destroyed dataset's result": lambda: read(story.closed_runs[1], "RESULT"),
        "a revoked identity": as_the_revoked_identity,
    }


def answers(broker, asked):
    found = {}
    for name, request in asked.items():
        try:
            with broker.errors():
                found[name] = request()
        except StrongroomError as error:
            found[name] = SimpleNamespace(code=error.code.name)
    return found


def wrong(change, honest, found):
    return [
        f"When {change}, {name} gives {answer!r}"
        for name, answer in found.items()
        if answer != honest[name] and getattr(answer, "code", "") not in CLEAR_ERRORS
    ]


def require_telling(honest):
    refused = [name for name, answer in honest.items() if hasattr(answer, "code")]
    assert refused == [*honest][10:17], honest
    assert CLEAR_ERRORS.isdisjoint(honest[name].code for name in refused)


def test_running_broker(story):
    site, problems = story.site, []

    def a_run():
        result = site.run(f"{story.call}, ctx.open('data/a').read()", story.open).result
        (status, body), _ = result
        if status != 200:  # the gateway's refusal, which goes to the agent
            return SimpleNamespace(code=body["error"]["code"])
        return result, story.server.seen[-1].headers["x-key"]

    with site.connect() as broker:
        asked = requests(story, broker) | {"a run that calls out": a_run}
        require_telling(honest := answers(broker, asked))
        for name, change in story.writer.changes(story.earlier, story.blobs[0]):
            with story.writer.having_made(change):
                problems += wrong(name, honest, answers(broker, asked))
        assert not problems, "\n".join(problems)
        assert answers(broker, asked) == honest
    site.cli("log", "verify")


def test_blobs(story):
    site = story.site

    def a_run():
        return site.run("return ctx.open('data/a').read()", story.open).result

    with site.connect() as broker:
        asked = requests(story, broker) | {"a run": a_run}
        honest, (first, second, third) = answers(broker, asked), story.blobs
        own = stored(site, first)
        for name, content in {
            "is edited": own[:-1] + bytes([own[-1] ^ 1]),
            "is cut": own[:-17],
            "is swapped for another file's": stored(site, second),
            "is swapped for a later part": stored(site, third),
            "is deleted": None,
        }.items():
            put(site, first, content)
            try:
                found = answers(broker, asked)
            finally:
                put(site, first, own)
            assert not wrong(f"a blob {name}", honest, found)
            assert found["a run"].code == found["the latest version"].code == "DATA_CORRUPT"


def stored(site, blob):
    if not site.s3:
        return (site.home / "broker/datasets" / blob).read_bytes()
    key = f"{site.database}/datasets/{blob}"
    return site.s3.client.get_object(Bucket=site.s3.BUCKET, Key=key)["Body"].read()


def put(site, blob, content):
    if site.s3:
        place = {"Bucket": site.s3.BUCKET, "Key": f"{site.database}/datasets/{blob}"}
        site.s3.client.delete_object(**place)
        return content and site.s3.client.put_object(**place, Body=content)
    (path := site.home / "broker/datasets" / blob).unlink(missing_ok=True)
    return content and path.write_bytes(content)


@contextmanager
def started_here(site, loop):
    """The real server without its worker, in this process, as a hundred starts must be quick."""

    async def start(installation):
        host = process.Host(None, None, None, None, installation.store.settings.listen)
        return await start_server(process.assemble(installation, host), host.listen)

    def on_the_loop(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    with site.opened() as installation:
        server, _ = on_the_loop(start(installation))
        try:
            yield
        finally:
            on_the_loop(server.stop(0))


@pytest.fixture
def loop():
    (thread := threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever)).start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_stopped_broker(story, loop, monkeypatch):
    # Or each start would parse the description of every AWS service again.
    monkeypatch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))

    def start_and_ask():
        with ExitStack() as stack:
            try:
                stack.enter_context(started_here(site, loop))
            except StrongroomError as error:
                return dict.fromkeys(honest, SimpleNamespace(code=error.code.name))
            broker = stack.enter_context(site.connect())
            return answers(broker, requests(story, broker))

    (site := story.site).stop()
    problems, refused_to_start, honest = [], set(), {}
    require_telling(honest := start_and_ask())
    for name, change in story.writer.changes(story.earlier, story.blobs[0]):
        with story.writer.having_made(change):
            problems += wrong(name, honest, found := start_and_ask())
        if all(hasattr(answer, "code") for answer in found.values()):
            refused_to_start.add(name)
    assert not problems, "\n".join(problems)
    assert {"log is rolled back", "all but log is rolled back"} <= refused_to_start
    assert start_and_ask() == honest
