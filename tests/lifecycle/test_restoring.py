"""Backups, and a rehearsal of losing the broker's machine."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from strongroom import Client, StrongroomError
from strongroom._broker import enrolment
from strongroom._broker.profiles import Profiles
from strongroom_attestation.log import merkle
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.governance import destruction
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.core.records.runs import Erasure
from strongroom_proto.v1 import lifecycle_pb2 as pb
from tests.lifecycle.tools import (
    described,
    found_on_disk,
    logged,
    members,
    new_key,
    opened,
    sealed,
    share,
    tar_of,
    traces_of,
)
from tests.meddler import warm_cache
from tests.outside import script
from tests.shared import program
from tests.site import COMMAND, LONG_AGO, Site, eventually, fails, free_port, pinned
from tests.spoils import REPORT, World
from tests.streams import read_slowly

pytestmark = pytest.mark.slow

PAST = "2020-01-01 00:00:00.000000"
READ = "return ctx.open('data').read()"


@pytest.fixture(scope="module")
def made(site, key):
    """A backup, with what pins it."""
    site.dataset()
    (site.home / "broker/more").mkdir()
    (site.home / "broker/more/key.pem").write_text("of some later feature")
    site.cli("trust", "export", "trust.json")
    return site.json("backup", site.folder / "made.age") | {"trust": site.folder / "trust.json"}


def test_stock_tools_open_and_check_a_backup_which_is_logged(site, do, key, made, tmp_path):
    line = '"$0" -d -i "$1" "$2" | tar -x && sha256sum --quiet -c SHA256SUMS'
    subprocess.run(["sh", "-c", line, program("age"), key.path, made["file"]], check=True)
    assert hashlib.sha256(Path("SHA256SUMS").read_bytes()).hexdigest() == made["fingerprint"]
    assert logged(site, "backup.started", backup=made["id"])
    assert logged(site, "backup.finished", fingerprint=made["fingerprint"])
    assert Path("broker/more/key.pem").read_text() == "of some later feature"
    assert not [*Path("broker").rglob("*.lock"), *Path("broker").glob("broker.db*")]
    assert not any((site.home / "broker/datasets/incoming").iterdir())
    do("backup", made["file"], code=2)
    do("backup", "other.age", "--as", site.identity("owner", "auditor").name, code=3)
    assert not list(tmp_path.glob("*.age")) + list(tmp_path.glob(".writing*"))


def test_backup_that_is_cut_changed_or_forged_is_refused_whole(command, key, made, tmp_path):
    whole, home = Path(made["file"]).read_bytes(), Site(tmp_path / "new")
    files = members(plain := opened(made["file"], key))
    # Images are most of it, and a forger can leave them out.
    small = {name: it for name, it in files.items() if "/images/" not in name}
    changed = small | {"broker/broker.toml": b"listen = 'evil.example:1'"}
    sums = "".join(f"{hashlib.sha256(it).hexdigest()}  {name}\n" for name, it in changed.items())
    relisted = changed | {"SHA256SUMS": "".join(sums.splitlines(True)[:-2]).encode()}
    proof = json.loads(files["proof.json"])
    fingerprint = hashlib.sha256(relisted["SHA256SUMS"]).hexdigest()
    proof["entry"] = proof["entry"].replace(made["fingerprint"], fingerprint)
    forged = {
        "not those that": changed,
        "not the one that the broker logged": relisted,
        "cannot be verified as coming from": relisted | {"proof.json": json.dumps(proof).encode()},
        "no backup has a file": {"../outside": b"x"},
        "not a plain file": {"broker": str(tmp_path)},
        "is not a backup": {"broker/broker.toml": b""},
    }
    cases = {why: sealed(tar_of(it), key.recipient) for why, it in forged.items()}
    cases["cut short or damaged"] = whole[:-1]
    cases["damaged"] = whole[:99_999] + bytes([whole[99_999] ^ 1]) + whole[100_000:]
    cases["unexpected end"] = sealed(plain[:999_999], key.recipient)
    cases["not an age"] = b""

    def refused(data, *pin, identity=key.path, code=3):
        Path("b").write_bytes(data)
        said = command("restore", "b", "--identity", identity, *pin, site=home, code=code).text
        assert not list(home.home.glob("*"))
        return said

    for why, data in cases.items():
        assert why in refused(data, "--trust", made["trust"])
    forgery = cases["not the one that the broker logged"]
    assert "another fingerprint" in refused(forgery, "--fingerprint", made["fingerprint"])
    assert "--trust" in refused(whole, code=2)
    other = new_key(tmp_path).path
    assert "not sealed to" in refused(whole, "--trust", made["trust"], identity=other, code=2)
    assert "nobody" in refused(whole, "--trust", made["trust"], "--revoke", "nobody", code=2)


def test_killed_restore_leaves_no_broker_and_none_is_ever_overwritten(command, key, made, tmp_path):
    new, plain = Site(tmp_path), opened(made["file"], key)
    piped = "restore", "-", "--fingerprint", made["fingerprint"]
    with subprocess.Popen([*COMMAND, *piped], env=new.env, stdin=subprocess.PIPE) as process:
        process.stdin.write(plain[: 1 << 20])
        assert "under way" in command(*piped, site=new, code=1).text
        process.kill()
    assert [it.name for it in new.home.iterdir()] == [".restoring"]
    new.cli(*piped, stdin=plain)
    assert [it.name for it in new.home.iterdir()] == ["broker"]
    assert (new.home / "broker").stat().st_mode & 0o777 == 0o700
    before = new.log()
    assert "already a broker" in command(*piped, site=new, code=2).text
    assert new.log() == before


def test_broker_works_during_a_backup_and_a_destruction_ends_it(site, do, made):
    name = site.granted()
    traces = traces_of(site, name)
    with fails("CONFLICT", "destroyed during the backup"), site.connect() as broker:
        next(replies := broker.lifecycle.CreateBackup(pb.CreateBackupRequest()))
        assert site.run(READ, name).result == "data"
        assert do("backup", "second.age", "--json", code=1)["error"]["code"] == "BUSY"
        done = do("dataset", "destroy", name, "--yes", "--json")
        assert (done["erased"], done["backups"]) == (True, 1)
        assert not found_on_disk(site, traces)
        for reply in replies:
            assert not reply.HasField("summary")


def test_backup_is_given_up_if_only_the_database_tells_of_a_destruction(site):
    name = site.dataset()
    with site.connect() as broker:
        next(replies := broker.lifecycle.CreateBackup(pb.CreateBackupRequest()))
        site.transact(lambda tx: destruction.destroy(tx, datasets.named(tx, name), False))
        with fails("CONFLICT"), broker.errors():
            list(replies)
    eventually(lambda: not site.records(Erasure))  # until then, the next backup would be refused


def test_backup_is_given_up_if_an_agent_is_deleted_meanwhile(site, do):
    agent = site.agent()
    with site.connect() as broker:
        next(replies := broker.lifecycle.CreateBackup(pb.CreateBackupRequest()))
        do("agent", "delete", f"{agent.name}@{agent.mrenclave}")
        with fails("CONFLICT", "deleted during the backup"), broker.errors():
            list(replies)


def test_backup_that_its_client_drops_leaves_no_copy(site):
    incoming = site.home / "broker/datasets/incoming"
    with site.connect() as broker:
        next(_ := broker.lifecycle.CreateBackup(pb.CreateBackupRequest()))
        assert any(incoming.iterdir())
    eventually(lambda: not any(incoming.iterdir()))


def test_backup_that_its_client_stops_reading_gives_way_to_the_next(site, monkeypatch):
    read_slowly(monkeypatch)  # or gRPC may take in the whole backup, and nothing stalls

    def whole():
        with suppress(StrongroomError), site.connect() as other:
            *_, last = other.lifecycle.CreateBackup(pb.CreateBackupRequest())
            return last.summary.fingerprint

    with fails("CANCELLED", "stopped reading"), site.connect() as broker:
        next(stalled := broker.lifecycle.CreateBackup(pb.CreateBackupRequest()))
        eventually(lambda: time.sleep(0.2) or whole(), 60)
        for reply in stalled:
            assert not reply.HasField("summary")
    assert not any((site.home / "broker/datasets/incoming").iterdir())


def test_backup_needs_recipients(own_site, command):
    said = command("backup", "b.age", site=own_site.start("--no-worker"), code=2).text
    assert "backup_recipients" in said
    assert not Path("b.age").exists()


@pytest.mark.ordinary("A sealed broker makes no backup")
def test_backup_names_a_damaged_file_and_keeps_the_rest(site, do):
    name = site.dataset()
    ((blob,),) = site.sql(
        "SELECT blob FROM segments WHERE dataset_id = ?", described(site, name).id
    )
    (path := site.home / "broker/datasets" / blob).unlink()
    path.write_text("rot")
    assert do("backup", "b.age", "--json", code=1)["damaged"] == [f"datasets/{blob}"]
    do("dataset", "destroy", name, "--yes")


@pytest.fixture
def new(tmp_path, backend):
    (tmp_path / "new").mkdir()
    yield (new := Site(tmp_path / "new", backend))
    new.stop()


def test_rehearsal(site, do, key, made, cage, server, new, tmp_path):
    bank, fired = site.identity("owner"), site.identity("admin", "owner", "caller")
    caller, invitation = site.identity("caller").name, site.invite("owner")
    joint, orphan, due = site.granted(b"joint"), site.granted(), site.dataset()
    forgotten, left = site.dataset(), site.identity("owner").name
    site.grant(theirs := site.dataset(profile=left), site.scripted(), left, caller="admin")
    share(site, joint, bank)
    share(site, orphan, fired)
    site.grant(joint, site.scripted(), caller=caller)
    earlier = site.run(READ, joint)
    secret, credential = f"secret:{cage.secret(b'value')}", cage.secret(b"a-long-credential")
    do("grant", secret, "--release", "--mrenclave", REPORT.mrenclave.hex())
    cage.allow(server.url, "--header", f"X-Key: {{secret:{credential}}}")
    do("dataset", "add", "own", key.path, "--recovery", key.recipient)
    share(site, guarded := site.dataset(), bank)
    do("dataset", "owners", guarded, "--quorum", 2)
    withdrawn = do("dataset", "destroy", guarded, "--yes", "--json")
    unfinished = site.begin("import time; time.sleep(60)", joint)
    backup = do("backup", "b.age", "--json")
    do("runs", "cancel", unfinished)
    do("revoke", joint, "--to", caller)

    address = f"127.0.0.1:{free_port()}"
    options = "--trust", made["trust"], "--listen", address, "--revoke", fired.name
    Path("key").write_text(key.path.read_text().replace("\n", "\r\n"), encoding="utf-16")
    code = do("restore", "b.age", "--identity", "key", *options, "--json", site=new)["code"]
    (entry,) = logged(new, "broker.restored")
    assert (entry["index"], entry["log_size"]) == (backup["log_size"],) * 2
    assert new.log()[: entry["index"]] == site.log()[: entry["index"]]
    tree = merkle.Tree()
    for (text,) in site.sql("SELECT entry FROM log WHERE seq < ? ORDER BY seq", entry["index"]):
        tree.add(merkle.leaf_hash(text.encode()))
    assert entry["log_root"] == tree.root().hex()
    for name in (due, forgotten):
        new.change(Dataset, {"name": name}, destroy_after=LONG_AGO)
    new.change(Hold, {"id": described(site, forgotten).id}, restored=LONG_AGO)
    shutil.copytree(site.home / "profiles", new.home / "profiles")
    for path in (new.home / "profiles").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"address": address}))
    new.script_agent = site.script_agent
    new.start()

    def there(*arguments, **options):
        return do(*arguments, "--json", site=new, **options)

    def shown(name, who="admin"):
        return next(it for it in there("reconfirm", "--as", who)["holds"] if it["name"] == name)

    def confirm(name, who="admin"):
        return there("reconfirm", shown(name, who)["digest"][:16], "--as", who)[
            "awaiting"
        ].popitem()[1]

    def release():
        world = World(site.simulated)
        with Client(home=new.home) as client:
            return client.release(secret, quote=lambda it: world.quote(report_data=it)).secret

    def all_is_held():
        for attempt in (
            lambda: new.run(READ, joint),
            lambda: new.read(earlier.run_id, "result"),
            release,
        ):
            with fails("UNCONFIRMED"):
                attempt()
        return there("dataset", "recover", "own", "out", code=3)["error"]["code"] == "UNCONFIRMED"

    # The operator's profile was lost with the machine, and spent or revoked identities stay so.
    token = there("identity", "recover", "admin")["token"]
    os.remove(new.home / "profiles/admin.json")
    there("login", token)
    there("reconfirm", "--code", code)
    assert there("reconfirm", "--as", fired.name, code=3)["error"]["code"] == "UNAUTHENTICATED"
    invitation.address = address
    with fails("UNAUTHENTICATED"):
        enrolment.log_in(Profiles(new.home), invitation.name, invitation)
    assert new.record(unfinished).error.reason == "INTERRUPTED"

    expelling = "dataset", "owners", joint, "--remove", bank.name
    assert there(*expelling, code=3)["error"]["code"] == "UNCONFIRMED"

    assert all_is_held()
    with fails("UNCONFIRMED"):
        new.run(READ, new.granted())
    assert confirm(orphan) == [f"{fired.name} (revoked)", "an admin"]
    assert confirm(cage.data) == ["an admin"]
    assert there("reconfirm", "--as", left, code=3)["error"]["code"] == "UNCONFIRMED"
    there("identity", "revoke", left)
    operator = shown("")
    assert any(bank.id in it for it in operator["facts"])
    assert f"dataset {joint}: owned by admin, {bank.name}" in operator["facts"]
    assert confirm("") == []
    assert all_is_held()
    hold = shown(secret)
    with fails("ACCESS_REFUSED"), new.connect(bank.name) as broker:
        broker.lifecycle.Reconfirm(pb.ReconfirmRequest(scope=hold["scope"], digest=hold["digest"]))
    assert (confirm(guarded), confirm(guarded, bank.name)) == ([bank.name], [])
    assert not there("proposals", "sign", withdrawn["digest"], "--as", bank.name)["passed"]

    # One owner overlooks the revived grant. The other revokes it, which voids that confirmation.
    stale = shown(joint)
    assert caller in stale["cedar"]
    assert confirm(joint) == [bank.name]
    there("revoke", joint, "--to", caller, "--as", bank.name)
    with fails("CONFLICT"), new.connect(bank.name) as broker:
        broker.lifecycle.Reconfirm(
            pb.ReconfirmRequest(scope=stale["scope"], digest=stale["digest"])
        )
    assert confirm(joint, bank.name) == ["admin"]
    assert all_is_held()
    assert confirm(joint) == confirm(secret) == []
    assert new.run(READ, joint).result == "joint"
    assert new.read(earlier.run_id, "result") == b'"joint"'
    assert release() == b"value"
    with fails("POLICY_REFUSED"):
        new.run(READ, joint, profile=caller)

    for name in (orphan, theirs):
        with fails("UNCONFIRMED"):
            new.run(READ, name)
    assert logged(new, "dataset.destroyed", name=forgotten)
    assert there("dataset", "destroy", orphan, "--yes")["erased"]
    assert "confirming destroys it" in shown(due)["facts"][-1]
    assert confirm(due) == []
    eventually(lambda: logged(new, "dataset.destroyed", name=due))
    there("log", "verify", "--trust", made["trust"])

    calling = script(f"return call('{server.url}/ok')[0]")
    assert (new.run(calling, cage.data).result, server.seen) == (403, [])
    confirm(f"secret:{credential}")
    assert new.run(calling, cage.data).result == 200


def restored(site, do, key, made, new):
    """Starts `new` from b.age, with the profiles of `site`. Gives the code."""
    new.address, new.script_agent = f"127.0.0.1:{free_port()}", site.script_agent
    options = "--identity", key.path, "--trust", made["trust"], "--listen", new.address
    code = do("restore", "b.age", *options, "--json", site=new)["code"]
    new.take_profiles(site)
    warm_cache(site, new.home / "workers/embedded-worker")
    new.start()
    return code


def test_jobs_download_holds_through_a_session_a_child_a_restore_and_a_revocation(
    site, do, key, made, new
):
    app, ledger, other = site.identity("caller").name, site.dataset(b"rows"), site.dataset(b"more")
    parent, child = site.scripted(), site.agent(f"def main(ctx): {READ}")
    report = f"{ledger}-report"
    job = ledger, "--agent", pinned(parent), "--to", app, "--output", f"out={report}"
    do("grant", *job, "--download", report, "--delegate")
    for dataset, agent in ((ledger, child), (other, child), (other, parent)):
        site.grant(dataset, agent, caller=app, outputs=True)
    asking = f"ctx.call_agent({pinned(child)!r}, 0, inputs={{'data': {other!r}}})"
    with (
        Client(app, home=site.home) as client,
        client.session(pinned(parent), inputs={"data": ledger}) as session,
    ):
        for name, text in (("out", "'total'"), ("detail", "'raw rows'"), ("out", asking)):
            session.call({"code": f"ctx.create({name!r}).write({text})"}, outputs={name: report})
    do("backup", "b.age")
    code = restored(site, do, key, made, new)

    def get(version, **options):
        return do("dataset", "get", f"{report}@{version}", "got", "--as", app, site=new, **options)

    assert "was restored" in get(1, code=3).text
    do("reconfirm", "--code", code, site=new)
    holds = do("reconfirm", "--json", site=new)["holds"]  # the operator's comes first
    do("reconfirm", *(hold["digest"] for hold in holds), site=new)
    assert "refuses the download" in get(2, code=3).text  # the withheld output
    assert f"'{other}' refuses the download" in get(3, code=3).text  # it has the child's data
    get(1)
    assert Path("got").read_text() == "total"
    Path("got").unlink()
    do("revoke", *job, site=new)
    assert "refuses the download" in get(1, code=3).text


def test_status_and_the_auditors_tools_tell_of_a_restore(site, do, key, made, new):
    site.dataset()
    do("backup", "b.age")
    code, trust = restored(site, do, key, made, new), ("--trust", made["trust"])

    def there(*arguments, **options):
        said = do(*arguments, site=new, **options)
        return said if "--json" in arguments else said.text

    assert "runs nothing until an admin" in there("status")
    assert "may have lost entries" in there("log", "watch", "mirror", *trust, code=3)
    there("reconfirm", "--code", code)
    there("reconfirm", there("reconfirm", "--json")["holds"][0]["digest"])
    assert "cannot be used until their owners" in there("status")
    assert "restored from a backup at" in there("log", "verify")
    assert "restored from a backup at" in there("log", "watch", "mirror", *trust, "--once")
    assert len(there("log", "verify", "--json")["restores"]) == 1
    there("audit", "export", "bundle.zip", "--from", "1s")
    assert "restored from a backup at" in there("verify", "bundle.zip", *trust)
    assert len(there("verify", "bundle.zip", *trust, "--json")["restores"]) == 1
    assert "restore" not in do("status").text + do("log", "verify").text


def test_revived_admin_has_no_power_without_the_code_of_whoever_restored(site, do, key, made, new):
    fired = site.identity("admin", "owner", "caller", "auditor").name
    ledger = site.dataset(profile=fired)
    do("backup", "b.age")
    do("identity", "revoke", fired)
    lost = restored(site, do, key, made, new)
    shutil.copy(new.home / "profiles/admin.json", new.home / "profiles/stolen.json")

    def there(*arguments, **options):
        return do(*arguments, "--json", site=new, **options)

    def is_powerless(who):
        attempts = (
            ["reconfirm"],
            ["identity", "revoke", "admin"],
            ["identity", "add", "friend", "--role", "admin"],
            ["identity", "renew"],
            ["grant", ledger, "--get", "uploads"],
            ["dataset", "destroy", ledger, "--yes"],
            ["dataset", "files", ledger],
            ["log", "list"],
            ["backup", "again.age"],
        )
        refusals = {there(*attempt, "--as", who, code=3)["error"]["code"] for attempt in attempts}
        return refusals == {"UNCONFIRMED"}

    assert is_powerless(fired)
    assert is_powerless("admin")
    there("status", "--as", fired)
    wrong = there("reconfirm", "--code", "0" * 32, "--as", fired, code=3)["error"]
    assert wrong["code"] == "ACCESS_REFUSED"
    there("reconfirm", "--code", lost)
    code = there("reconfirm", "--new-code")["code"]
    there("reconfirm", code=3)
    there("reconfirm", "--code", lost, code=3)
    assert code not in json.dumps(new.log())

    # The code admits one certificate, and not every one that its admin has had.
    new.cli("reconfirm", "--code", "-", stdin=f"{code.upper()}\n".encode())
    there("identity", "renew", "--keep-old")
    hold, *_ = there("reconfirm", "--code", code)["holds"]
    assert is_powerless("stolen")
    assert is_powerless(fired)
    with fails("UNCONFIRMED"), new.connect(fired) as broker:
        broker.lifecycle.Reconfirm(pb.ReconfirmRequest(scope="operator", digest=hold["digest"]))

    there("identity", "revoke", fired)
    there("reconfirm", there("reconfirm")["holds"][0]["digest"])
    assert there("reconfirm", "--as", fired, code=3)["error"]["code"] == "UNAUTHENTICATED"
    there("identity", "list", "--as", new.identity("auditor").name)
    for spent in (["--code", code], ["--new-code"]):
        assert there("reconfirm", *spent, code=2)["error"]["code"] == "NOT_FOUND"


def test_revived_owner_can_only_narrow_until_every_owner_has_reconfirmed(site, do, key, made, new):
    ledger, removed, friend = site.granted(), site.identity("owner"), site.identity("owner").name
    fingerprint = do("identity", "fingerprint", "--as", friend, "--json")["fingerprint"]
    share(site, ledger, removed)
    do("dataset", "retain", ledger, "--destroy-after", "2080-01-01", "--keep-derived")
    do("backup", "b.age")
    do("dataset", "owners", ledger, "--remove", removed.name)
    code = restored(site, do, key, made, new)

    def there(*arguments, **options):
        return do(*arguments, "--json", site=new, **options)

    def confirm(who):
        holds = there("reconfirm", "--as", who)["holds"]
        (digest,) = (hold["digest"] for hold in holds if hold["name"] == ledger)
        there("reconfirm", digest, "--as", who)

    there("reconfirm", there("reconfirm", "--code", code)["holds"][0]["digest"])
    confirm(removed.name)
    for attempt in (
        ["destroy", ledger, "--yes"],
        ["retain", ledger, "--destroy-after", "1d", "--keep-derived"],
        ["retain", ledger, "--destroy-after", "2081-01-01"],
        ["retain", ledger, "--keep-until", "2079-01-01", "--yes"],
        ["add", ledger, key.path],
        ["files", ledger],
        ["owners", ledger, "--remove", "admin"],
        ["owners", ledger, "--quorum", 2],
        ["owners", ledger, "--add", f"{friend}@{fingerprint}"],
    ):
        refusal = there("dataset", *attempt, "--as", removed.name, code=3)["error"]
        assert refusal["code"] == "UNCONFIRMED", attempt

    there("dataset", "retain", ledger, "--destroy-after", "2081-01-01", "--keep-derived")
    confirm(removed.name)
    there("dataset", "owners", ledger, "--remove", removed.name)
    confirm("admin")
    assert new.run(READ, ledger).result == "data"
    there("dataset", "destroy", ledger, "--yes", "--as", removed.name, code=3)


def test_budgets_refusals_and_receipts_hold_through_a_session_a_revocation_and_a_restore(
    site, do, key, made, new
):
    app, ledger = site.identity("caller").name, site.dataset(b"rows")
    parent, child = site.scripted(), site.agent(f"def main(ctx): {READ}")
    childs = site.grant(ledger, child, caller=app, max_runs=9).id
    first = site.grant(ledger, parent, caller=app, max_runs=6, delegate=True).id
    reading = {"code": READ}
    delegating = {
        "code": f"try: return ctx.call_agent({pinned(child)!r}, 0, inputs={{'data': 'data'}})\n"
        "except PermissionError as refusal: return str(refusal)"
    }

    def runs_left(where):
        grants = do("policy", "show", ledger, "--json", site=where)["grants"]
        return {it["id"]: int(re.search(r"(\d+) left", str(it["limits"]))[1]) for it in grants}

    def verified(client, run_id, *linked):
        for name in (run_id, *linked):
            Path(name).write_bytes(client.receipt(name))
        links = (part for name in linked for part in ("--linked", name))
        return do("verify", run_id, "--trust", made["trust"], *links, "--json")

    with Client(app, home=site.home) as client:
        session = client.session(pinned(parent), inputs={"data": ledger})
        assert runs_left(site) == {childs: 9, first: 6}

        # A child spends its own grant, and its parent's too.
        delegated = session.call(delegating)
        (child_run,) = site.record(delegated.run_id).child_ids
        assert (delegated.result, runs_left(site)) == ("rows", {childs: 8, first: 4})
        assert verified(client, delegated.run_id, child_run)["called"] == [child_run]

        # A second grant may not add to the first one's runs. One call then spends both.
        with fails("INVALID_ARGUMENT", f"would lift limits of {first}"):
            site.grant(ledger, parent, caller=app, max_runs=5)
        second = site.grant(ledger, parent, caller=app, max_runs=4).id
        assert session.call(reading).result == "rows"
        assert runs_left(site) == {childs: 8, first: 3, second: 3}

        # The session outlives the first grant, but the right to delegate does not.
        do("revoke", ledger, "--grant", first)
        denied = session.call(delegating)
        assert "refuses calls to other agents" in denied.result
        assert runs_left(site) == {childs: 8, second: 2}
        assert verified(client, denied.run_id)["called"] == []

        do("backup", "b.age")
        lost = [session.call(reading).run_id for _ in range(2)]
        assert runs_left(site) == {childs: 8, second: 0}
        with fails("POLICY_REFUSED"):
            session.call(reading)
        assert verified(client, lost[-1])["outcome"] == "succeeded"

    code = restored(site, do, key, made, new)
    with fails("UNCONFIRMED"):
        new.run(READ, ledger, profile=app)
    holds = do("reconfirm", "--code", code, "--json", site=new)["holds"]
    do("reconfirm", *(it["digest"] for it in holds if it["name"] in ("", ledger)), site=new)

    # All is as at the backup: the first grant stays revoked, and the last two runs are unspent.
    assert runs_left(new) == {childs: 8, second: 2}
    assert do("sessions", "show", session.id, "--json", site=new)["end_time"]
    with Client(app, home=new.home) as client:
        assert verified(client, delegated.run_id, child_run)["called"] == [child_run]
        with fails("NOT_FOUND"):
            client.receipt(lost[-1])
        with client.session(pinned(parent), inputs={"data": ledger}) as again:
            assert "refuses calls to other agents" in again.call(delegating).result
            assert verified(client, again.call(reading).run_id)["outcome"] == "succeeded"
        with fails("POLICY_REFUSED", "up to number 4 .* this is number 5") as spent:
            new.run(READ, ledger, profile=app)
        assert verified(client, spent.value.run_id)["outcome"] == "refused"
    assert runs_left(new) == {childs: 8, second: 0}
    do("log", "verify", "--trust", made["trust"], site=new)
