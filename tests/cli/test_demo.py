import os
import re
import shutil
import subprocess
from itertools import takewhile

import psutil
import pytest

from strongroom_host.jail.walls import landlock_problem
from tests.site import BEST_JAIL, COMMAND, gone

pytestmark = pytest.mark.slow

NEXT_BEST = "none" if landlock_problem() else "landlock"
# An ordinary user with no capabilities, on a machine with no cgroups.
UNPRIVILEGED = (
    *("bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"),
    *("--dev-bind", "/", "/", "--tmpfs", "/sys/fs/cgroup", "--remount-ro", "/sys/fs/cgroup"),
)


def demo(folder, jail, *prefix, options=()):
    env = os.environ | {"TMPDIR": str(folder), "STRONGROOM_HOME": str(folder / "untouched")}
    argv = [*prefix, *COMMAND, "demo", *options, *["--jail", "none"] * (jail == "none")]
    return subprocess.Popen(
        argv, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_demo_tells_the_story_and_without_privilege_says_what_is_weaker(tmp_path):
    """scripts/check-wheel runs the whole demo in the best jail."""
    prefix, jail = (*UNPRIVILEGED, "--disable-userns"), NEXT_BEST
    if not shutil.which("bwrap") or subprocess.run([*prefix, "true"]).returncode:
        prefix, jail = (), BEST_JAIL
    with demo(tmp_path, jail, *prefix) as process:
        said = " ".join(process.stdout.read().split())
    assert process.returncode == 0, said
    first, second = re.findall(r"measurement is (\w{64}) \d\.", said)
    assert '"cycles": [["1414", "1732", "2236", "2449"]]' in said
    assert f"permitted measurement is {first}, but the actual is {second}" in said
    assert f"jail {jail}," in said
    assert list(tmp_path.iterdir()) == []
    if not prefix:
        pytest.skip("forbidding namespaces takes a working bubblewrap 0.8 or later")
    assert "Weaker here: no namespaces" in said
    assert "Weaker here: no writable cgroup" in said


def test_demo_takes_the_best_jail_and_if_interrupted_outlasts_its_broker(tmp_path):
    with demo(tmp_path, BEST_JAIL) as process:
        said = "".join(takewhile(lambda line: "Seal a ledger" not in line, process.stdout))
        assert f"jail {BEST_JAIL}," in said
        (broker,) = (
            child for child in psutil.Process(process.pid).children() if "serve" in child.cmdline()
        )
        broker.suspend()  # so that it is slow to stop
        try:
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1.5)
        finally:
            broker.resume()
        process.communicate()
    assert (process.returncode, gone(broker)) == (130, True)
    assert list(tmp_path.iterdir()) == []


def test_sealed_demo_finds_the_rings_and_a_rollback_gets_nothing(tmp_path):
    with demo(tmp_path, BEST_JAIL, options=["--sealed"]) as process:
        said = "".join(takewhile(lambda line: "Each bank logs in" not in line, process.stdout))
        started = psutil.Process(process.pid).children(recursive=True)
        said = " ".join((said + process.stdout.read()).split())
    assert process.returncode == 0, said
    assert "nothing here runs on SGX" in said
    for accounts in (
        "1414 1732 and 2",
        "1202 1618 2718 and 2",
        "2237 2449 and 2",
        "1123 2357 and 3",
    ):
        assert f"{accounts} elsewhere" in said
    assert "waiting for its stewards: north, south" in said.partition("puts back the copy")[2]
    evidence = re.findall(r"cosigned: (\d+) entries.*? refused: (\d+) entries", said)
    assert [int(cosigned) > int(refused) for cosigned, refused in evidence] == [True, True]
    assert len(started) >= 4  # two stewards, the launcher and its enclave
    assert all(map(gone, started))
    assert list(tmp_path.iterdir()) == []


def test_serve_never_falls_back_to_a_weaker_jail(own_site):
    own_site.env |= {"PATH": str(own_site.folder), "STRONGROOM_BACKEND": "process"}
    assert f"--jail {NEXT_BEST}" in own_site.cli("serve", code=1).text
