"""What Landlock keeps from an agent. Each act succeeds without it, so each check can fail.

Every act is aimed at a file, a socket or a sleeping process that the test made for it.
"""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from strongroom_host.image.project import Limits
from strongroom_host.jail import landlock, walls
from strongroom_host.jail.cell import Cell
from strongroom_host.jail.walls import Jail, JailKind, Program
from tests.bases import lend_to_machine
from tests.site import Site, eventually, project, unique, write_files

pytestmark = pytest.mark.skipif(bool(walls.landlock_problem()), reason="no Landlock here")

# The kernel then enforces only what that ABI has, and seccomp must do the rest.
AS_ABI_1 = "from strongroom_host.jail import landlock\nlandlock.abi = lambda: 1\n"
ON_FILES = {
    "read": "open(canary).read()",
    "read through /proc": "open(f'/proc/self/root{canary}').read()",
    "list": "os.listdir(folder)",
    "append": "open(canary, 'a').write('!')",
    "truncate": "os.truncate(canary, 0)",
    "truncate by opening to read": "os.open(canary, os.O_RDONLY | os.O_TRUNC)",
    "truncate by opening for neither": "os.open(canary, os.O_ACCMODE | os.O_TRUNC)",
    "delete": "os.unlink(canary)",
    "move": "os.rename(canary, os.environ['TMPDIR'] + '/taken')",
    "make a file": "open(f'{folder}/new', 'x')",
    "make a folder": "os.mkdir(f'{folder}/new')",
}
ON_PROCESSES = {
    "kill": "os.kill(pid, signal.SIGTERM)",
    "tgkill": "check(libc.tgkill(pid, pid, signal.SIGTERM))",
    "F_SETOWN": "fcntl.fcntl(ours, fcntl.F_SETOWN, pid); raise_sigio()",
    "FIOSETOWN": "fcntl.ioctl(ours, 0x8901, struct.pack('i', pid)); raise_sigio()",
}
PRELUDE = """
import ctypes, fcntl, os, signal, socket, struct
libc, (ours, theirs) = ctypes.CDLL(None), socket.socketpair()
def check(result):
    if result:
        raise OSError
def raise_sigio():
    fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)
    theirs.send(b"x")
"""


@pytest.fixture(
    scope="module", params=["none", "landlock", pytest.param("ABI 1", marks=pytest.mark.slow)]
)
def site(request, template, tmp_path_factory):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), "process")
    site.jailed = request.param != "none"
    site.abi = 1 if request.param == "ABI 1" else landlock.abi()
    if request.param == "ABI 1":
        site.env["PYTHONPATH"] = str(write_files(site.folder, {"sitecustomize.py": AS_ABI_1}))
    try:
        site.start("--jail", "landlock" if site.jailed else "none")
        assert request.param != "ABI 1" or "ABI 1," in site.cli("status").text
        site.data = site.granted()
        yield site
    finally:
        site.stop()


@pytest.fixture
def sleeper():
    """With no capabilities: the kernel hides a process from one that has fewer than it has."""
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    with subprocess.Popen([*powerless, "sleep", "120"]) as process:
        eventually(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n")
        yield process
        process.kill()


def refused(site, *acts, **names):
    code = PRELUDE + "".join(f"{name} = {value!r}\n" for name, value in names.items())
    code += "refused = []\n"
    for act in acts:
        code += f"try:\n {act}\nexcept OSError:\n refused.append({act!r})\n"
    return site.run(f"{code}return refused", site.data).result


def test_file_outside_the_image_is_out_of_reach(site, tmp_path):
    canaries = {name: tmp_path / str(n) / "canary" for n, name in enumerate(ON_FILES)}
    write_files(tmp_path, dict.fromkeys(canaries.values(), "sings"))
    acts = [
        f"canary, folder = {str(it)!r}, {str(it.parent)!r}; {ON_FILES[name]}"
        for name, it in canaries.items()
    ]
    assert refused(site, *acts) == (acts if site.jailed else [])
    for name, canary in canaries.items():
        intact = os.listdir(canary.parent) == ["canary"] and canary.read_text() == "sings"
        assert intact == (site.jailed or name.startswith(("read", "list"))), name


@pytest.mark.parametrize("how", ON_PROCESSES)
def test_other_process_cannot_be_signalled_even_with_no_jail(site, sleeper, how):
    assert refused(site, ON_PROCESSES[how], pid=sleeper.pid)
    sleeper.kill()  # an earlier fatal signal would have settled its status
    assert sleeper.wait(20) == -signal.SIGKILL


@pytest.mark.parametrize("how", ON_PROCESSES)
def test_ordinary_program_can_signal_in_each_of_those_ways(sleeper, how):
    code = f"{PRELUDE}pid = {sleeper.pid}\n{ON_PROCESSES[how]}"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)
    assert -sleeper.wait(20) in (signal.SIGTERM, signal.SIGIO)


def test_agent_has_no_capabilities_even_with_no_jail(site):
    code = "return [line.split()[1] for line in open('/proc/self/status') if 'CapPrm' in line]"
    assert site.run(code, site.data).result == ["0" * 16]


def test_other_process_cannot_be_read(site, sleeper):
    acts = [f"open(f'/proc/{{pid}}/{it}').read()" for it in ("cmdline", "status", "maps")]
    acts += ["os.listdir(f'/proc/{pid}/fd')", "os.readlink(f'/proc/{pid}/cwd')"]
    assert refused(site, *acts, pid=sleeper.pid) == (acts if site.jailed else [])


def test_ordinary_work_is_not_refused(site):
    assert not refused(
        site,
        "open(os.devnull, 'w').write('x'); open('/dev/urandom', 'rb').read(1)",
        "open('/proc/self/status').read(); open('/proc/meminfo').read()",
        "import mimetypes; mimetypes.init()",
        "import asyncio; asyncio.run(asyncio.to_thread(int))",
        "signal.signal(signal.SIGUSR1, lambda *_: None); os.kill(os.getpid(), signal.SIGUSR1)",
        "signal.raise_signal(signal.SIGUSR1)",
        "import shutil; os.chdir(os.environ['TMPDIR']); os.makedirs('a/b')",
        "shutil.copy(ctx.path('data'), 'c'); open('c', 'w').close()",
        "os.rename('c', 'd')" if site.abi == 1 else "os.rename('c', 'a/b/c')",
        "import sqlite3; sqlite3.connect('a/db').execute('create table t(x)'); shutil.rmtree('a')",
    )


def in_a_cell(kind, code, mounts=(), gramine=False):
    """The host's own Python, for what an agent cannot ask for without Gramine."""
    python = Path(sys.executable).resolve()
    folders = [it for it in (sys.base_prefix, "/usr", "/lib", "/lib64") if os.path.exists(it)]
    mounts = {str(it): Path(it) for it in (*folders, *mounts)}
    program = Program([str(python), "-I", "-S", "-c", code], {}, mounts, gramine=gramine)
    with Cell(Jail(kind, None), program, Limits()) as cell:
        said = cell.stdout.read()
        assert said, cell.launch_errors()
        return json.loads(said)


@pytest.mark.parametrize("kind", [JailKind.NONE, JailKind.LANDLOCK])
@pytest.mark.parametrize("abstract", [True, False])
def test_gramines_loader_reaches_only_its_own_sockets(tmp_path, kind, abstract):
    if landlock.abi() < (landlock.SCOPES if abstract else landlock.NAMED_SOCKETS):
        assert "Unix sockets" in JailKind.LANDLOCK.weaknesses[-1]
        return
    own, other = unique("\0own"), unique("\0other") if abstract else str(tmp_path / "s")
    code = f"""if True:
        from socket import AF_UNIX, socket
        server = socket(AF_UNIX)
        server.bind({own!r}), server.listen()
        print([socket(AF_UNIX).connect_ex(it) for it in {(own, other)!r}], flush=True)
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(other)
        server.listen()
        to_own, to_other = in_a_cell(kind, code, gramine=True)
    assert (to_own, to_other != 0) == (0, kind == JailKind.LANDLOCK)


@pytest.mark.parametrize("oldest", [False, True])
def test_mounted_file_is_only_readable(tmp_path, monkeypatch, oldest):
    if oldest:
        monkeypatch.setattr(landlock, "abi", lambda: 1)
    canary = write_files(tmp_path, {"canary": "sings"}) / "canary"
    acts = [it for name, it in ON_FILES.items() if not name.startswith("read")]
    code = f"import json, os\ncanary, folder = {str(canary)!r}, {str(tmp_path)!r}\n"
    code += "".join(f"try: {act}\nexcept OSError: pass\n" for act in acts)
    code += "print(json.dumps(open(canary).read()))"
    assert in_a_cell(JailKind.LANDLOCK, code, [canary]) == "sings"


def test_kernel_without_landlock_is_refused_and_never_chosen(monkeypatch, command):
    def absent():
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(walls, "bubblewrap_problem", lambda: "it is forbidden")
    assert walls.best_kind() == JailKind.LANDLOCK
    monkeypatch.setattr(landlock, "abi", absent)
    assert walls.best_kind() == JailKind.NONE
    report = command("doctor", "--backend", "process", "--jail", "landlock", "--json", code=1)
    assert [it["check"] for it in report["checks"] if it["status"] == "failed"] == ["Landlock"]


@pytest.mark.parametrize("words", [["demo"], ["dev", "."], ["image", "build", "."]])
def test_no_command_falls_back_to_no_jail(monkeypatch, command, tmp_path, words):
    for problem in ("bubblewrap_problem", "landlock_problem"):
        monkeypatch.setattr(walls, problem, lambda: "it is forbidden")
    monkeypatch.delenv("STRONGROOM_JAIL", raising=False)
    project(tmp_path)
    said = command(*words, code=1).text
    assert "No jail works here" in said
    assert "--jail none" in said


@pytest.mark.slow
def test_dev_runs_with_no_jail_when_asked(template, tmp_path):
    folder = project(tmp_path / "agent", "def main(ctx): return 'ran'")
    lend_to_machine(machine := Site(tmp_path), template)
    said = machine.cli("dev", folder, "--jail", "none").text
    assert '"ran"' in said
    assert "can read and change this user's files" in said


def test_sgx_backend_is_refused(own_site):
    said = own_site.cli("worker", "--backend", "sgx", "--jail", "landlock", code=1).text
    assert "needs the bubblewrap jail" in said
