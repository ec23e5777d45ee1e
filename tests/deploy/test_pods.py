"""The chart's pods under runc, on PostgreSQL and S3, in the order of the cluster's guide."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from strongroom_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED
from tests.deploy.chart import BASES, BUBBLEWRAP, SERVICE, render
from tests.deploy.node import HOME, Node
from tests.site import Site, eventually

pytestmark = pytest.mark.slow

AS_UNIT = BUBBLEWRAP | {"bubblewrap": {"seccompProfile": "worker"}}
PEEK = """
    import os
    try:
        return open("/secrets/worker/token").read()
    except OSError as error:
        return [ctx.open("data").read(), type(error).__name__]
"""


@pytest.fixture(scope="module")
def node():
    with closing(Node()) as it:
        it.add_profile_of_unit("worker")
        yield it


@pytest.fixture(scope="module")
def release(node, postgres, s3, tmp_path_factory):
    """Installed as far as one broker, an admin's profile and the workers' token."""
    site = Site(tmp_path_factory.mktemp("laptop"))
    custody = {"broker": {"settings": {"custody": {"master_key": "file", "vault": None}}}}
    values = ["simulation.yaml", node.add_stores(postgres, s3), custody]

    def start(part, *more):
        return node.start(render(site.folder, *values, *more), part)

    setup = start("setup")
    bases = setup.exec("sh", "/setup/run")
    assert setup.exec("sh", "/setup/run") == bases
    node.secrets["keys"] = {
        "master-keys.json": setup.exec("cat", f"{HOME}/broker/master-keys.json")
    }
    setup.remove()
    # The broker's own address is the installation's public one.
    public = {"masterKeysSecret": "keys", "settings": {"hosts": ["0.0.0.0"]}}
    values += [json.loads(bases), {"broker": public}]
    broker = start("broker", BUBBLEWRAP).ready()
    node.hosts[SERVICE] = broker.ip
    token = broker.exec("strongroom", "identity", "recover", "admin")
    site.cli("login", "-", stdin=token.encode())
    token = site.cli("identity", "add", "workers", "--role", "worker", "--invite", "--reusable")
    node.secrets["strongroom-worker"] = {"token": token.stdout}
    return SimpleNamespace(site=site, start=start, broker=broker, bases=json.loads(bases))


@pytest.mark.parametrize(
    ("values", "jail", "error"),
    [
        ({}, "landlock", "PermissionError"),
        (BUBBLEWRAP, "bubblewrap", "FileNotFoundError"),
        (AS_UNIT, "bubblewrap", "FileNotFoundError"),
    ],
    ids=["simulation.yaml", "seccomp.json", "the systemd unit's filter"],
)
def test_a_worker_runs_an_agent_in_its_jail_and_drains(release, values, jail, error):
    site, worker = release.site, release.start("worker", values).ready()
    assert [(it.jail, it.slots, it.memory_bytes) for it in site.workers()] == [(jail, 4, 8 << 30)]
    status = worker.exec("cat", "/proc/1/status")
    assert all(it in status for it in (f"CapBnd:\t{0:016}", "NoNewPrivs:\t1", "Seccomp:\t2"))
    dataset = site.granted(b"ledger")
    assert site.run(PEEK, dataset).result == ["ledger", error]

    run = site.begin("import time; time.sleep(1)", dataset)
    worker.terminate()
    assert site.ended(run).state == RUN_STATE_SUCCEEDED
    assert worker.process.wait(60) == 0, worker.output
    assert all(json.loads(it) for it in worker.output.splitlines())
    eventually(lambda: not site.workers())


def test_a_second_broker_upgrades_the_database_joins_adds_its_base_and_leaves(release):
    other = release.start("broker", {"broker": {"upgradeDatabase": True}}).ready()
    assert "The database is up to date" in other.output
    assert json.loads(other.exec("sh", "/setup/add-base")) == release.bases
    other.terminate()
    assert other.process.wait(60) == 0, other.output
    assert release.broker.probe("readiness") == 200


def test_a_misspelt_setting_stops_a_broker_from_starting(release):
    broker = release.start("broker", {"broker": {"settings": {"max_run": 3}}})
    assert broker.process.wait(60) == 2
    assert "max_run" in broker.output


@pytest.mark.parametrize("privilege", ["procMount", "seccompProfile"])
def test_bubblewrap_needs_each_thing_that_the_chart_gives_it(node, tmp_path, privilege):
    objects = render(tmp_path, "simulation.yaml", BASES, BUBBLEWRAP)
    (container,) = objects["Deployment", "worker"]["spec"]["template"]["spec"]["containers"]
    del container["securityContext"][privilege]
    node.secrets.setdefault("strongroom-worker", {"token": ""})
    code = "from strongroom_host.jail.walls import *; print(bubblewrap_problem())"
    pod = node.start(objects, "worker", "python", "-c", code)
    assert pod.process.wait(60) == 0, pod.output
    assert pod.output.startswith("bwrap: ")
