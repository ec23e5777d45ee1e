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
from types import SimpleNamespace

import pytest

from strongroom import Client, StrongroomError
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
    readme, printed, mrenclave = (EXAMPLE / "README.md").read_text(), [], ""
    for line in "".join(re.findall("```sh\n(.*?)```", readme, re.DOTALL)).splitlines():
        line = line.replace("$EXAMPLE", shlex.quote(str(EXAMPLE))).replace("$MRENCLAVE", mrenclave)
        program, *arguments = shlex.split(line)
        if program == "python":
            printed.append(subprocess.check_output([sys.executable, *arguments], text=True))
        else:
            mrenclave = do(*arguments, "--json").get("mrenclave", mrenclave)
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


def test_policy_of_one_bank_learns_only_yes_or_no_of_a_result(site, banks):
    """South writes a statement for each size and each value, and reads the log and the refusal."""
    site.grant(banks.first, site.scripted(), banks.north)

    def seen(effect, value):
        schemas = [json.dumps({"const": n}) for n in (7, 1234)]
        site.set_policy(
            banks.second,
            ANYTHING
            + "".join(
                f"@result_schema({json.dumps(it)}) "
                f'{effect} (principal, action == Action::"result", resource) when {{ '
                f'context.result_fits.contains("{hashlib.sha256(it.encode()).hexdigest()}") }};'
                f'{effect} (principal, action == Action::"result", resource) '
                f"when {{ context.result_bytes == {size} }};"
                for size, it in zip((1, 4), schemas, strict=True)
            ),
            banks.south,
        )
        try:
            run_id = site.run(f"return {value}", banks.inputs, profile=banks.north).run_id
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
