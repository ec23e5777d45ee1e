"""A sealed broker with three of four stewards, through what happens to any service."""

import json
import resource
import shutil
import urllib.request
from pathlib import Path

import pytest

from strongroom_host.steward.home import Token
from strongroom_proto.v1.lifecycle_pb2 import DestroyDatasetRequest
from tests.sealed import operator
from tests.site import Site, eventually, fails, free_port
from tests.stewards import Steward, seal

pytestmark = pytest.mark.slow

READ = "return ctx.open('data').read()"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.address = f"127.0.0.1:{free_port()}"
    made = seal(site, 4, 3)
    site.configure(pool_ceiling=0)
    try:
        site.launch()
        *early, last = site.stewards
        for steward in early:
            steward.start(made["steward_token"], "--approve", made["measurement"])
        eventually(lambda: "its stewards: bank-d." in site.cli("status", code=1).text, 60)
        assert not site.sql("SELECT * FROM master_keys")  # the first start takes all four
        last.start(made["steward_token"], "--approve", made["measurement"])
        assert site.json("status", "--wait", "60")["sealed"]
        site.data = site.granted()
        yield site
    finally:
        site.stop()


def works(site):
    return site.run(READ, site.data).result == "data"


def test_one_steward_can_be_away_and_two_cannot(site):
    first, second, *_ = site.stewards
    first.stop()
    assert works(site)
    assert "bank-a (missing), bank-b, bank-c, bank-d" in site.cli("status").text
    second.stop()
    with fails("STEWARDS_MISSING", "stewards: bank-a, bank-b.$"):
        works(site)
    assert "bank-a, bank-b." in site.cli("status", code=1).text
    first.start()  # which has a run's entries to catch up with
    assert works(site.wait_until_ready())
    second.start()


def test_steward_waits_for_room_on_its_disk(site):
    def limit_files_to(size):
        resource.prlimit(steward.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    steward = site.stewards[2]
    eventually(lambda: steward.output.endswith("It is witnessing.\n"))
    limit_files_to(len(steward.output) + 2000)  # which leaves room only in its own log
    assert works(site)
    eventually(lambda: "The steward cannot use" in steward.output)
    assert works(site)
    size = len(site.log())
    assert steward.json("status")["log_size"] < size
    limit_files_to(resource.RLIM_INFINITY)
    eventually(lambda: steward.json("status")["log_size"] >= size, 60)


def test_keys_rotate_and_the_stewards_follow(site):
    for kind in ("log", "ca"):
        site.cli("keys", "rotate", kind)
    site.wait_until_ready().cli("custody", "rotate")
    eventually(lambda: not site.json("custody", "status").get("retiring"), 60)
    site.cli("trust", "export", exported := site.folder / "exported.json")

    def vouched_for():
        site.stewards[0].cli("trust", path := site.folder / "trust.json")
        return (
            json.loads(path.read_text())["log_key"] == json.loads(exported.read_text())["log_key"]
        )

    eventually(vouched_for)
    assert works(site.stop().start())


def test_owner_logs_in_only_by_a_stewards_trust_file(site, sealed_template):
    site.stewards[0].cli("trust", ours := site.folder / "ours.json")
    shutil.copytree(sealed_template / "stewards/bank-a", elsewhere := site.folder / "elsewhere")
    Steward(elsewhere, site.env).cli("trust", theirs := site.folder / "theirs.json")
    site.cli("trust", "export", exported := site.folder / "exported.json")
    token = site.json("identity", "add", "olive", "--role", "owner", "--invite")["token"]
    assert "--trust FILE" in site.cli("login", token, code=2).text
    assert "only repeats" in site.cli("login", token, "--trust", exported, code=2).text
    assert "not the broker" in site.cli("login", token, "--trust", theirs, code=3).text
    assert site.json("login", token, "--trust", ours)["name"] == "olive"


def test_it_starts_on_another_machine_with_nobody_present(site):
    site.stewards[3].stop()
    site.process.kill()
    site.process.wait()
    shutil.move(site.home / "broker", site.folder / "old-machine")
    left_out = shutil.ignore_patterns("releases")  # which it builds again
    shutil.copytree(site.folder / "old-machine", site.home / "broker", ignore=left_out)
    assert works(site.launch().wait_until_ready())
    size, away = len(site.log()), site.stewards[3].start()
    eventually(lambda: away.json("status")["log_size"] >= size)


def test_backup_is_restored_only_when_stewards_accept_it(site):
    kept = site.folder / "backup.db"
    operator.copy_database(database := site.home / "broker/broker.db", kept)
    assert works(site)
    site.stop()
    operator.copy_database(kept, database)
    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, "It refuses a fork")
    for steward in site.stewards[:3]:
        with fails("STEWARDS_MISSING"):
            works(site)
        (checkpoint,) = steward.json("status")["forks"]
        assert json.loads(Path(checkpoint).with_suffix(".json").read_text())["cosigned"]["note"]
        assert "is undone" in steward.cli("accept", checkpoint, code=2).text
        assert steward.json("accept", checkpoint, "--yes")["forgotten_at_least"] > 0
    site.wait_until_ready().cli("log", "accept", site.folder / "rolled-back.json")
    with fails("UNCONFIRMED"):
        works(site)
    (restored,) = [entry for entry in site.log() if entry["kind"] == "broker.restored"]
    assert restored["stewards"] == ["bank-a", "bank-b", "bank-c"]
    eventually((code := site.home / "broker/restore-code").exists)
    (operators,) = site.json("reconfirm", "--code", code.read_text())["holds"][:1]
    site.cli("reconfirm", operators["digest"])
    with fails("UNCONFIRMED"):  # until its owner has
        works(site)
    site.cli("reconfirm", *(hold["digest"] for hold in site.json("reconfirm")["holds"]))
    assert works(site)


def test_steward_has_metrics(site):
    steward, address = site.stewards[0], f"127.0.0.1:{free_port()}"
    steward.stop()
    assert steward.json("status")["state"] == "It is not running."
    steward.start("--monitor", address)
    eventually(lambda: steward.json("status")["state"] == "It is witnessing.")
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        metrics = page.read().decode().splitlines()
    assert {"strongroom_steward_witnessing 1.0", "strongroom_ready 1.0"} <= {*metrics}


def test_standby_takes_over_on_postgresql_and_s3(own_site, postgres, s3):
    site = own_site.moved(postgres, s3).start()
    data, standby = site.granted(), site.sibling(site.folder / "standby")
    standby.script_agent = site.script_agent
    for steward in site.stewards:
        steward.stop()
        steward.start("--address", site.address, "--address", standby.address)
    try:
        standby.launch()
        eventually(lambda: "standing by" in standby.output, 60)
        assert site.wait_until_ready().run(READ, data).result == "data"
        site.process.kill()
        assert standby.wait_until_ready().run(READ, data).result == "data"
        with standby.connect() as broker:  # erasing takes a lock too, beside the turn to serve
            request = DestroyDatasetRequest(dataset=data)
            assert broker.lifecycle.DestroyDataset(request, timeout=30).erased
    finally:
        standby.stop()


@pytest.mark.parametrize(
    ("simulation", "root", "words"),
    [([], "a" * 64, "is for a simulated broker"), (["--simulation"], "", "is for a real broker")],
)
def test_steward_refuses_a_token_of_the_other_kind(command, simulation, root, words):
    command("steward", "init", "--name", "bank", *simulation)
    token = Token("127.0.0.1:1", root)
    assert words in command("steward", "serve", token, "--approve", "b" * 64, code=3).text
    assert command("steward", "status", "--json")["approved"] == ""
