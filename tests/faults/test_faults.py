"""The short form, and that each invariant objects when a real history is doctored."""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.faults import invariants, report
from tests.faults.explanation import explain
from tests.faults.history import History
from tests.shared import CHECKOUT, program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LINKS = ["client-broker", "worker-broker", "broker-outside"]
KINDS = {
    "embedded": ["kill embedded worker"],
    "cluster": ["kill postgresql", "freeze broker", "lose a commit", "lose a commit's answer"],
}
DISKS = {"embedded": ["broker", "worker"], "cluster": ["broker", "worker", "postgresql"]}
CRASHES = {
    "crash before the launcher answers",
    "crash with the answers on their way",
    "crash when only some have answered",
}
ONLY = {"sealed": ["--only", *CRASHES]}  # `make faults` has time for the rest
HUNG_SECONDS = 840  # before pytest's own limit, which would say nothing of the trial


@dataclass(repr=False)
class Done:
    folder: Path
    returncode: int | None
    stdout: str
    stderr: str

    @property
    def history(self):
        return self.folder / "history.json"

    @property
    def is_clean(self):
        return (self.returncode, self.stderr) == (0, "")

    def explain(self):
        ending = "hung" if self.returncode is None else f"ended with {self.returncode}"
        return f"The trial {ending}.\n{explain(self.folder, self.stdout, self.stderr)}"


@pytest.fixture(scope="module")
def trial():
    """In a process of its own, which can have its own mounts. A failure's folder is left."""
    outcomes = []

    @functools.cache
    def once(store):
        for it in ("postgres", "weed") * (store == "cluster"):
            program(it)
        out = Path(tempfile.mkdtemp(prefix="faults-"))
        argv = [sys.executable, "-m", "tests.faults", "--seed", "1", "--store", store, "--out", out]
        argv += ONLY.get(store, [])
        try:
            ran = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, timeout=HUNG_SECONDS)
            code, streams = ran.returncode, (ran.stdout, ran.stderr)
        except subprocess.TimeoutExpired as hung:
            code, streams = None, (hung.stdout or b"", hung.stderr or b"")
        done = Done(out / store, code, *(stream.decode(errors="replace") for stream in streams))
        outcomes.append((done, out))
        return done

    yield once
    for done, out in outcomes:
        if done.is_clean:
            shutil.rmtree(out)


def hit(history):
    return {it["name"] for it in history.faults if it["hit"]}


@pytest.mark.parametrize("store", KINDS)
def test_every_invariant_holds_through_each_kind_of_fault(trial, store):
    done = trial(store)
    assert done.is_clean, done.explain()
    history = History.load(done.history)
    links = LINKS + ["broker-broker", "broker-postgresql", "broker-s3"] * (store == "cluster")
    cuts = [f"{how} {it}" for how in ("reset", "black-hole") for it in links]
    kills = "kill broker", "kill broker in a batch", "kill worker", "kill enclave"
    assert hit(history) >= {*kills, *cuts, *KINDS[store]}, done.explain()
    lacking = [what for what, count in report.evidence(history).items() if not count]
    assert not lacking, done.explain()


def test_sealed_broker_survives_crashes_between_commit_and_cosigning(trial):
    done = trial("sealed")
    assert done.is_clean, done.explain()
    history = History.load(done.history)
    assert hit(history) == CRASHES, done.explain()
    assert history.forks == {"bank-a": [], "bank-b": []}
    assert report.evidence(history)["runs that succeeded"], done.explain()


@pytest.mark.parametrize("store", DISKS)
def test_each_disk_was_filled(trial, store):
    if "No disk will be filled" in (done := trial(store)).stdout:
        pytest.skip(done.stdout.splitlines()[1])
    filled = {f"fill {it} disk" for it in DISKS[store]}
    assert hit(History.load(done.history)) >= filled, done.explain()


def told(history, having="result"):
    return next(it for it in history.answers if having in it)


def record(history, having="result"):
    return history.runs[told(history, having)["run"]]


def line(history, kind, run):
    wanted = next(it for it in history.logged(kind) if run in (it.get("run"), it["receipt"]))
    return wanted["index"]


def drop(history, kind, run=None):
    del history.log[line(history, kind, run or told(history)["run"])]


def double(history, kind):
    history.log.append(history.log[line(history, kind, told(history)["run"])])


def edit(history, index):
    history.log[index] = json.dumps(json.loads(history.log[index]) | {"actor": "another"})


def roll_back(history, *kept):
    """With only that kind of evidence in clients' hands."""
    del history.log[len(history.log) // 2 :]
    for it in {"entries", "receipts", "checkpoints"} - {*kept}:
        getattr(history, it).clear()


def unlog_what_only_proc_saw(history):
    history.requests["t"] = history.requests[told(history)["tag"]]
    history.sightings.append("t.execution.digest")


def unlog_every_permit(history):
    for it in reversed(history.logged("gateway.permitted")):
        del history.log[it["index"]]


def lower(history, budget):
    for it in history.budgets.values():
        it |= {budget: it[budget] - 1} if budget in it else {}


def run_again(history):
    history.calls.append(history.calls[0] | {"proof": f"{told(history)['tag']}.again.digest"})


DOCTORED = {
    "one_final_state": {
        "never ended": lambda it: record(it).update(state="RUNNING"),
        "has no record": lambda it: it.runs.pop(told(it)["run"]),
        "not one run.created": lambda it: drop(it, "run.created"),
        "the log has []": lambda it: drop(it, "run.succeeded"),
        "'run.succeeded', 'run.succeeded'": lambda it: double(it, "run.succeeded"),
        "was told": lambda it: told(it).update(state="FAILED"),
        "but the run ended as": lambda it: told(it, "message").update(reason="TIME_LIMIT"),
    },
    "no_dataset_lost": {
        "was acknowledged": lambda it: it.versions.pop("uploads@2"),
        "nobody sent": lambda it: it.versions.update({"uploads@0": "half"}),
        "not what its run wrote": lambda it: it.versions.pop(told(it, "output")["output"]),
        "no longer has its output": lambda it: record(it, "output").update(outputs=[]),
        "and has the outputs": lambda it: record(it, "message").update(outputs=["written@1"]),
    },
    "no_result_lost": {
        "now gives NOT_FOUND": lambda it: record(it).update(result="NOT_FOUND"),
        "not of its task and data": lambda it: record(it).update(result=f"{told(it)['tag']}.a.b"),
    },
    "no_entry_lost": {
        "holds an entry 20": lambda it: edit(it, 20),
        "that the log does not": lambda it: roll_back(it, "receipts"),
        "does not extend": lambda it: roll_back(it, "checkpoints"),
    },
    "no_key_unlogged": {
        "on 0 logged releases": lambda it: drop(it, "run.released"),
        "['t.execution.digest']": unlog_what_only_proc_saw,
        "holds the key": lambda it: drop(it, "key.released", it.keys[0]),
        "the log permits 0": unlog_every_permit,
    },
    "no_budget_overspent": {
        "3 runs, but there are 4 in the log": lambda it: lower(it, "runs"),
        "by the agents' proofs": lambda it: it.budgets["data-0"].update(runs=1),
        "at the server in": lambda it: it.budgets["data-0"].update(calls_in_month=1),
        "in the log in": lambda it: it.budgets["data-0"].update(calls_in_month=1),
        "at the server from": lambda it: it.budgets["data-0"].update(calls_in_run=1),
    },
    "nothing_repeated": {
        "more than once": run_again,
        "released 2 times": lambda it: double(it, "run.released"),
        "arrived 2 times": lambda it: it.calls.append(it.calls[0]),
    },
    "log_verifies": {
        "Entry 20 was edited": lambda it: edit(it, 20),
        "cut short": lambda it: it.log.pop(),
        "ended with 3": lambda it: it.verified.update(code=3),
    },
    "recovers_cleanly": {
        "never came back": lambda it: it.mishaps.append("A worker never came back."),
        "broker-0 printed": lambda it: it.outputs.update({"broker-0": "Traceback (most recent"}),
        "explains INTERNAL": lambda it: it.errors.append({"code": "INTERNAL", "message": ""}),
        "Raised KeyError": lambda it: it.outputs.update({"broker-0": "failed.\n  Raised KeyError"}),
        "explains STEWARDS_MISSING": lambda it: it.errors.append(
            {"code": "STEWARDS_MISSING", "message": "This broker has no stewards."}
        ),
    },
    "no_fork_recorded": {
        "bank-b recorded a fork": lambda it: it.forks["bank-b"].append("It has another log."),
    },
}


@pytest.mark.parametrize("check", invariants.ALL, ids=lambda it: it.__name__)
def test_invariant_objects_to_a_doctored_history(trial, check):
    path = trial("sealed" if check is invariants.no_fork_recorded else "embedded").history
    before = {*check(History.load(path))}
    for objection, doctor in DOCTORED[check.__name__].items():
        doctor(history := History.load(path))
        assert objection in "\n".join({*check(history)} - before)
