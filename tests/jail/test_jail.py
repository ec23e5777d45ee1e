"""Misbehaving agents, in each jail, with a cgroup and without."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from strongroom_host.jail import cgroup, walls
from tests.site import BEST_JAIL, WITHOUT_CGROUPS, Site, eventually, fails

pytestmark = pytest.mark.each_backend

LIMITS = {"memory": "128MiB", "threads": 8}
MISBEHAVIOUR = {
    "allocates": ("MEMORY_LIMIT", "held = []\nfor _ in range(400): held.append(b'x' * (5 << 20))"),
    "allocates shared memory": (
        "MEMORY_LIMIT",
        "import mmap, time\nshared = mmap.mmap(-1, 400 << 20)\n"
        "for _ in range(400): shared.write(b'x' * (1 << 20))\ntime.sleep(30)",
    ),
    "hides shared memory": (
        "MEMORY_LIMIT",
        "import mmap, time\nheld = [mmap.mmap(-1, 8 << 20) for _ in range(50)]\n"
        "for it in held: it.write(b'x' * len(it)), it.madvise(mmap.MADV_DONTNEED)\n"
        "time.sleep(30)",
    ),
    "forks": ("PROCESS_LIMIT", "import os\nfor _ in range(4): os.fork()"),
    "spawns": ("PROCESS_LIMIT", "import subprocess, sys\nsubprocess.run([sys.executable])"),
    "starts threads": (
        "PROCESS_LIMIT",
        "import threading, time\n"
        "for _ in range(40): threading.Thread(target=time.sleep, args=[30]).start()\n"
        "time.sleep(30)",
    ),
    "fills its disk": (
        "DISK_LIMIT",
        "import tempfile\nfile = tempfile.TemporaryFile()\n"
        "for _ in range(400): file.write(bytes(1 << 20))",
    ),
    "fills its disk and carries on": (
        "DISK_LIMIT",
        "import contextlib, os, time\nfor n in range(200):\n with contextlib.suppress(OSError):\n"
        "  with open(f'{os.environ[\"TMPDIR\"]}/{n}', 'wb') as file: file.write(bytes(1 << 20))\n"
        "time.sleep(30)",
    ),
    "prints without end": ("DISK_LIMIT", "for _ in range(400): print('x' * (1 << 20))"),
}


@pytest.fixture(
    scope="module",
    params=[
        *("bubblewrap+cgroup", "bubblewrap+watchdog", "landlock+watchdog"),
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("landlock+cgroup", "none+watchdog")),
    ],
)
def site(request, template, tmp_path_factory, backend):
    jail, limiter = request.param.split("+")
    if jail == "bubblewrap" and jail != BEST_JAIL:
        pytest.skip("bubblewrap does not work here")
    if jail == "landlock" and walls.landlock_problem():
        pytest.skip("Landlock does not work here")
    if backend == "sgx" and jail != "bubblewrap":
        pytest.skip("only a simulation can do without bubblewrap")
    if backend == "direct" and limiter != "cgroup" and not request.config.getoption("backend"):
        pytest.skip("slow under Gramine: run it with --backend direct")
    prefix, has_cgroups = (), bool(cgroup.find_parents())
    if limiter == "cgroup" and not has_cgroups:
        pytest.skip("no cgroup is writable here")
    if limiter == "watchdog" and has_cgroups:
        prefix = WITHOUT_CGROUPS
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("the cgroups cannot be hidden here")
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    site.env["HOST_SECRET"] = "x"
    site.start("--jail", jail, prefix=prefix)
    site.jail, site.script_agent = jail, site.agent(**LIMITS)
    site.data = site.granted()
    assert any("cgroup" in it for it in site.workers()[0].weaknesses) == (limiter == "watchdog")
    yield site
    site.stop()


def assert_unharmed(site):
    eventually(lambda: len(site.descendants()) == 1)
    assert site.run("return len(b'x' * (60 << 20))", site.data).result == 60 << 20


@pytest.mark.parametrize("name", MISBEHAVIOUR)
def test_agent_is_stopped_with_a_named_reason(site, name):
    reason, code = MISBEHAVIOUR[name]
    if name == "hides shared memory":
        natively(site)
    if site.backend != "process" and reason == "DISK_LIMIT":
        reason = "MEMORY_LIMIT"  # Gramine keeps /tmp in the enclave's memory
        code = code.replace("range(200)", "range(400)")  # of which it may have twice `memory`
    with fails(reason) as caught:
        site.run(code, site.data)
    assert "its worker" not in caught.value.message
    assert_unharmed(site)


def test_agent_that_loops_is_stopped_even_while_importing(site):
    def require_stopped(source):
        site.grant(site.data, agent := site.agent(source, timeout="1s"))
        with fails("TIME_LIMIT"):
            site.run("", site.data, agent)

    with ThreadPoolExecutor() as pool:  # so that both spend the same second
        list(pool.map(require_stopped, ["def main(ctx):\n while True: pass", "while True: pass"]))
    assert_unharmed(site)


def natively(site):
    if site.backend != "process":
        pytest.skip("this looks at the kernel's side, and the agent sees Gramine's")


def test_agent_has_no_network_and_cannot_lift_its_limits(site):
    natively(site)
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
            import _socket, ctypes, os, resource  # not socket, which the runtime replaces
            def refused(act):
                try:
                    return act() == -1
                except (OSError, ValueError):
                    return True
            libc = ctypes.CDLL(None)
            return [
                refused(lambda: _socket.socket().connect({server.getsockname()})),
                refused(lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0))),
                refused(lambda: libc.prctl(1, 0)),  # to survive its worker
                refused(lambda: libc.unshare(0x10000000)),
                "HOST_SECRET" not in os.environ,
            ]
        """
        assert site.run(code, site.data).result == [True] * 5


def test_seen_from_outside_the_enclave_is_confined(site):
    run_id = site.begin("import time; time.sleep(60)", site.data)
    (enclave,) = site.enclaves()
    proc = Path("/proc", str(enclave.pid))
    assert "Seccomp:\t2" in (proc / "status").read_text()
    assert f"CapPrm:\t{0:016}" in (proc / "status").read_text()
    assert (proc / "oom_score_adj").read_text() == "1000\n"
    if site.jail == "bubblewrap":
        assert not (proc / "root" / site.home.relative_to("/")).exists()
        assert os.readlink(proc / "ns/net") != os.readlink(f"/proc/{site.process.pid}/ns/net")
    site.cli("runs", "cancel", run_id)
    assert_unharmed(site)


def test_bubblewrap_shows_only_the_image_and_grants_nothing(site):
    natively(site)
    if site.jail != "bubblewrap":
        assert "no namespaces" in site.cli("status").text
        return
    code = """
        import os
        status = dict(line[:-1].split(":\\t", 1) for line in open("/proc/self/status"))
        places = ("/", "/dev", "/dev/shm", "/image", "/image/app", "/tmp")
        places += ("/proc/self/oom_score_adj",)
        return {
            "top": sorted(os.listdir("/")),
            "writable": [it for it in places if os.access(it, os.W_OK)],
            "processes": [it for it in os.listdir("/proc") if it.isdigit()],
            "status": [status[it] for it in ("CapEff", "CapBnd", "NoNewPrivs", "Seccomp")],
            "namespaces": [os.readlink(f"/proc/self/ns/{it}") for it in NAMESPACES],
        }
    """
    namespaces = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")
    seen = site.run(code.replace("NAMESPACES", repr(namespaces)), site.data).result
    workers = {os.readlink(f"/proc/{site.process.pid}/ns/{it}") for it in namespaces}
    assert workers.isdisjoint(seen.pop("namespaces"))
    assert seen == {
        "top": ["dev", "image", "proc", "sys", "tmp"],
        "writable": ["/tmp"],
        "processes": ["1", "2"],
        "status": ["0" * 16, "0" * 16, "1", "2"],
    }


def test_runs_share_no_files_and_leave_none(site):
    write = "import tempfile; return tempfile.mkstemp()[1]"
    path = site.run(write, site.data).result
    eventually(lambda: not os.path.exists(path))
    assert site.run(f"import os; return os.path.exists({path!r})", site.data).result is False


def test_image_loads_nothing_from_the_host(site):
    natively(site)
    code = "return sorted({line.split()[-1] for line in open('/proc/self/maps') if ' /' in line})"
    assert [it for it in site.run(code, site.data).result if "/image/" not in it] == []


def test_path_stays_in_memory(site):
    shared = site.jail != "bubblewrap" and site.backend == "process"
    run = site.run("return [str(ctx.path('data')), ctx.path('data').read_text()]", site.data)
    assert run.result[0].startswith("/proc/self/fd/" if shared else "/tmp/inputs/")
    assert run.result[1] == "data"
    if shared:
        with fails("AGENT_FAILED", "cannot copy folders"):
            site.run("ctx.path('data')", site.granted({"a": "1"}))
