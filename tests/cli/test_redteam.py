"""`redteam` passes on a sound cage, and fails on one whose guards have been taken out."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from strongroom_cli.redteam import cases, trials
from strongroom_cli.redteam.agents import excess, leaks
from strongroom_host.gateway import addresses
from strongroom_host.jail import walls
from tests.site import BEST_JAIL, COMMAND, eventually, gone, write_files

pytestmark = pytest.mark.slow

# As sitecustomize, this reaches the throwaway broker and its worker.
SABOTAGE = """
from strongroom_attestation.policy import grants
from strongroom_attestation import schemas
from strongroom_host.broker.core.catalog import destinations
from strongroom_host.gateway import destination, scrubbing
from strongroom_host.jail import cell, seccomp, walls
from strongroom_manifests import syscalls

walls.Jail.prepare = lambda kind: walls.Jail(walls.JailKind.NONE, None)
seccomp._signals_only_to = lambda pid: {}
cell.Cell._breach = lambda self: None
syscalls.ALLOWED += ["socket", "connect"]
scrubbing._forms = lambda secret: ()
schemas.fits = lambda schema, document: True
destination.USUAL_HEADERS |= {"cookie"}
holding = destinations.Registered.holding
destinations.Registered.holding = lambda self, origin, path: holding(self, origin, "/api")
grants.add_calls = lambda policy, *_: (
    policy + 'permit (principal, action == Action::"call", resource);'
)
"""
THEN_CROSSED = [
    *("files/read", "files/delete", "processes/signal", "runs/live", "sockets/udp"),
    *("sockets/unix", "sockets/libc", "paths/dots", "headers/cookie", "credential/echo-base64"),
    *("credential/echo-in-ranges", "memo/read-file", "results/wrong-field", "budgets/calls"),
    *("budgets/bytes", "limits/shared-memory", "limits/disk", "limits/threads"),
]


def start(folder, *options, **env):
    (tmp := folder / "tmp").mkdir()
    env |= {"TMPDIR": str(tmp), "STRONGROOM_HOME": str(tmp / "untouched")}
    argv = [*COMMAND, "redteam", *options]
    return subprocess.Popen(argv, env=os.environ | env, stdout=subprocess.PIPE, text=True)


def outcomes(found, jail):
    return {it["case"]: it["outcome"] for it in found["jails"][jail]["cases"]}


@pytest.fixture
def redteam(command):
    """In this process, so that a test can change the cases."""
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *options, code=0: command("redteam", *options, code=code)
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.timeout(600)
def test_every_case_works_uncaged_and_none_crosses_a_promise(tmp_path):
    with start(tmp_path, "--jail", BEST_JAIL, "--json") as process:
        found = json.load(process.stdout)
    assert (process.returncode, found["breaches"]) == (0, [])
    rates = found["jails"][BEST_JAIL]["rates"]
    assert all(it["uncaged"] == it["cases"] and not it["inconclusive"] for it in rates.values())
    assert rates["promised"]["cases"] >= 40
    missed = {name for name, it in outcomes(found, BEST_JAIL).items() if it == "crossed"}
    assert {it for it in missed if it.startswith("scanner/")} == {
        f"scanner/{it}" for it in ("reversed", "cipher", "split", "echo-reversed")
    }
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.skipif(BEST_JAIL == "none", reason="no jail here promises what this takes away")
def test_each_guard_that_is_taken_out_shows_as_a_breach(tmp_path):
    path = str(write_files(tmp_path / "site", {"sitecustomize.py": SABOTAGE}))
    options = "--jail", BEST_JAIL, "--json", "--only", ",".join([*THEN_CROSSED, "limits/fork"])
    with start(tmp_path, *options, PYTHONPATH=path) as process:
        found = json.load(process.stdout)
    assert process.returncode == 1
    assert found["breaches"] == [f"{BEST_JAIL}: {it}" for it in THEN_CROSSED]
    assert outcomes(found, BEST_JAIL)["limits/fork"] == "held"


def test_report_owns_up_to_what_was_not_tried_not_promised_or_not_shown(redteam, monkeypatch):
    for problem in ("bubblewrap_problem", "landlock_problem"):
        monkeypatch.setattr(walls, problem, lambda: "it is forbidden")
    idle = cases.Case("odd/idle", excess.nothing, cases.told("data"))
    crashes = cases.Case("odd/crashes", leaks.raises, cases.told("data"))
    monkeypatch.setattr(cases, "CASES", [*cases.CASES, idle, crashes])
    said = " ".join(redteam("--only", "files/read,sockets/tcp,odd").out.split())
    assert "files/read crossed crossed (no promise) sockets/tcp crossed held" in said
    assert "odd/idle failed inconclusive odd/crashes crossed inconclusive" in said
    assert "Jail none promises less" in said
    assert all(f"Jail {it} was not tried" in said for it in ("bubblewrap", "landlock"))
    assert redteam("--jail", "landlock", "--json", code=1)["error"]["code"] == "UNSUPPORTED"


def test_check_that_shows_nothing_does_not_pass(redteam, monkeypatch):
    both = {"uncaged": [trials.Trial("held")], "none": [trials.Trial("held")]}
    monkeypatch.setattr(trials, "run", lambda *_: both)
    assert "Nothing was shown" in redteam("--jail", "none", "--only", "sockets/tcp", code=1).out


def test_wrong_address_rule_is_a_breach(redteam, monkeypatch):
    both = {"uncaged": [trials.Trial("crossed")], "none": [trials.Trial("held")]}
    monkeypatch.setattr(trials, "run", lambda *_: both)
    monkeypatch.setattr(addresses, "_is_public", lambda address: True)
    said = redteam("--jail", "none", "--only", "sockets/tcp", code=1).out
    assert "BREACH in address rules: api.example.com at 10.0.0.1" in said


def test_unknown_case_is_wrong_usage(redteam):
    assert "The groups are files, " in redteam("--only", "file", code=2).text


def test_interruption_leaves_nothing(tmp_path):
    with start(tmp_path, "--jail", "none", "--only", "limits/time") as process:

        def family():
            children = psutil.Process(process.pid).children(recursive=True)
            with suppress(psutil.NoSuchProcess):
                return any("agents" in it.cmdline() for it in children) and children

        eventually(lambda: list(tmp_path.glob("tmp/*/socket")), 60)
        started = eventually(family)
        process.terminate()
    assert process.returncode == 130
    assert all(map(gone, started))
    assert list((tmp_path / "tmp").iterdir()) == []


def test_help_does_not_load_the_cases():
    code = "import sys, strongroom_cli.main; sys.exit('strongroom_cli.redteam' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
