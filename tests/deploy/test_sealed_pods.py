"""A sealed broker's pods under runc, on PostgreSQL and S3, in the order of the cluster's guide.

The steward and the first broker run under their systemd units' system call filters.
"""

import json
import shlex
from contextlib import closing

import pytest

from strongroom_host.steward.home import Token
from tests.deploy.chart import BASES, BUBBLEWRAP, SERVICE, render
from tests.deploy.node import HOME, Node, new_ip
from tests.deploy.units import setting
from tests.site import Site, eventually, write_files

pytestmark = pytest.mark.slow

# Its key is needed before its arguments are known.
STEWARD = 'until [ -e arguments ]; do sleep 0.1; done; exec strongroom "$@" $(cat arguments)'


@pytest.fixture(scope="module")
def node():
    with closing(Node()) as made:
        yield made


def start_steward(node, folder):
    """A worker's pod stands in for its machine."""
    node.secrets["strongroom-worker"] = {"token": ""}
    as_unit = node.add_profile_of_unit("steward")
    objects, ip = render(folder, "simulation.yaml", BASES, BUBBLEWRAP, as_unit), new_ip()
    (command,) = setting("steward", "ExecStart")
    _, *words, _ = shlex.split(command.replace("127.0.0.1:9466", f"{ip}:9464"))
    return node.start(objects, "worker", "tini", "--", "sh", "-c", STEWARD, "sh", *words, ip=ip)


def test_it_is_set_up_unlocked_runs_an_agent_and_a_standby_takes_over(node, postgres, s3, tmp_path):
    site, steward = Site(tmp_path), start_steward(node, tmp_path)
    made = steward.exec("strongroom", "steward", "init", "--simulation", "--name=bank", "--json")
    # There is no Service here. The standby has the second address, and the steward dials both.
    addresses = new_ip(), new_ip()
    settings = {"hosts": [*addresses], "sealed": {"stewards": [json.loads(made)["key"]]}}
    values = ["simulation.yaml", "sealed.yaml", node.add_stores(postgres, s3)]
    values.append({"broker": {"settings": settings}})

    def start(part, *more, ip=None):
        return node.start(render(tmp_path, *values, *more), part, ip=ip)

    setup = start("setup")
    release = json.loads(setup.exec("sh", "/setup/run"))
    profile = {name: setup.exec("cat", f"profiles/{name}") for name in ("admin.json", "default")}
    write_files(site.home / "profiles", profile)
    node.secrets["vendor"] = {
        "simulation.json": setup.exec("cat", f"{HOME}/broker/simulation.json")
    }
    setup.remove()

    values += [release, {"broker": {"simulationSecret": "vendor"}}]
    # It is in the Service while it is still locked, or no steward could reach it.
    broker = start(
        "broker", BUBBLEWRAP, node.add_profile_of_unit("broker"), ip=addresses[0]
    ).ready()
    eventually(lambda: "waiting for its stewards: bank" in site.cli("status", code=1).text, 60)
    standby = start("broker", ip=addresses[1])

    sealed = release["broker"]["settings"]["sealed"]
    token = Token(f"{addresses[0]}:7443", sealed["root"])
    arguments = f"{token} --approve={sealed['release']} "
    arguments += " ".join(f"--address={address}:7443" for address in addresses)
    steward.exec("sh", "-c", 'echo "$0" > draft && mv draft arguments', arguments)
    steward.ready()

    node.hosts[SERVICE] = broker.ip
    invite = "identity", "add", "workers", "--role", "worker", "--invite", "--reusable"
    eventually(lambda: "Listening" in broker.output, 60)
    node.secrets["strongroom-worker"] = {"token": site.cli(*invite).stdout}
    start("worker").ready()
    assert site.json("status", "--wait", "60")["measurement"] == sealed["release"]
    dataset = site.granted(b"ledger")
    assert site.run('return ctx.open("data").read()', dataset).result == "ledger"

    eventually(lambda: "standing by" in standby.output, 90)
    assert (standby.probe("liveness"), standby.probe("readiness")) == (200, None)
    broker.terminate()
    assert broker.process.wait(60) == 0, broker.output
    eventually(lambda: "Listening" in standby.ready().output, 60)
    moved = json.loads((path := site.home / "profiles/admin.json").read_text())
    path.write_text(json.dumps(moved | {"address": f"{standby.ip}:7443"}))
    assert dataset in site.cli("dataset", "list").text
    steward.terminate()
    assert steward.process.wait(60) == 0, steward.output
