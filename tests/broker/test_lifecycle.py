"""Starting, stopping and being killed."""

import json
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from strongroom._broker.profiles import Profiles
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_attestation.simulation.processor import QUOTING_ENCLAVE
from strongroom_host.broker.core.records.installation import Constants, PrivateKey
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.broker_pb2_grpc import BrokerServiceStub
from tests.site import BEST_JAIL, COMMAND, Site, eventually, fails, free_port, gone

pytestmark = pytest.mark.slow

FOREVER = """
    import signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True: pass
"""
JAILS = sorted({BEST_JAIL, "none"})


@pytest.fixture(scope="module", params=JAILS)
def jailed(request, template, tmp_path_factory, backend, stores):
    """A broker with that jail. A test that stops it starts it again."""
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend).moved(*stores)
    site.options = "--jail", request.param
    try:
        yield site.start(*site.options)
    finally:
        site.stop()


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_no_process_outlives_the_broker_and_nothing_is_lost(jailed, how):
    site = jailed
    data = site.granted(b"kept")
    done = site.run("return 'first'", data, idempotency_key=how)
    run_id, processes = site.begin(FOREVER, data), site.descendants()
    assert site.enclaves()
    getattr(site.process, how)()
    assert site.process.wait(30) == (0 if how == "terminate" else -9)
    eventually(lambda: all(map(gone, processes)))

    site.start(*site.options)
    assert site.record(run_id).error.reason == "INTERRUPTED"
    assert site.run("return ctx.open('data').read()", data).result == "kept"
    assert site.run("return 'first'", data, idempotency_key=how) == done


def test_enclave_dies_with_its_worker_and_another_worker_takes_over(jailed):
    site = jailed
    data = site.granted()
    run_id = site.begin(FOREVER, data)
    (worker,) = (each for each in site.descendants() if "strongroom_host.worker" in each.cmdline())
    others = worker.children(recursive=True)
    worker.kill()
    eventually(lambda: all(map(gone, others)))
    assert site.ended(run_id).error.reason == "INTERRUPTED"
    assert site.run("return 1", data).result == 1


def test_second_broker_on_the_same_state_is_refused_and_harms_no_run(site, command):
    run_id = site.begin(FOREVER, site.granted())
    assert "already serving" in site.cli("serve", code=1).text
    assert not site.record(run_id).HasField("end_time")
    command("runs", "cancel", run_id, site=site)
    eventually(lambda: not site.enclaves())


def test_agent_cannot_untie_itself_from_its_worker(site):
    if (BEST_JAIL, site.backend) != ("bubblewrap", "process"):
        pytest.skip("it takes bubblewrap, and an exec that reaches the kernel")
    # An exec from another thread clears the signal that a process gets when its parent dies.
    code = """
        import os, threading, time
        for descriptor in (3, 4):
            os.set_inheritable(descriptor, True)
        argv = open("/proc/self/cmdline").read().split("\\0")[:5]
        argv += ["-c", "import time; time.sleep(60)"]
        threading.Thread(target=os.execv, args=[argv[0], argv]).start()
        time.sleep(60)
    """
    site.begin(code, site.granted())
    eventually(lambda: any("-c" in it.cmdline() for it in site.enclaves()))
    worker, *others = site.descendants()
    worker.kill()
    eventually(lambda: all(map(gone, others)))


def test_separate_worker_gets_a_simulated_platform_only_if_the_settings_say_so(own_site):
    site = own_site.start("--no-worker")
    command = ("worker", "--jail", BEST_JAIL, "--as", site.identity("worker").name)
    assert site.json("status", code=1)["error"]["code"] == "NO_WORKER"
    assert "remote_simulated_workers" in site.cli(*command, code=3).text
    site.stop()
    site.configure(remote_simulated_workers=True)
    with subprocess.Popen([*COMMAND, *command], env=site.env) as worker:
        try:
            site.start("--no-worker").cli("status", "--wait", 30)
            assert site.run("return 1", site.granted()).result == 1
        finally:
            worker.kill()


def test_run_with_no_worker_fails_and_says_so(own_site):
    with fails("NO_WORKER"):
        own_site.start("--no-worker").run("return 1", own_site.granted())


def test_taken_port_is_named(own_site):
    with socket.create_server(("127.0.0.1", int(own_site.address.split(":")[1])), reuse_port=True):
        said = own_site.cli("serve", "--jail", "none", code=1).text
    assert f"cannot listen on {own_site.address}: address already in use" in said


def test_init_never_overwrites(site):
    path = site.home / "broker" / ("simulation.json" if site.stewards else "master-keys.json")
    before = path.read_bytes()
    assert "already a broker" in site.cli("init", "--simulation", code=2).text
    assert path.read_bytes() == before


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    """Made by its own `init`, and not started."""
    site = Site(tmp_path_factory.mktemp("production"))
    site.port = free_port()
    site.cli(
        "init", "--no-gramine", "--listen", f"127.0.0.1:{site.port}", "--host", "broker.example"
    )
    return site


def test_production_broker_trusts_intel_alone_and_runs_no_simulation(production, request):
    request.addfinalizer((site := production).stop)
    assert [constants.root for constants in site.records(Constants)] == [INTEL_ROOT]
    assert not [key for key in site.records(PrivateKey) if key.id.startswith("simulated")]
    assert "only Intel's root" in site.cli("serve", "--backend", "process", code=1).text
    with fails("UNSUPPORTED", "simulation only"):
        site.start("--no-worker").agent()


def test_init_names_the_broker_for_other_machines(production, request):
    request.addfinalizer((site := production).stop)
    assert site.start("--no-worker").invite("caller").address == f"broker.example:{site.port}"
    own = Profiles(site.home).load(None)
    tls = grpc.ssl_channel_credentials(own.ca.encode(), own.key.encode(), own.certificate.encode())

    def reach(name):
        options = [("grpc.ssl_target_name_override", name)]
        with grpc.secure_channel(own.address, tls, options) as channel:
            return BrokerServiceStub(channel).GetStatus(GetStatusRequest())

    assert reach("broker.example").root == INTEL_ROOT.hex()
    with pytest.raises(grpc.RpcError):
        reach("other.example")


def test_misspelt_setting_is_refused(own_site):
    own_site.configure(nonce_secnds=5)
    assert "Did you mean 'nonce_seconds'?" in own_site.cli("serve", code=2).text


def test_newer_database_is_refused_and_left_alone(own_site):
    own_site.sql("UPDATE alembic_version SET version_num = 'future'")
    assert "newer Strongroom" in own_site.cli("serve", code=1).text
    assert own_site.sql("SELECT version_num FROM alembic_version") == [("future",)]


def test_database_is_useless_without_its_master_key_and_old_versions_still_open(own_site):
    if own_site.stewards:
        pytest.skip("A sealed broker has no file of keys.")
    data = own_site.start("--no-worker").granted(b"old")
    own_site.stop()
    path = own_site.home / "broker/master-keys.json"
    keys = json.loads(path.read_text())["keys"]
    path.write_text(json.dumps({"format": 1, "keys": {"1": "00" * 32}}))
    assert "cannot be decrypted" in own_site.cli("serve", code=1).text
    path.write_text(json.dumps({"format": 1, "keys": keys | {"2": "11" * 32}}))
    assert own_site.start().run("return ctx.open('data').read()", data).result == "old"


def test_simulated_platform_is_renewed_before_it_expires(site):
    start = datetime.now(UTC)
    with site.opened() as opened:
        simulation, root, machines = opened.keys.simulation, opened.store.constants.root, set()
        for days in (0, 29, 31, 400, 4000):
            now = start + timedelta(days)
            quote = simulation.processor("worker", now).quote(QUOTING_ENCLAVE)
            collateral = simulation.vendor(now + timedelta(hours=6)).collateral(now)
            verified = verify_quote(quote, collateral, [root], now + timedelta(hours=25))
            machines.add(verified.platform.ppid)
    assert len(machines) == 1
