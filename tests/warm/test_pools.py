"""Warm pools, and the queue that they serve."""

from pathlib import Path

import pytest
from google.rpc import error_details_pb2, status_pb2

from strongroom import Client
from strongroom_host.broker.core.records.catalog import HeldCollateral
from strongroom_proto import status
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.pool_pb2 import ListPoolsRequest
from tests.site import Site, eventually, fails, gone, pinned

pytestmark = pytest.mark.slow

FOREVER = "import time; time.sleep(600)"
SEEN = "import sys; return vars(sys).setdefault('seen', []).append(1) or len(sys.seen)"


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(template, folder, backend, max_runs=8)
    try:
        yield site.start("--slots", "2", "--memory", "4GiB")
    finally:
        site.stop()


@pytest.fixture
def warm(site, do):
    """Sets the script agent's bounds, and gives its processes once the floor is reached."""

    def bound(floor, ceiling=None):
        do("pool", "set", site.scripted().name, "--floor", floor, "--ceiling", ceiling or floor)
        return settled(site, floor)

    yield bound
    bound(0)


def pool(site):
    with site.connect() as broker:
        found = broker.pools.ListPools(ListPoolsRequest()).pools
    return next(it for it in found if it.agent == site.scripted().name)


def settled(site, count):
    eventually(lambda: pool(site).ready == count == len(site.enclaves()))
    return site.enclaves()


def was_warm(site, run):
    created, attested, *_ = site.log(run.run_id)
    return attested["challenged"] < created["time"]


@pytest.mark.each_backend
def test_warm_enclave_serves_one_run_whose_receipt_verifies(site, do, warm):
    site.run(SEEN, data := site.granted())  # the first quote brings collateral, which drains pools
    for _ in range(2):
        (enclave,) = warm(1)
        run = site.run(SEEN, data)
        assert (run.result, was_warm(site, run)) == (1, True)
        eventually(lambda it=enclave: gone(it))
    Path("receipt").write_bytes(run.receipt)
    do("trust", "export", "trust")
    assert do("verify", "receipt", "--trust", "trust", "--json")["outcome"] == "succeeded"
    assert site.record(run.run_id).worker


def test_warm_enclave_is_refused_by_a_policy_on_its_machine(site, do, warm):
    data = site.granted(machines=["0" * 32])
    warm(1)
    with fails("POLICY_REFUSED") as caught:
        site.run("return 1", data)
    kinds = [it["kind"] for it in site.log(caught.value.run_id)]
    assert kinds == ["run.created", "enclave.attested", "run.refused"]
    do("runs", "receipt", caught.value.run_id, "receipt")
    do("trust", "export", "trust")
    assert do("verify", "receipt", "--trust", "trust", "--json")["outcome"] == "refused"


def test_pool_grows_with_demand_to_its_ceiling(site, warm):
    data = site.granted()
    warm(0, 2)
    assert not was_warm(site, site.run("return 1", data))
    settled(site, 1)
    with site.connect() as broker:
        request = pb.CreateRunRequest(spec=site.spec("return 1", data))
        for run in [broker.runs.CreateRun(request).run for _ in range(4)]:
            site.ended(run.id)
    settled(site, 2)


def test_pool_drains_when_a_policy_the_agent_or_collateral_changes(site, do, warm, client):
    data, unrelated, name = site.granted(), site.dataset(), site.scripted().name
    client.session(name, inputs={"data": data}).close()
    (enclave,) = warm(1)
    site.set_policy(unrelated, "")
    assert settled(site, 1) == [enclave]
    for change in (
        lambda: site.grant(data, site.scripted(), max_runs=9),
        lambda: site.agent("def main(ctx): return 2", name=name),
        lambda: site.forget(HeldCollateral) or site.run("return 1", data),
    ):
        (enclave,) = settled(site, 1)
        change()
        eventually(lambda it=enclave: gone(it))
    do("agent", "suspend", name)
    settled(site, 0)
    do("agent", "resume", name)
    site.run("return 1", data)


def test_warm_enclave_that_dies_is_replaced(site, warm):
    (enclave,) = warm(1)
    enclave.kill()
    eventually(lambda: pool(site).problem)
    assert settled(site, 1) != [enclave]


def test_pools_and_sessions_keep_within_the_workers_memory_and_yield_to_runs(
    site, do, warm, client
):
    large, data = site.agent("def main(ctx): return 1", memory="2GiB"), site.granted()
    site.grant(data, large)
    do("pool", "set", site.scripted().name, "--floor", 6)
    settled(site, 4)
    assert pool(site).wanted == 6
    assert client.run(large.name, inputs={"data": data}).result == 1
    with client.session(large.name, inputs={"data": data}):
        settled_beside = lambda: pool(site).ready == 2 and len(site.enclaves()) == 3  # noqa: E731
        eventually(settled_beside)
        with fails("BUSY", "as much as is left"):
            client.session(large.name, inputs={"data": data})
        assert client.run(large.name, inputs={"data": data}).result == 1
    do("pool", "set", site.scripted().name, "--floor", 2, "--ceiling", 1, code=2)


def test_one_caller_cannot_take_all_the_room_for_sessions(site, warm, client):
    data, other, agent = site.granted(), site.identity("caller").name, pinned(site.scripted())
    site.grant(data, site.scripted(), caller=other)
    site.grant(data, huge := site.agent("def main(ctx): return 1", memory="4GiB"))
    warm(0)
    with fails("UNSUPPORTED", "large enough"):
        client.session(huge.name, inputs={"data": data})
    with Client(home=site.home) as greedy, Client(other, home=site.home) as late:
        for _ in range(2):
            greedy.session(agent, inputs={"data": data})
        with fails("BUSY", "as much as is left"):
            greedy.session(agent, inputs={"data": data})
        assert late.session(agent, inputs={"data": data}).call({"code": "return 1"}).result == 1
        site.grant(data, site.scripted(), caller=(third := site.identity("caller").name))
        with Client(third, home=site.home) as last, fails("BUSY", "room for another session"):
            last.session(agent, inputs={"data": data})


def test_busy_caller_is_told_when_to_retry_and_starves_nobody(site, do):
    data, quiet = site.granted(), site.identity("caller").name
    site.grant(data, site.scripted(), caller=quiet)
    request = pb.CreateRunRequest(spec=site.spec(FOREVER, data))
    with site.connect() as broker:
        own = [broker.runs.CreateRun(request).run.id for _ in range(4)]
        refusal = broker.runs.CreateRun.future(request).exception()
    details = status_pb2.Status.FromString(
        dict(refusal.trailing_metadata())[status.TRAILER]
    ).details
    assert refusal.code().name == "RESOURCE_EXHAUSTED"
    assert details[1].Unpack(retry := error_details_pb2.RetryInfo())
    assert retry.retry_delay.ToMilliseconds() >= 100

    with site.connect(quiet) as broker:
        late = broker.runs.CreateRun(pb.CreateRunRequest(spec=site.spec(FOREVER, data))).run.id
    do("runs", "cancel", own[0])
    eventually(lambda: site.record(late).state == pb.RUN_STATE_RUNNING)
    assert [site.record(it).state for it in own[2:]] == [pb.RUN_STATE_PENDING] * 2
    for it in (*own[::-1], late):
        do("runs", "cancel", it)
    assert site.run("return 1", data).result == 1


def test_bulk_read_and_small_calls_go_on_together(site, client):
    data = site.granted(bytes(32 << 20))
    reading = site.begin("while True: ctx.open('data', 'rb').read()", data)
    with client.session(pinned(site.scripted()), inputs={"data": data}) as session:
        assert [session.call({"code": f"return {n}"}).result for n in range(20)] == [*range(20)]
    assert site.record(reading).state == pb.RUN_STATE_RUNNING
    site.cli("runs", "cancel", reading)


def test_pool_shrinks_when_unused_renews_by_age_and_its_floor_survives_a_restart(own_site, command):
    own_site.configure(pool_ceiling=2, pool_idle_seconds=4, attestation_seconds=5)
    site = own_site.start()
    data = site.granted()
    eventually(lambda: site.run("return 1", data) and site.workers()[0].warm_enclaves)
    eventually(lambda: not command("pool", "list", "--json", site=site)["pools"])
    eventually(lambda: not site.enclaves())
    command("pool", "set", site.scripted().name, "--floor", 1, site=site)
    site.stop()
    (first,) = settled(site.start(), 1)
    eventually(lambda: gone(first))
    assert settled(site, 1) != [first]
