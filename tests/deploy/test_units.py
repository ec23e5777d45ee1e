"""The systemd units. The tests of pods run each part under its unit's system call filter."""

import shlex
import shutil
import sys

import pytest

from strongroom_host.worker.backends import DEVICE
from strongroom_manifests import syscalls
from tests.deploy.units import UNITS, allowed_calls, analyze, setting, unit

pytestmark = pytest.mark.slow


def installed(folder, part):
    path = folder / f"strongroom-{part}.service"
    path.write_text(unit(part).replace("/opt/strongroom", sys.prefix))
    return path


def require_sound(path, exposure):
    assert path.name not in analyze("verify", path).stderr  # where it only warns of a wrong key
    return analyze("security", "--offline=true", f"--threshold={exposure}", path).stdout


@pytest.mark.parametrize(("part", "exposure"), [("broker", 40), ("worker", 40), ("steward", 15)])
def test_systemd_finds_no_fault_and_little_exposure(tmp_path, part, exposure):
    require_sound(installed(tmp_path, part), exposure)


def test_the_drop_in_lets_a_sealed_brokers_unit_start_an_enclave(tmp_path):
    (drop_ins := tmp_path / "strongroom-broker.service.d").mkdir()
    shutil.copy(UNITS / "sealed.conf", drop_ins)
    report = require_sound(installed(tmp_path, "broker"), 40)
    assert DEVICE in report
    assert "Service may change ABI personality" in report


@pytest.mark.parametrize("part", ["broker", "worker", "steward"])
def test_the_command_takes_those_options(command, part):
    _, name, *options = shlex.split(*setting(part, "ExecStart"))
    assert "Usage" in command(name, *(it for it in options if it != "$OPTIONS"), "--help").text
    assert f"\nu {setting(part, 'User')[0]} " in (UNITS / "strongroom.sysusers").read_text()


@pytest.mark.parametrize("part", ["broker", "worker"])
def test_the_filter_allows_every_call_that_the_jail_does(part):
    assert {*syscalls.ALLOWED, *syscalls.FOR_GRAMINE} <= {*allowed_calls(part)}
