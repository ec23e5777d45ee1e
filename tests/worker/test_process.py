"""`strongroom worker`, from an empty home to its exit."""

import json
import os
import signal

import psutil
import pytest

from strongroom import Client
from strongroom._broker.profiles import Profiles
from strongroom_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED, CreateRunRequest
from tests.site import eventually, fails, free_port, pinned
from tests.telemetry.watchers import value
from tests.worker.fake import Fake
from tests.worker.fleet import Balancer, Pod, token_file

FOREVER = "import time; time.sleep(100)"


def names(site):
    return [it.name for it in site.workers()]


@pytest.fixture(scope="module")
def veteran(bare):
    """Starts workers that share a home, so that only the first of them fetches an image."""
    token, home = token_file(bare), bare.folder / "veteran"
    return lambda *options: Pod(bare, "--token-file", token, *options, home=home)


def test_worker_enrols_serves_drains_and_returns_as_itself(vacant):
    site, token, data = vacant, token_file(vacant, "pods"), vacant.granted()
    nobody = f"127.0.0.1:{free_port()}"
    with Balancer(site.address) as balancer, Client(home=site.home) as client:
        brokers = "--broker", nobody, "--broker", f"localhost:{balancer.port}"
        with Pod(site, "--token-file", token, *brokers, "--log-format", "json") as pod:
            pod.ready()
            (name,) = names(site)
            assert name.startswith("pods-")
            before = balancer.accepted
            session = client.session(pinned(site.scripted()), inputs={"data": data})
            assert session.call({"code": "return 1"}).result == 1
            assert value(pod.monitor, "strongroom_worker_enclaves") == 1
            assert value(pod.monitor, "strongroom_worker_slots") == site.workers()[0].slots
            assert (balancer.accepted, balancer.open) == (before, 1)

            run_id = site.begin("import time; time.sleep(1)", data)
            # The kernel may pick any thread, and Python runs handlers only in the first.
            os.kill(psutil.Process(pod.process.pid).threads()[1].id, signal.SIGTERM)
            assert pod.ended() == 0
        assert site.ended(run_id).state == RUN_STATE_SUCCEEDED
        with fails("SESSION_ENDED", "worker is shutting down"):
            session.call({"code": ""})
    assert {json.loads(it)["service"] for it in pod.output.splitlines()} == {"worker"}
    assert {it.name for it in pod.home.iterdir()} == {"profiles", "workers"}

    token.unlink()
    with Pod(site, "--token-file", token, home=pod.home) as again:
        again.ready()
        assert names(site) == [name]
        site.cli("identity", "revoke", "pods")
        assert again.ended() == 3


@pytest.mark.slow
@pytest.mark.parametrize("how", ["deadline", "second signal"])
def test_draining_takes_no_new_run_and_is_cut_short(vacant, veteran, how):
    site, data = vacant, vacant.granted()
    seconds = "2" if how == "deadline" else "600"
    with veteran("--drain-seconds", seconds) as pod:
        pod.ready()
        run_id = site.begin(FOREVER, data)
        pod.process.terminate()
        eventually(lambda: pod.readiness() == "It is draining.")
        eventually(lambda: site.workers()[0].draining)
        with site.connect() as broker:
            waiting = broker.runs.CreateRun(CreateRunRequest(spec=site.spec("", data))).run.id
        if how == "second signal":
            pod.process.send_signal(signal.SIGINT)
        assert pod.ended() == 0
    site.cli("runs", "cancel", waiting)
    assert site.ended(run_id).error.reason == "INTERRUPTED"
    assert not site.ended(waiting).worker


@pytest.mark.slow
def test_each_end_gives_up_on_a_silent_other_and_the_worker_moves(vacant, veteran):
    def once(claims, over):
        yield claims
        over.wait()

    site, data = vacant, vacant.granted()
    mute = Fake(site, reports=once)
    with mute, Balancer(site.address) as one, Balancer(site.address) as two:
        brokers = "--broker", one.address, "--broker", two.address
        with veteran(*brokers) as pod:
            pod.ready()
            used, other = (one, two) if one.open else (two, one)
            used.freeze()
            eventually(lambda: other.open and pod.readiness() == "ok")
            assert f"{used.address} has been silent" in pod.output
            with fails("DEADLINE_EXCEEDED", "heard nothing"):
                mute.ending()
            assert len(site.workers()) == 1  # though the broker never heard the first one end
            assert site.run("return 1", data).result == 1


@pytest.mark.slow
def test_worker_outlasts_its_broker_and_follows_a_new_ca(own_site):
    site = own_site
    site.configure(remote_simulated_workers=True)
    token = token_file(site.start("--no-worker"))
    with Pod(site, "--token-file", token) as pod:
        first, (name,) = pod.ready().credentials, names(site)
        site.stop()
        eventually(lambda: pod.readiness() == "It is not attached to a broker.")
        site.start("--no-worker").cli("keys", "rotate", "ca")
        eventually(lambda: pod.credentials.ca != first.ca)
        eventually(lambda: name not in site.json("keys", "list")["on_old_ca"])
        assert pod.ready().credentials.key != first.key
        assert names(site) == [name]


@pytest.mark.slow
def test_draining_broker_lets_an_idle_worker_go_and_keeps_a_busy_one(own_site):
    site = own_site
    site.configure(remote_simulated_workers=True, drain_seconds=100)
    token = token_file(site.start("--no-worker"))
    with Pod(site, "--token-file", token) as busy:
        busy.ready()
        run_id = site.begin(FOREVER, site.granted())
        with Pod(site, "--token-file", token) as idle:
            idle.ready()
            site.process.terminate()
            eventually(lambda: "This broker is draining" in idle.output)
            assert (busy.readiness(), len(names(site))) == ("ok", 1)
            site.cli("runs", "cancel", run_id)
            assert site.process.wait(30) == 0


@pytest.mark.slow
def test_start_with_a_dead_profile_uses_the_token_and_a_second_process_is_refused(vacant):
    site, token = vacant, token_file(vacant, "again")
    dead = site.identity("worker").name
    Profiles(home := site.folder / "reused").reserve("again")
    Profiles(home).save("again", Profiles(site.home).load(dead))
    site.cli("identity", "revoke", dead)
    with Pod(site, "--token-file", token, home=home) as pod:
        pod.ready()
        assert names(site)[0].startswith("again-")
        with Pod(site, home=home) as twin:
            assert (twin.ended(), "Another worker is using" in twin.output) == (1, True)


@pytest.mark.slow
def test_address_must_be_in_the_brokers_certificate(vacant):
    with (
        Balancer(vacant.address, "127.0.0.2") as balancer,
        Pod(vacant, "--token-file", token_file(vacant), "--broker", balancer.address) as pod,
    ):
        eventually(lambda: "`hosts`" in pod.output)
        assert not (pod.home / "profiles/default").exists()
