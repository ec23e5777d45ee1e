"""Reading the systemd units with systemd's own tool."""

import re
import subprocess

from tests.shared import CHECKOUT, program

UNITS = CHECKOUT / "manifests/systemd"


def unit(part):
    return (UNITS / f"strongroom-{part}.service").read_text()


def setting(part, name):
    return re.findall(f"^{name}=(.*)", unit(part), re.MULTILINE)


def analyze(*arguments):
    done = subprocess.run([program("systemd-analyze"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def allowed_calls(part):
    allowed = set()
    for line in setting(part, "SystemCallFilter"):
        names = _expanded(line.removeprefix("~").split())
        allowed = allowed - names if line.startswith("~") else allowed | names
    return sorted(allowed)


def _expanded(names):
    found = {it for it in names if not it.startswith("@")}
    if groups := {*names} - found:
        listing = analyze("syscall-filter", *groups).stdout
        found |= _expanded(re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE))
    return found
