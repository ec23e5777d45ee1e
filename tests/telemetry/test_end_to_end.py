"""A broker and its worker, with a collector, a scraper and a log of JSON."""

import asyncio
import json
import random
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import grpc
import pytest
from opentelemetry.sdk.trace import TracerProvider

from strongroom import AsyncClient, Client
from strongroom_proto.errors import Code
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from tests.outside import script, serving
from tests.site import BEST_JAIL, COMMAND, Site, eventually, fails, free_port, pinned
from tests.telemetry.watchers import collecting, families, get, value

MANUAL = (Path(__file__).parents[2] / "docs/reference/broker.md").read_text()
RUN_AGENT = "strongroom.v1.RunService/RunAgent"
IDS = random.Random(5)


@pytest.fixture(scope="module")
def collector():
    with collecting() as it:
        yield it


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, collector):
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(template, folder, backend, remote_simulated_workers=True)
    site.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    site.monitor = f"127.0.0.1:{free_port()}"
    try:
        yield site.start("--monitor", site.monitor, "--log-format", "json", "--slots", "1")
    finally:
        site.stop()
    assert {it["service"] for it in lines(site)} <= {"broker", "worker"}


@pytest.fixture(scope="module")
def data(site):
    return site.granted()


def lines(site):
    return [json.loads(it) for it in site.output.splitlines()]


def new_parent():
    return f"00-{IDS.randbytes(16).hex()}-{IDS.randbytes(8).hex()}-01"


def application():
    return TracerProvider().get_tracer("application").start_as_current_span("work")


def id_of(span):
    return f"{span.get_span_context().trace_id:032x}"


def arrived(collector, trace_id, *names):
    eventually(lambda: {it.name for it in collector.trace(trace_id)}.issuperset(names))
    return collector.trace(trace_id)


def test_one_trace_spans_command_broker_and_worker(site, data, collector, monkeypatch):
    monkeypatch.setitem(site.env, "TRACEPARENT", parent := new_parent())
    task = json.dumps({"code": "return 1"})
    run = site.json("run", pinned(site.scripted()), "--input", f"data={data}", "--task", task)
    _, trace_id, parent_id, _ = parent.split("-")
    spans = arrived(collector, trace_id, "strongroom run", RUN_AGENT, "run", "launch")
    names = {it.id: it.name for it in spans} | {parent_id: "the shell"}
    assert {(it.service, it.name, names[it.parent]) for it in spans} >= {
        ("strongroom-cli", "strongroom run", "the shell"),
        ("strongroom-broker", RUN_AGENT, "strongroom run"),
        ("strongroom-broker", "run", RUN_AGENT),
        ("strongroom-broker", "waiting", "run"),
        ("strongroom-broker", "attesting", "run"),
        ("strongroom-broker", "working", "run"),
        ("strongroom-worker", "launch", "waiting"),
        ("strongroom-worker", "image", "launch"),
    }
    assert [it.attributes for it in spans if it.name == "run"] == [
        {"strongroom.run_id": run["run_id"]}
    ]


def test_each_caller_keeps_their_own_trace_and_gauges_follow(site, data, collector, command):
    """The second run is launched as the first frees the only slot."""

    async def run(client):
        with application() as span:
            await client.run(pinned(site.scripted()), inputs={"data": data}, task={"code": ""})
        return id_of(span)

    async def both():
        async with AsyncClient(home=site.home) as client:
            runs = asyncio.gather(run(client), run(client))
            await asyncio.to_thread(eventually, lambda: gauge("runs_waiting") == 2)
            assert [*map(gauge, ("runs_active", "workers", "slots", "slots_busy"))] == [3, 1, 1, 1]
            command("runs", "cancel", holder, site=site)
            return await runs

    def gauge(name, **labels):
        return value(site.monitor, f"strongroom_{name}", **labels)

    succeeded = gauge("runs_total", state="succeeded", code="OK")
    holder = site.begin("import time; time.sleep(60)", data)
    for trace_id in asyncio.run(both()):
        names = [it.name for it in arrived(collector, trace_id, RUN_AGENT, "launch")]
        assert (names.count("run"), names.count("launch")) == (1, 1)
    assert gauge("runs_total", state="succeeded", code="OK") == succeeded + 2
    assert gauge("runs_total", state="cancelled", code="CANCELLED") == 1
    with Client(home=site.home) as client:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        with application() as span:
            session.call({"code": ""})
        arrived(collector, id_of(span), RUN_AGENT, "run", "working")
        assert [*map(gauge, ("sessions", "runs_waiting", "runs_active"))] == [1, 0, 0]
        assert gauge("log_entries") == len(site.log())
    assert get(site.monitor, "/readyz") == get(site.monitor, "/livez") == (200, "ok\n")
    assert [*map(gauge, ("ready", "custody_available", "transaction_failures_total"))] == [1, 1, 0]
    assert gauge("transaction_seconds_count") > 0
    pieces = command("collateral", "list", "--json", site=site)["pieces"]
    first = min(datetime.fromisoformat(it["expire_time"]) for it in pieces)
    assert int(gauge("collateral_expiry_timestamp_seconds")) == first.timestamp()


def test_no_data_leaves_and_no_trace_enters(site, collector, command):
    data, agent = site.dataset(b"canary-dataset"), pinned(site.scripted())
    with site.connect() as broker:
        broker.secrets.CreateSecret(CreateSecretRequest(name="key", value=b"canary-secret-value"))
    with serving() as server, application() as span:
        header = "Authorization: Bearer {secret:key}"
        command("destination", "add", "api", f"{server.url}/v1", "--header", header, site=site)
        command("grant", data, "--agent", agent, "--allow", "api", "--diagnostics", site=site)
        code = f"""
            import os, sys  # canary-task
            held = ctx.open("data").read()
            print("canary-print", held), print("canary-stderr", file=sys.stderr)
            own = {{"traceparent": "{new_parent()}"}}
            sent = call("{server.url}/v1/canary-path?canary-query", held, own)
            refused = call("{server.url}/canary-refused")
            return ["canary-result", held, sent[0], refused[0], dict(os.environ), sys.argv]
        """
        result = site.run(script(code), data).result
        with fails("AGENT_FAILED", "canary-exception") as failed:
            site.run("raise ValueError('canary-exception')", data)
        with fails("NOT_FOUND", "canary-name"):
            site.run("", "canary-name")
    (seen,) = server.seen
    assert result[:4] == ["canary-result", "canary-dataset", 200, 403]
    assert (seen.body, seen.headers["authorization"]) == (result[1], "Bearer canary-secret-value")
    assert not re.search(f"trace|otel|{id_of(span)}", json.dumps([seen.headers, result]), re.I)

    def endings(name):
        found = (it for it in collector.trace(id_of(span)) if it.name == name)
        return [it.attributes.get("error.type") for it in found]

    eventually(lambda: endings(RUN_AGENT) == [None, "AGENT_FAILED", "NOT_FOUND"])
    assert endings("run") == [None, "AGENT_FAILED"]
    assert endings("outside call") == [None, "DESTINATION_REFUSED"]
    for name, labels in [
        ("outside_calls", {"code": "OK"}),
        ("outside_calls", {"code": "DESTINATION_REFUSED"}),
        ("runs", {"state": "failed", "code": "AGENT_FAILED"}),
        ("rpcs", {"method": "RunAgent", "code": "NOT_FOUND"}),
    ]:
        assert value(site.monitor, f"strongroom_{name}_total", **labels) == 1
    (line,) = [it for it in lines(site) if it.get("run_id") == failed.value.run_id]
    assert (line["trace_id"], "AGENT_FAILED" in line["message"]) == (id_of(span), True)
    for text in (get(site.monitor, "/metrics")[1], site.output, str(collector.requests)):
        assert "canary" not in text


def test_metadata_is_untrusted(site, collector):
    good, unsampled = new_parent(), new_parent()[:-1] + "0"
    bad = ["canary", f"{new_parent()}-canary", "ff" + new_parent()[2:], new_parent().upper()]
    bad += [f"00-{'0' * 32}-{'1' * 16}-01", "canary" * 500]
    others = ("tracestate", "a=canary"), ("baggage", "a=canary")
    with site.connect() as broker:
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            broker.channel.unary_unary("/canary/canary")(b"")
        for parent in (*bad, unsampled, good):
            broker.broker.GetStatus(GetStatusRequest(), metadata=[("traceparent", parent), *others])
    (span,) = eventually(lambda: collector.trace(good[3:35]))
    assert span.parent == good[36:52]
    assert not [it for parent in (*bad, unsampled) for it in collector.trace(parent[3:35].lower())]
    for text in (get(site.monitor, "/metrics")[1], site.output, str(collector.requests)):
        assert "canary" not in text


def test_manual_lists_the_metrics(site, data):
    def listed(heading):
        table = MANUAL.partition(f"### {heading}\n")[2].partition("###")[0]
        rows = re.findall(r"^\| `(\w+)` \| (\w+) \|([^|]*)\|", table, re.M)
        return {name: (kind, {*re.findall(r"\w+", labels)}) for name, kind, labels in rows}

    def served(address):
        return {
            it.name + "_total" * (it.type == "counter"): (
                it.type,
                {label for sample in it.samples for label in sample.labels} - {"le"},
            )
            for it in families(address)
            if not it.name.startswith(("process_", "python_"))
        }

    with fails("POLICY_REFUSED"):
        site.run("", site.dataset())
    site.run(script('call("http://127.0.0.1/unregistered")'), data)
    assert served(site.monitor) == listed("Broker")
    alerts = MANUAL.partition("### Suggested alerts")[2].partition("\n## ")[0]
    assert {*re.findall(r"(strongroom_\w+?)(?:_bucket)?\b", alerts)} <= {*listed("Broker")}
    assert {*re.findall(r"\b[A-Z]+_[A-Z]+\b", alerts)} <= {*Code.__members__}

    address = f"127.0.0.1:{free_port()}"
    argv = [*COMMAND, "worker", "--as", "watched", "--jail", BEST_JAIL, "--monitor", address]
    site.identity("worker", name="watched")
    with subprocess.Popen(argv, env=site.env) as worker:
        try:
            eventually(lambda: len(site.workers()) == 2)
            assert served(address) == listed("Worker")
        finally:
            worker.terminate()
    eventually(lambda: len(site.workers()) == 1)


def test_collector_that_hangs_holds_up_nothing(site, data, collector):
    collector.answering.clear()
    try:
        site.workers()
        assert collector.kept_waiting.wait(30)
        task = json.dumps({"code": "return 7"})
        run = site.json("run", pinned(site.scripted()), "--input", f"data={data}", "--task", task)
        assert run["result"] == 7
        assert not [it for it in collector.spans if run["run_id"] in it.attributes.values()]
    finally:
        collector.answering.set()


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, ""),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "only grpc"),
        ({"OTEL_EXPORTER_OTLP_COMPRESSION": "bogus"}, "Check the OTEL_ variables"),
    ],
)
def test_command_works_without_traces(site, more, warning):
    argv = [sys.executable, "-X", "importtime", *COMMAND[1:], "status"]
    done = subprocess.run(argv, env=site.env | more, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert warning in done.stderr if warning else "opentelemetry" not in done.stderr
