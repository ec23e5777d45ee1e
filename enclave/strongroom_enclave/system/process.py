"""The process's user, host name, processor count and resource usage."""

import _sitebuiltins
import builtins
import os
import sys
import time
from typing import Any

from strongroom_enclave.importing import when_imported
from strongroom_enclave.index import Index
from strongroom_enclave.system.files import TMP, system
from strongroom_enclave.system.replacing import replace, unsupported

_USER, _HOST = "agent", "enclave"
_PROCESSOR_COUNTS = "SC_NPROCESSORS_CONF", "SC_NPROCESSORS_ONLN"
UNDER_GRAMINE = os.path.isdir("/dev/attestation")


def install(index: Index, cpus: int) -> None:
    # As in a virtual environment, which is where wheels look for their data files.
    sys.prefix = sys.exec_prefix = f"{index.root}/env"
    for name in ("exit", "quit"):
        setattr(builtins, name, _sitebuiltins.Quitter(name, "Ctrl-D"))
    os.putenv("LOCPATH", f"{index.root}/locale")
    if UNDER_GRAMINE:  # only Gramine's root folder is writable
        os.chmod.__wrapped__("/", 0o555)  # type: ignore[attr-defined]

    machine = os.uname_result(("Linux", _HOST, "5.15.0", "1", os.uname().machine))
    replace(os, uname=lambda: machine, getlogin=lambda: _USER, getloadavg=unsupported)
    replace(os, cpu_count=lambda: cpus, sched_getaffinity=lambda pid: set(range(cpus)))
    counts = [*_PROCESSOR_COUNTS, *(os.sysconf_names[name] for name in _PROCESSOR_COUNTS)]
    replace(os, sysconf=lambda name: cpus if name in counts else system.sysconf(name))

    # Gramine does not count processor time, and returns the date instead. Report elapsed time.
    started = time.monotonic_ns()

    def elapsed() -> float:
        return (time.monotonic_ns() - started) / 1e9

    replace(time, process_time=elapsed, process_time_ns=lambda: int(elapsed() * 1e9))
    replace(time, thread_time=elapsed, thread_time_ns=lambda: int(elapsed() * 1e9))
    counted = time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID
    seconds, nanoseconds = time.clock_gettime, time.clock_gettime_ns
    replace(
        time,
        clock_gettime=lambda which: elapsed() if which in counted else seconds(which),
        clock_gettime_ns=lambda which: (
            time.process_time_ns() if which in counted else nanoseconds(which)
        ),
    )
    replace(os, times=lambda: os.times_result((elapsed(), 0.0, 0.0, 0.0, elapsed())))

    when_imported("resource", _adapt_resource)
    when_imported("pwd", _adapt_pwd)
    when_imported("grp", _adapt_grp)
    when_imported("_socket", lambda module: replace(module, gethostname=lambda: _HOST))


def _adapt_resource(resource: Any) -> None:
    def getrusage(who: int) -> Any:
        if who == resource.RUSAGE_CHILDREN:
            return resource.struct_rusage((0.0, 0.0, *[0] * 14))
        with open("/proc/self/status") as status:  # Gramine reports only the address space's size
            sizes = dict(line.split()[:2] for line in status if line.startswith("Vm"))
        peak = int(sizes.get("VmHWM:") or sizes["VmPeak:"])
        return resource.struct_rusage((time.process_time(), 0.0, peak, *[0] * 13))

    replace(resource, getrusage=getrusage, setrlimit=unsupported)


def _adapt_pwd(pwd: Any) -> None:
    user = pwd.struct_passwd((_USER, "x", os.getuid(), os.getgid(), "", TMP, "/bin/false"))
    replace(pwd, getpwuid=_finder(user, 2), getpwnam=_finder(user, 0), getpwall=lambda: [user])


def _adapt_grp(grp: Any) -> None:
    group = grp.struct_group((_USER, "x", os.getgid(), []))
    replace(grp, getgrgid=_finder(group, 2), getgrnam=_finder(group, 0), getgrall=lambda: [group])


def _finder(only_entry: Any, field: int) -> Any:
    return lambda key: {only_entry[field]: only_entry}[key]
