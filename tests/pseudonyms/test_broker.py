"""Pseudonyms through the commands, the SDK and gRPC."""

import asyncio
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyrage
import pytest

from strongroom import AsyncClient, Client, StrongroomError
from strongroom._broker.connection import stream
from strongroom._broker.profiles import Profiles
from strongroom._datasets import sender
from strongroom_proto.pem import fingerprint, key_fingerprint
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.pseudonym_pb2 import GetTableRecipientRequest
from strongroom_wire.age import files as age
from strongroom_wire.age.keys import Recipient
from tests.shared import CHECKOUT, shared
from tests.site import fails, pinned, unique, write_files

LEDGER = "payer,payee,name,born,sum\nACC-1001,ACC-1002,Ann Lee,1980-05-06,5\n"
MORE = "ACC-1002,ACC-1003,Bo Müller,1990-07-08,7\n"
HIDE = "--pseudonymise", "payer=account,payee=account,name", "--drop", "born"
READ = "return ctx.open('data').read()"
NAMES = "import csv; return [row['name'] for row in csv.DictReader(ctx.open('data'))]"


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def add(do):
    def add(content=LEDGER, *options, name=None, hide=HIDE, code=0):
        Path("ledger.csv").write_text(content)
        name = name or unique("ledger")
        add.said = do("dataset", "add", name, "ledger.csv", *hide, *options, code=code).text
        return name

    return add


def grant(site, name, most=100, **terms):
    site.grant(name, site.scripted(), budgets={"reveals_in_total": most}, **terms)
    return name


def revealed(site, code, name, **options):
    run = site.run(code, name, **options)
    with Client(home=site.home) as client:
        return client.reveal(run)


def blobs(site):
    return {blob for (blob,) in site.sql("SELECT blob FROM segments")}


def test_aml_finds_the_same_rings_and_no_account_reaches_the_enclave_or_the_log(site, do, add):
    header, *lines = shared("data/amlsim/transactions.csv").read_text().splitlines()
    # AMLSim's accounts are small numbers, which a search would find anywhere.
    text = "\n".join([header, *("REAL-" + line.replace(",", ",REAL-", 1) for line in lines)])
    hide = "--pseudonymise", "sourceNodeId=account,targetNodeId=account"
    plain, hidden = add(text, hide=()), add(text, hide=hide)
    assert "Warning" not in add.said
    agent = f"aml@{do('agent', 'add', CHECKOUT / 'examples/aml', '--json')['mrenclave']}"
    do("grant", plain, "--agent", agent), do("grant", hidden, "--agent", agent, "--reveal", 5000)

    def rings(*options):
        result = do("run", agent, *options, "--json")["result"]
        cycles = [
            [*cycle[(at := cycle.index(min(cycle))) :], *cycle[:at]] for cycle in result["cycles"]
        ]
        return sorted(cycles), sorted(map(json.dumps, result["fan_ins"])), result["transfers"]

    wanted = rings("--input", f"ledger={plain}")
    assert all(wanted)
    assert rings("--input", f"ledger={hidden}", "--reveal") == wanted
    look = "text = ctx.open('data').read(); return text.count('REAL'), text.count('account_')"
    assert site.run(look, grant(site, hidden)).result == [0, 2 * len(lines)]
    entries = site.log()
    assert "REAL-" not in json.dumps(entries)
    assert "account_" not in json.dumps(entries)
    (entry,) = (entry for entry in entries if entry["kind"] == "pseudonyms.revealed")
    do("trust", "export", "trust.json"), do("runs", "receipt", entry["receipt"], "receipt.json")
    assert "policy: reveal" in do("verify", "receipt.json", "--trust", "trust.json").out
    do("log", "verify")


def test_table_is_no_file_of_the_version_but_is_charged_and_destroyed(site, do, add):
    before, used = blobs(site), do("storage", "usage", "--json")["used_bytes"]
    name = grant(site, add())
    site.grant(name, "", get="uploads")
    assert [file["path"] for file in do("dataset", "files", name, "--json")["files"]] == [
        "ledger.csv"
    ]
    do("dataset", "get", name, "got")
    assert Path("got").read_text() == site.run(READ, name).result
    assert (
        revealed(site, READ, name).result == "payer,payee,name,sum\nACC-1001,ACC-1002,Ann Lee,5\n"
    )
    own = [site.home / "broker/datasets" / blob for blob in blobs(site) - before]
    assert len(own) == 2
    assert do("storage", "usage", "--json")["used_bytes"] - used == sum(
        each.stat().st_size for each in own
    )
    do("dataset", "destroy", name, "--yes")
    assert (blobs(site), any(map(Path.exists, own))) == (before, False)


def test_forgotten_option_or_bad_file_uploads_nothing(site, do, add):
    name = add()
    before = blobs(site)
    for hide in ((), HIDE[:2]):
        add(name=name, hide=hide, code=2)
        assert "--pseudonymise name,payee=account,payer=account --drop born" in add.said
    assert (
        "same columns" in site.cli("dataset", "add", name, "-", stdin=LEDGER.encode(), code=2).text
    )
    write_files(Path("folder"), {"a.csv": LEDGER, "b.txt": "Call Ann Lee", "_SUCCESS": ""})
    said = do("dataset", "add", new := unique("new"), "folder", *HIDE, code=2).text
    assert "b.txt has no column" in said
    do("dataset", "show", new, code=2)
    assert blobs(site) == before
    site.cli("dataset", "add", name, "-", *HIDE, stdin=(LEDGER + MORE).encode())
    assert revealed(site, NAMES, grant(site, name)).result == ["Ann Lee", "Bo Müller"]


def test_grpc_upload_needs_the_columns_and_cannot_make_a_file_of_a_table(site, add):
    def upload(recipient, **header):
        sealed = b"".join(age.seal(io.BytesIO(b"Ann Lee").read, Recipient.parse(recipient)))
        parts = {"file": "a.csv"}, {"data": sealed}, {"commit": True}
        steps = [{"header": {"dataset": name, **header}}, *({"part": part} for part in parts)]
        with broker.errors():
            stream(
                broker.datasets.CreateDatasetVersion,
                (pb.CreateDatasetVersionRequest(**each) for each in steps),
            )

    name = add()
    with site.connect() as broker:
        dataset = broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
        with fails("INVALID_ARGUMENT", "same columns"):
            upload(dataset.recipient)
        of_tables = broker.pseudonyms.GetTableRecipient(GetTableRecipientRequest(dataset=name))
        with fails("WRONG_KEY"):
            upload(of_tables.recipient, pseudonyms=dataset.pseudonyms)


def test_append_sends_what_is_new_and_a_version_reveals_only_its_own(site, do, add):
    name = grant(site, add())
    add(LEDGER, "--append", name=name)
    assert "Nothing is new" in add.said
    add(LEDGER + MORE, "--append", name=name)
    add(LEDGER.replace("Ann Lee", "Cy"), name=name)
    tokens = [
        do("dataset", "pseudonym", name, "name", each).out.strip()
        for each in ("Ann  Lee", "Bo Müller", "Cy")
    ]
    found = [
        [*sorted(revealed(site, f"return {tokens}", f"{name}@{n}").values.values())]
        for n in (1, 2, 3)
    ]
    assert found == [["Ann Lee"], ["Ann Lee", "Bo Müller"], ["Cy"]]


def test_only_the_versions_that_went_into_an_output_or_a_child_are_opened(site, do, add):
    name, agent = unique("people"), pinned(site.scripted())
    for person in (people := ["Ann", "Bo", "Cy", "Di"]):
        add(f"name\n{person}\n", name=name, hide=("--pseudonymise", "name"))
    grant(site, name, outputs=True, delegate=True)
    tokens = [do("dataset", "pseudonym", name, "name", each).out.strip() for each in people]
    do("dataset", "create", out := unique("out"))
    site.grant(out, agent, write=True), site.grant(out, agent, delegate=True)
    inputs, write = {"a": f"{name}@1", "b": f"{name}@3"}, "ctx.create('out').write('x')"
    call = f"ctx.call_agent({agent!r}, {{'code': 'return 1'}}, inputs={{'data': {name!r}}})"
    with Client(home=site.home) as client:
        client.run(agent, inputs=inputs, outputs={"out": out}, task={"code": write})
        with client.session(agent, inputs={"data": out}) as session:
            codes = f"return {tokens}", f"{call}; return {tokens}", f"return {tokens}"
            runs = [session.call({"code": code}) for code in codes]
        found = [sorted(client.reveal(run).values.values()) for run in runs]
    assert found == [["Ann", "Cy"], ["Ann", "Cy", "Di"], ["Ann", "Cy", "Di"]]
    do("trust", "export", "trust.json")
    for run in runs[1:]:
        do("runs", "receipt", run.run_id, run.run_id)
        do("verify", run.run_id, "--trust", "trust.json")


def test_made_up_tokens_need_room_but_are_not_charged(site, add):
    name = grant(site, add(), 2)
    made_up = [f"name_{letter * 16}" for letter in "ab"]
    with fails("POLICY_REFUSED", "would make 3"):
        revealed(site, f"{NAMES} + {made_up}", name)
    assert revealed(site, f"return {made_up}", name).values == {}
    assert revealed(site, f"{NAMES} + {made_up[:1]}", name).result == ["Ann Lee", made_up[0]]


def test_cut_upload_carries_on_and_a_table_spans_segments(site, add, monkeypatch):
    monkeypatch.setattr(sender, "SEGMENT", 100_000)
    names = [f"Person {number}" for number in range(8000)]
    content, hide, name = "\n".join(["name", *names]), ("--pseudonymise", "name"), unique("big")

    def cut(*_):
        raise StrongroomError(sender.Code.INTERRUPTED, "Cut.")

    with monkeypatch.context() as patch:
        patch.setattr(sender.LocalFile, "require_unchanged", cut)
        add(content, name=name, hide=hide, code=1)
    add(content, name=name, hide=(), code=2)
    add(content, name=name, hide=hide)
    assert "Resuming after" in add.said
    assert revealed(site, NAMES, grant(site, name, 8000)).result == names


def test_key_is_shared_by_a_file_and_its_loss_is_explained(site, do, add):
    first = grant(site, add())
    do("dataset", "pseudonym-key", first, "shared.key")
    assert Path("shared.key").stat().st_mode & 0o777 == 0o600
    second, apart = add(LEDGER + MORE, "--pseudonym-key", "shared.key"), add()
    ann, bo = site.run(NAMES, grant(site, second)).result
    assert site.run(NAMES, first).result == [ann] != site.run(NAMES, grant(site, apart)).result
    assert revealed(site, f"return {[ann, bo]}", first).result == ["Ann Lee", bo]
    add(LEDGER, "--pseudonym-key", "shared.key", name=apart, code=2)
    assert "is a different key" in add.said
    key_id = do("dataset", "show", first, "--json")["pseudonyms"]["key_id"]
    (site.home / f"pseudonym-keys/{key_id}.key").unlink()
    add(name=first, code=2)
    assert "If the key is lost" in add.said
    add(LEDGER, "--pseudonym-key", "shared.key", name=first)


def test_co_owner_proposes_only_with_the_same_columns(site, do, add):
    do("dataset", "create", name := unique("joint"))
    other = site.identity("owner").name
    digest_of = key_fingerprint if site.stewards else fingerprint
    named = f"{other}@{digest_of(Profiles(site.home).load(other).certificate)}"

    def sign():
        (proposal,) = do("proposals", "list", "--dataset", name, "--json")["proposals"]
        digest = do("proposals", "show", proposal["id"], "--as", other, "--json")["digest"]
        do("proposals", "sign", digest, "--as", other)
        return proposal["summary"]

    grant(site, name)
    do("dataset", "owners", name, "--add", named, "--quorum", 2)
    do("dataset", "adopt", name, "--as", other, "--yes")
    add(name=name)
    add(LEDGER, "--as", other, name=name, hide=(), code=2)
    assert "--drop born" in sign()
    assert revealed(site, NAMES, name).result == ["Ann Lee"]


def test_author_asks_for_reveals_and_the_owner_sees_it(site, do, add):
    name, caller = add(), site.identity("caller").name
    terms = "--agent", pinned(site.scripted()), "--to", caller, "--reveal", "1/day"
    request = do("grant", "request", name, *terms, "--json")["id"]
    assert "reveal" in do("requests", "show", request).out
    (review,) = do("requests", "show", request, "--json")["reviews"]
    do("requests", "approve", review["digest"])
    assert (
        "at most 1 token revealed per day, 1 left"
        in do("dataset", "grants", name, "--json")["grants"][0]["limits"]
    )
    do(
        "policy",
        "check",
        name,
        "--agent",
        pinned(site.scripted()),
        "--to",
        caller,
        "--action",
        "reveal",
    )
    run = "run", pinned(site.scripted()), "--input", f"data={name}", "--as", caller, "--reveal"
    assert do(*run, "--task", json.dumps({"code": NAMES}), "--json")["result"] == ["Ann Lee"]
    said = do(*run, "--task", json.dumps({"code": READ}), code=3).text
    assert "this would make 3" in said
    assert "The run succeeded" in said
    assert "Ann" not in said


def test_sessions_children_outputs_and_both_clients(site, do, add):
    name, agent = grant(site, add(), outputs=True, delegate=True), pinned(site.scripted())
    do("dataset", "create", out := unique("out"))
    site.grant(out, agent, write=True), site.grant(out, agent)
    site.run("ctx.create('out').write(ctx.open('data').read())", name, outputs={"out": out})
    assert revealed(site, NAMES, out).result == ["Ann Lee"]
    child = f"return ctx.call_agent({agent!r}, {{'code': {NAMES!r}}}, inputs={{'data': {name!r}}})"
    assert revealed(site, child, site.granted(delegate=True)).result == ["Ann Lee"]

    async def in_a_session():
        async with (
            AsyncClient(home=site.home) as client,
            client.session(agent, inputs={"data": name}) as session,
        ):
            return await client.reveal(await session.call({"code": NAMES}))

    assert asyncio.run(in_a_session()).result == ["Ann Lee"]
    line = json.dumps({"code": NAMES}).encode()
    done = site.cli(
        "run", agent, "--input", f"data={name}", "--interactive", "--reveal", stdin=line
    )
    assert json.loads(done.stdout) == ["Ann Lee"]


def test_stream_has_tokens_and_its_result_reveals_them(site, do, add):
    name, agent = grant(site, add()), pinned(site.scripted())
    task = {"code": "text = ctx.open('data').read(); ctx.emit(text); return text"}
    with Client(home=site.home) as client:
        (piece,) = streamed = client.stream(agent, inputs={"data": name}, task=task)
        done = client.reveal(streamed.wait())
    assert ("Ann Lee" in piece, "Ann Lee" in done.result) == (False, True)
    assert done.apply(piece) == done.result
    options = "--input", f"data={name}", "--task", json.dumps(task), "--stream", "--reveal"
    assert do("run", agent, *options).out.count("Ann Lee") == 1


def test_text_is_revealed_but_not_binary_or_sealed_results(site, add):
    name, read = grant(site, add()), "return ctx.open('data', 'rb').read()"
    assert revealed(site, read, name).result.endswith(b"Ann Lee,5\n")
    with fails("INVALID_ARGUMENT", "not UTF-8"):
        revealed(site, f"{read} + bytes([255])", name)
    with fails("INVALID_ARGUMENT", "sealed to a recipient"):
        revealed(site, READ, name, recipient=str(pyrage.x25519.Identity.generate().to_public()))


def test_budget_is_exact_under_concurrency_and_outlasts_rotation_and_a_restart(site, do, add):
    name = grant(site, add("name\n" + "\n".join("ABCDEFGH"), hide=("--pseudonymise", "name")), 3)

    def reveal_all():
        def attempt(run):
            try:
                return client.reveal(run).result
            except StrongroomError as error:
                return error.code.name

        with Client(home=site.home) as client, ThreadPoolExecutor(8) as threads:
            return [*threads.map(attempt, runs)]

    with (
        Client(home=site.home) as client,
        client.session(pinned(site.scripted()), inputs={"data": name}) as session,
    ):
        runs = [session.call({"code": f"{NAMES}[{n}]"}) for n in range(8)]
    outcomes = reveal_all()
    assert outcomes.count("POLICY_REFUSED") == 5
    if not site.stewards:
        do("custody", "rotate")
    site.stop(), site.start()
    assert reveal_all() == outcomes


@pytest.mark.ordinary("A sealed broker's backup is a copy of its stores.")
def test_backup_brings_the_table_back(site, do, add, tmp_path, command):
    recovery = pyrage.x25519.Identity.generate()
    site.configure(backup_recipients=[str(recovery.to_public())])
    site.stop(), site.start()
    run_id = site.run(NAMES, grant(site, add())).run_id
    Path("recovery.key").write_text(f"{recovery}\n")
    do("trust", "export", "trust.json"), do("backup", "backup.age")
    site.stop()
    restored = type(site)(tmp_path / "restored")
    restored.address = site.address

    def there(*arguments, **options):
        return command(*arguments, "--json", site=restored, **options)

    code = there("restore", "backup.age", "--identity", "recovery.key", "--trust", "trust.json")[
        "code"
    ]
    restored.take_profiles(site)
    try:
        restored.start("--no-worker")
        for hold in there("reconfirm", "--code", code)["holds"]:
            there("reconfirm", hold["digest"])
        assert there("runs", "result", run_id, "--reveal")["result"] == ["Ann Lee"]
    finally:
        restored.stop()
        site.start()


def test_result_with_half_a_surrogate_pair_is_revealed(site, do, add):
    run = site.run(f"{NAMES} + [chr(0xD83D)]", grant(site, add()))
    assert do("runs", "result", run.run_id, "--reveal", "--json")["result"] == ["Ann Lee", "\ud83d"]
