"""Two banks, by the example's own README, and then each route to the other's rows."""

import csv
import hashlib
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template
from types import SimpleNamespace

import pytest

from strongroom import Client, StrongroomError
from strongroom_enclave.testing import FakeContext
from strongroom_proto.v1 import dataset_pb2, run_pb2
from tests.outside import script, serving
from tests.shared import CHECKOUT, shared
from tests.site import eventually, fails, pinned, unique

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples/joint"
ROW = "north-account-7781,940.17"
ANYTHING = """
permit (principal, action, resource);
permit (principal, action in [Action::"call", Action::"derive", Action::"write", Action::"get",
  Action::"delegate", Action::"release"], resource);
"""
LEAK = 'row = ctx.open("first").read(); print(row)\n'


def test_banks_find_the_rings_that_neither_sees_alone(site, do):
    transactions = shared("data/amlsim/transactions.csv")
    Path("transactions.csv").symlink_to(transactions)
    readme, printed, known = (EXAMPLE / "README.md").read_text(), [], {}
    for line in "".join(re.findall("```sh\n(.*?)```", readme, re.DOTALL)).splitlines():
        line = line.replace("$EXAMPLE", shlex.quote(str(EXAMPLE)))
        if "$APPROVAL" in line and "APPROVAL" not in known:
            (known["APPROVAL"],) = eventually(lambda it=known["RUN"]: site.record(it).awaiting, 60)
        line = Template(line).substitute(known)
        program, *arguments = shlex.split(line)
        if program == "python":
            printed.append(subprocess.check_output([sys.executable, *arguments], text=True))
        else:
            said = do(*arguments, "--json")
            known |= {
                it.upper().removesuffix("_ID"): said[it]
                for it in {"mrenclave", "run_id"} & said.keys()
            }
    south, north = ([set(it.split()[:-3]) for it in text.splitlines()] for text in printed[-2:])
    found = {frozenset(ours | theirs) for ours, theirs in zip(south, north, strict=True)}
    assert {int(it) % 2 for ring in south for it in ring} == {1}

    # The other example's search, on the whole ledger and on what each bank has.
    search = runpy.run_path(CHECKOUT / "examples/aml/agent.py")["find_patterns"]
    with transactions.open() as file:
        rows = list(csv.DictReader(file))

    def rings(*parities):
        seen = (it for it in rows if {int(it[end]) % 2 for end in list(it)[:2]} & {*parities})
        return set(map(frozenset, search(seen)["cycles"]))

    assert found == rings(0, 1) - rings(0) - rings(1)
    assert f"has {len(rings(0, 1))} rings" in readme
    assert f"reports the {len(found)} that" in readme
    with shared("data/amlsim/nodes.csv").open() as file:
        planted = {row["nodeid"] for row in csv.DictReader(file) if row["isFraud"] == "1"}
    assert set() < set().union(*found) <= planted


def test_example_reports_no_ring_at_all_when_there_are_many():
    def ledger(*rows):
        lines = "".join(f"{payer},{payee},1,1,{direction}\n" for payer, payee, direction in rows)
        return {"secret": bytes(16), "transfers.csv": f"payer,payee,value,time,direction\n{lines}"}

    def rings(hubs, confirmed="in"):
        invented = [(*it, "internal") for n in range(hubs) for it in (("c", n), (n, "d"))]
        first = ledger(("d", "a", confirmed), ("a", "b", "internal"), ("b", "c", "out"))
        second = ledger(("b", "c", "in"), ("d", "a", "out"), *invented)
        main = runpy.run_path(EXAMPLE / "rings/rings.py")["main"]
        return len(main(FakeContext(inputs={"first": first, "second": second}))["rings"])

    assert (rings(10), rings(10, confirmed="out")) == (10, 0)
    with pytest.raises(ValueError, match="too many"):
        rings(11)


@pytest.fixture
def banks(site):
    """South calls, and its own policy permits everything. North's has one plain grant."""
    north, south = (site.identity("owner", "caller", "approver").name for _ in range(2))
    first, second = site.dataset(ROW.encode(), profile=north), site.dataset(profile=south)
    site.set_policy(second, ANYTHING, south)
    site.grant(first, site.scripted(), north, caller=south, max_result_bytes=16)
    inputs = {"first": first, "second": second}

    def run(code, **options):
        return site.run(LEAK + code, inputs, profile=south, **options)

    return SimpleNamespace(north=north, south=south, inputs=inputs, run=run, **inputs)


def refused(banks):
    return fails("POLICY_REFUSED", banks.first)


def test_result_diagnostics_and_transcripts_need_the_other_banks_permit(site, banks):
    with refused(banks):
        banks.run("return row")
    with fails("AGENT_FAILED") as caught:
        banks.run("raise ValueError(row)")
    assert ROW not in caught.value.message + caught.value.hint
    run = banks.run("return 1")
    for run_id, part in ((caught.value.run_id, "diagnostics"), (run.run_id, "transcript")):
        with refused(banks):
            site.read(run_id, part, banks.south)
    assert ROW not in run.receipt.decode() + json.dumps(site.log())


def test_bank_cannot_make_itself_the_approver_of_a_joint_result(site, do, banks):
    site.grant(banks.first, site.scripted(), banks.north)
    asking = 'forbid (principal, action == Action::"result", resource) unless { context.approved };'
    site.set_policy(banks.second, ANYTHING + asking, banks.south)
    spec = site.spec(LEAK + "return row", banks.first)
    spec.inputs.update(banks.inputs)
    with site.connect(banks.north) as broker:
        run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run
    (approval,) = eventually(lambda: site.record(run.id).awaiting)
    assert do("approvals", "list", "--as", banks.south, "--json")["approvals"] == []
    assert banks.first in do("approvals", "show", approval, "--as", banks.south, code=3).text
    do("runs", "cancel", run.id)


def test_outputs_in_a_banks_own_dataset_stay_the_other_banks_too(site, do, banks, other):
    copy = 'ctx.create("out").write(row)'
    with refused(banks):
        banks.run(copy, outputs={"out": banks.second})
    site.grant(
        banks.first,
        site.scripted(),
        banks.north,
        caller=banks.south,
        outputs=True,
        max_result_bytes=16,
    )
    banks.run(copy, outputs={"out": banks.second})
    assert banks.first in do("dataset", "get", banks.second, "x", "--as", banks.south, code=3).text
    for agent in (site.scripted(), other):
        with refused(banks):
            site.run('return ctx.open("data").read()', banks.second, agent, banks.south)
    with Client(banks.south, home=site.home) as client, fails("ACCESS_REFUSED"):
        client.release(banks.second, quote=lambda _: b"any")
    with fails("ACCESS_REFUSED"), site.connect(banks.south) as broker:
        broker.datasets.ListDatasetFiles(dataset_pb2.ListDatasetFilesRequest(dataset=banks.second))


def guessing(effect, value):
    """Statements that apply to this very result, and to any of its size."""
    schema = json.dumps({"const": value})
    scope = f'{effect} (principal, action == Action::"result", resource)'
    fits = f'context.result_fits.contains("{hashlib.sha256(schema.encode()).hexdigest()}")'
    return (
        f"@result_schema({json.dumps(schema)}) {scope} when {{ {fits} }};"
        f"{scope} when {{ context.result_bytes == {len(str(value))} }};"
    )


def test_policies_of_one_bank_learn_only_yes_or_no_of_a_result(site, banks):
    """South brings a dataset for each guess, and reads the log and the refusal."""
    third = site.dataset(profile=banks.south)
    site.grant(banks.first, site.scripted(), banks.north)

    def seen(effect, value):
        for dataset, guess in ((banks.second, 7), (third, 1234)):
            site.set_policy(dataset, ANYTHING + guessing(effect, guess), banks.south)
        try:
            run_id = site.run(
                f"return {value}", banks.inputs | {"third": third}, profile=banks.north
            ).run_id
        except StrongroomError as error:
            run_id = error.run_id
        told = [
            (
                it["permitted"],
                it["by"],
                *map(it["request"]["context"].get, ("result_fits", "result_bytes")),
            )
            for it in site.log(run_id)[-1]["decisions"]
        ]
        return told, site.record(run_id, banks.south).error.message

    assert seen("permit", 7) == seen("permit", 1234) == seen("permit", 55)
    assert seen("forbid", 7) == seen("forbid", 1234) != seen("forbid", 55)


def test_bank_cannot_guess_at_a_stored_result_that_it_may_not_read(site, do, banks, other):
    site.grant(banks.first, site.scripted(), banks.north, caller=banks.south, delegate=True)
    site.grant(banks.first, other, banks.north, caller=banks.south, derived=True)
    run = banks.run(f"ctx.call_agent({pinned(other)!r}, {{'code': 'return 7'}}); return 7")

    def refusals(run_id, part):
        for guess in (7, 1234):
            site.set_policy(banks.second, ANYTHING + guessing("forbid", guess), banks.south)
            with fails("POLICY_REFUSED") as caught:
                site.read(run_id, part, banks.south)
            yield caught.value.message, str([it["permitted"] for it in site.log()[-1]["decisions"]])

    (child,) = site.record(run.run_id).child_ids
    assert len({*refusals(child, "result")}) == len({*refusals(child, "disclosure")}) == 1
    do("revoke", banks.first, "--to", banks.south, "--as", banks.north)
    assert len({*refusals(run.run_id, "result")}) == 1


def test_refused_call_of_a_joint_run_does_not_say_which_policy_refused(site, do, banks):
    with serving() as server:
        do("destination", "add", api := unique("api"), server.url)
        do("destination", "allow", api)
        site.grant(
            banks.first, site.scripted(), banks.north, caller=banks.south, destinations=[api]
        )
        guess = 'forbid (principal, action == Action::"call", resource)'
        guess += 'when { context.path like "*7*" };'
        site.set_policy(banks.second, ANYTHING + guess, banks.south)
        run = banks.run(script(f"call({server.url!r} + '/7'); call({server.url!r} + '/8')"))
        do("destination", "remove", api)
    logged = {it["kind"]: it.get("decisions") for it in site.log(run.run_id)}
    assert (logged["gateway.denied"], len(logged["gateway.permitted"])) == ([], 4)


@pytest.mark.parametrize("who", ["south", "admin"])
def test_nobody_else_grants_changes_or_gets_a_banks_dataset(site, do, banks, who):
    profile, agent = ("--as", vars(banks).get(who, who)), pinned(site.scripted())
    Path("anything.cedar").write_text(ANYTHING)
    for arguments in (
        ("grant", banks.first, "--agent", agent),
        ("grant", banks.first, "--get", "uploads"),
        ("policy", "set", banks.first, "anything.cedar"),
        ("dataset", "add", banks.first, "anything.cedar"),
        ("dataset", "get", banks.first, "rows"),
    ):
        do(*arguments, *profile, code=3)


def test_admin_gains_nothing_by_the_operators_policy_a_destination_or_a_name(site, do, banks):
    before = do("policy", "show", "--json")["cedar"]
    site.set_policy("", ANYTHING)
    with serving() as server:
        do("destination", "add", api := unique("api"), server.url)
        run = banks.run(script(f"call({server.url!r}, row.encode())"))
        do("destination", "remove", api)
        assert not server.seen
    for part in ("result", "diagnostics", "transcript"):
        with refused(banks):
            site.read(run.run_id, part)

    for name in (banks.north, banks.south):
        do("identity", "revoke", name)
        (site.home / f"profiles/{name}.json").unlink()
        site.identity("owner", "caller", name=name)
    do("grant", banks.first, "--agent", pinned(site.scripted()), "--as", banks.north, code=3)
    with refused(banks):
        banks.run("return 1")
    site.set_policy("", before)
