"""The kinds of jail, and the command that puts a program in each."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from strongroom_host.jail import cgroup, landlock, memory, seccomp
from strongroom_host.jail.landlock import TOPOLOGY
from strongroom_manifests.gramine import TMP
from strongroom_proto.errors import Code, StrongroomError

_ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"),
    *("--unshare-cgroup", "--uid", "65534", "--gid", "65534", "--hostname", "enclave"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
)
# Read-only, or an agent could lower its own oom_score_adj.
_KERNEL_FOLDERS = ("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev")


class JailKind(StrEnum):
    BUBBLEWRAP = "bubblewrap"
    LANDLOCK = "landlock"
    NONE = "none"

    @property
    def weaknesses(self) -> list[str]:
        """Compared with bubblewrap, on this machine."""
        if self == JailKind.BUBBLEWRAP:
            return []
        if self == JailKind.NONE:
            found = [
                "no namespaces, so an agent can read and change this user's files (the broker's "
                "keys too), and its temporary files reach the disk"
            ]
            if os.geteuid() == 0:
                found.append("the user is root, whose files are enough to take over the machine")
            return found
        found = [
            "no namespaces, so an agent can learn which files and processes exist (Landlock keeps "
            "it from opening or signalling them), and its temporary files reach the disk"
        ]
        if (abi := landlock.abi()) < landlock.NAMED_SOCKETS:
            sockets = "Unix sockets" if abi < landlock.SCOPES else "Unix sockets that have a path"
            found.append(
                f"Landlock ABI {abi}, so under the direct backend a hostile agent can connect to "
                f"this user's {sockets}"
            )
        return found


@dataclass(frozen=True)
class Program:
    """What to run, with paths as they are inside the jail."""

    argv: Sequence[str]
    env: Mapping[str, str]
    mounts: Mapping[str, Path]  # read-only
    devices: Mapping[str, Path] = field(default_factory=dict)
    folder: str = "/"
    gramine: bool = False
    footprint: int = 0  # the memory that it may take, where that is not the agent's own limit
    address_space: int = 0  # what it may reserve, where that is limited
    verbatim: Sequence[str] = ()  # more arguments, which are the same in every jail

    def outside(self, word: str) -> str:
        """Where a path is when nothing is mounted."""
        if word.startswith("/") and ":" in word:  # a search path
            return ":".join(map(self.outside, word.split(":")))
        for at, path in self.mounts.items():
            if f"{word}/".startswith(f"{at}/"):
                return f"{path}{word.removeprefix(at)}"
        return word


@dataclass(frozen=True)
class Jail:
    """A kind of jail that was seen to work on this machine."""

    kind: JailKind
    cgroups: cgroup.Parents | None
    # The memory of all its processes together.
    cap: int = field(default_factory=lambda: memory.for_jails(memory.of_machine()))
    shared_cgroup: str = field(default_factory=cgroup.new_name)
    tally: memory.Tally = field(default_factory=memory.Tally)

    @classmethod
    def prepare(cls, kind: JailKind) -> "Jail":
        check(kind)
        return cls(kind, cgroup.find_parents())

    @property
    def weaknesses(self) -> list[str]:
        found = self.kind.weaknesses
        if not self.cgroups:
            found.append(
                "no writable cgroup, so a watchdog limits memory, which a hostile agent can evade"
            )
        return found


def check(kind: JailKind) -> None:
    seccomp.program()
    if kind == JailKind.BUBBLEWRAP and (problem := bubblewrap_problem()):
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"The bubblewrap jail does not work here: {problem}.",
            "Install bubblewrap and allow user namespaces. "
            f"A simulation can use --jail {_without_namespaces()}.",
        )
    if kind == JailKind.LANDLOCK and (problem := landlock_problem()):
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"The Landlock jail does not work here: {problem}.",
            "Use Linux 5.13 or later with landlock in its lsm= list, and let a container make the "
            "landlock_* system calls. A simulation can use --jail none.",
        )


def bubblewrap_problem() -> str | None:
    if not (bwrap := shutil.which("bwrap")):
        return "bwrap is not installed"
    mounts = ("--ro-bind", "/", "/", *_KERNEL_FOLDERS, "--size", "4096", "--tmpfs", "/dev/shm")  # noqa: S108
    probe = subprocess.run(
        [bwrap, *_ISOLATION, *mounts, "/bin/sh", "-c", ":"], capture_output=True, text=True
    )
    return (" ".join(probe.stderr.split()).rstrip(".") or "it fails") if probe.returncode else None


def landlock_problem() -> str | None:
    try:
        landlock.abi()
    except OSError as error:
        return f"the kernel answers '{error.strerror}'"
    return None


def best_kind() -> JailKind:
    return _without_namespaces() if bubblewrap_problem() else JailKind.BUBBLEWRAP


def _without_namespaces() -> JailKind:
    return JailKind.NONE if landlock_problem() else JailKind.LANDLOCK


def bubblewrap_command(program: Program, disk: int, rules: int, info: int) -> list[str]:
    return [
        shutil.which("bwrap") or "bwrap",
        *_ISOLATION,
        *_KERNEL_FOLDERS,
        *("--ro-bind-try", TOPOLOGY, TOPOLOGY, "--size", str(disk), "--tmpfs", TMP),
        *(word for at, path in program.mounts.items() for word in ("--ro-bind", str(path), at)),
        *(word for at, path in program.devices.items() for word in ("--dev-bind", str(path), at)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", program.folder),
        *("--seccomp", str(rules), "--info-fd", str(info)),
        *(word for name, value in program.env.items() for word in ("--setenv", name, value)),
        *program.argv,
        *program.verbatim,
    ]


def bare_command(program: Program, scratch: str, rules: int, ruleset: int = -1) -> list[str]:
    env = {**program.env, "HOME": scratch, "TMPDIR": scratch}
    return [
        *(sys.executable, "-I", "-S", str(Path(__file__).with_name("trampoline.py"))),
        *map(str, (os.getpid(), rules, ruleset)),
        *(f"{name}={value}" for name, value in env.items()),
        "--",
        *map(program.outside, program.argv),
        *program.verbatim,
    ]
