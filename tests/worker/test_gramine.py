"""Our images against Gramine's own tools, and as much of the sgx backend as needs no SGX."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from signal import SIGSEGV

import pytest

from strongroom_enclave import link
from strongroom_host.blobs import Blobs
from strongroom_host.image import glibc
from strongroom_host.image.base import Base
from strongroom_host.image.compiling import JailedCompiler, zipped
from strongroom_host.image.folder import read_folder
from strongroom_host.image.layer import Layer
from strongroom_host.image.libraries import Libraries, stripped
from strongroom_host.jail.cell import Cell
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_host.worker.backends import Sgx
from strongroom_host.worker.images import LocalImage
from strongroom_wire import handshake
from strongroom_wire.frames import Frame, Kind, read_frame, write_frame
from tests.shared import gramine, shared
from tests.site import BEST_JAIL, Site, fails, pinned, project


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("author"))
    site.cli("image", "key", "key.pem")
    return site


def build(author, name, **settings):
    folder = project(author.folder / f"{name}-source", **settings)
    return author.json("image", "build", folder, "--out", name), author.folder / name


@pytest.mark.parametrize(
    "settings",
    [{}, {"edmm": True, "memory": "3GiB", "threads": 5, "svn": 2, "product_id": 9}],
    ids=["usual", "edmm"],
)
def test_gramines_signer_changes_nothing_and_agrees(author, settings):
    loader = gramine().part("sgx/libpal.so")
    built, folder = build(author, f"signed{len(settings)}", **settings)
    assert not built["simulation_only"]
    subprocess.run(["gramine-manifest-check", "agent.manifest"], cwd=folder, check=True)
    options = [
        "--manifest",
        "agent.manifest",
        "--output",
        "their.manifest.sgx",
        "--key",
        "../key.pem",
    ]
    options += ["--sigfile", "their.sig"]
    subprocess.run(["gramine-sgx-sign", *options], cwd=folder, check=True, capture_output=True)
    assert (folder / "their.manifest.sgx").read_bytes() == (folder / "agent.manifest").read_bytes()

    author.cli("image", "sign", folder, "--key", "key.pem")
    theirs, ours = ((folder / f"{it}.sig").read_bytes() for it in ("their", "agent"))
    assert theirs[900:1028] == ours[900:1028]
    view = ["gramine-sgx-sigstruct-view", "--output-format", "json", "agent.sig"]
    assert json.loads(subprocess.check_output(view, cwd=folder))["mr_enclave"] == built["mrenclave"]
    measured = author.json(
        "image", "measure", "--manifest", folder / "agent.manifest.sgx", "--loader", loader
    )
    assert measured["mrenclave"] == built["mrenclave"]


@pytest.mark.slow
def test_our_manifest_has_no_finding(own_site):
    """On the broker's base. The test of one base, below, lints an image that has a Gramine."""
    assert own_site.json("image", "lint", build(own_site, "linted")[1]) == {"findings": []}


def test_sgx_loader_gets_as_far_as_the_device_in_the_jail(author, tmp_path):
    """The device here is /dev/null, so the first request to the driver is where this must fail."""
    installed = gramine()
    if BEST_JAIL != "bubblewrap":
        pytest.skip("bubblewrap does not work here")
    _, folder = build(author, "loaded")
    author.cli("image", "sign", folder, "--key", "key.pem")
    image = LocalImage(folder, read_folder(folder))
    with ExitStack() as cleanup:
        aesm = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        aesm.bind(str(tmp_path / "aesm.socket"))
        backend = Sgx.of(installed, Path("/dev/null"), tmp_path / "aesm.socket")
        program = backend.program(image, (folder / "agent.sig").read_bytes(), cleanup)
        jail = Jail.prepare(JailKind.BUBBLEWRAP)
        try:
            cell = cleanup.enter_context(Cell(jail, program, image.manifest.limits))
            said = cell.stdout.read().decode() + cell.launch_errors()
        except OSError as error:  # it had already ended
            said = str(error)
    assert "Allocation of EPC memory failed: No such device" in said


def test_enclave_asks_gramines_attestation_files_for_its_quote(tmp_path, monkeypatch):
    """Two pipes stand in for them. As in Gramine, report data counts once its file is closed."""
    monkeypatch.setattr(link, "ATTESTATION", str(tmp_path))
    for name in ("user_report_data", "quote"):
        os.mkfifo(tmp_path / name)
    ours, theirs = (it.makefile("rwb") for it in socket.socketpair())
    enclave = threading.Thread(target=link.Link, args=[theirs, theirs], daemon=True)
    enclave.start()

    read_frame(ours).expect(Kind.HELLO)
    write_frame(ours, Frame(Kind.CHALLENGE, nonce := os.urandom(32)))
    report_data, quote = (tmp_path / "user_report_data").read_bytes(), os.urandom(8192)
    (tmp_path / "quote").write_bytes(quote)
    evidence = handshake.Evidence.decode(read_frame(ours).expect(Kind.EVIDENCE))
    assert evidence.quote == quote
    assert report_data == handshake.report_data(nonce, evidence.kem_key, evidence.signing_key)
    write_frame(
        ours,
        Frame(
            Kind.OFFER, handshake.make_offer(nonce, evidence, link.Ed25519PrivateKey.generate())[0]
        ),
    )
    enclave.join()


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    """A stand-in for Gramine's package, whose glibc dies outside Gramine as the real one does."""
    top = tmp_path_factory.mktemp("gramine")
    (folder := top / "runtime/glibc").mkdir(parents=True)
    libraries = Libraries(Path(sys.executable).resolve())
    for name in glibc.LIBRARIES:
        libraries.add(name)
    for name, path in {**libraries.found, libraries.linker.name: libraries.linker}.items():
        if name in glibc.LIBRARIES or name == libraries.linker.name:
            content = path.read_bytes()
            # Each `syscall` and the `cmp` after it become `jmp *%gs:24`, which is as long.
            system_call, jump = bytes.fromhex("0f05483d00f0ffff"), bytes.fromhex("65ff242518000000")
            (folder / name).write_bytes(content.replace(system_call, jump))
            (folder / name).chmod(0o755)
    (top / "sgx").mkdir()
    (top / "libsysdb.so").write_text("a LibOS")
    shutil.copy(shared("vectors/mrenclave/loader.elf"), top / "sgx/libpal.so")
    (top / "gramine-direct").write_text(f'echo "Gramine 1.9 "\nLIBPAL_PATH={top}/direct/libpal.so')
    (top / "gramine-direct").chmod(0o755)
    linker = folder / libraries.linker.name
    assert subprocess.run([linker, "--library-path", folder, "/bin/ls"]).returncode == -SIGSEGV
    return top


@pytest.mark.slow
def test_one_base_builds_and_runs_natively_and_gives_gramine_its_own_glibc(own_site, packaged):
    site = own_site
    site.env["PATH"] = f"{packaged}:{site.env['PATH']}"
    site.cli("base", "use", site.json("base", "make")["digest"])
    assert site.start("--backend", "process").run("return 1", site.granted()).result == 1

    site.cli("agent", "export", pinned(site.scripted()), "exported", "--image")
    assert site.json("image", "lint", site.folder / "exported") == {"findings": []}
    image = read_folder(site.folder / "exported")
    mounts = {mount["path"]: mount.get("uri") for mount in image.document["fs"]["mounts"]}
    linker = Path(image.document["libos"]["entrypoint"])
    inside = site.folder / "exported" / mounts[str(linker.parent)].removeprefix("file:")
    assert (inside / linker.name).read_bytes() == stripped(next(packaged.rglob("ld-linux*")))
    assert glibc.runs_only_in_gramine((inside / "libc.so.6").read_bytes())


@pytest.mark.each_backend
def test_enclave_has_gramines_glibc(site):
    if site.backend == "process" or not gramine().glibc:
        pytest.skip("this needs a Gramine that has its own glibc")
    code = "import os; return os.confstr('CS_GNU_LIBC_VERSION')"
    version = glibc.version((gramine().glibc / "libc.so.6").read_bytes())
    assert site.run(code, site.granted()).result == f"glibc {version}"


def test_base_that_has_only_gramines_glibc_says_how_to_mend_it(packaged, tmp_path):
    blobs = Blobs(tmp_path)
    libc = blobs.put((packaged / "runtime/glibc/libc.so.6").read_bytes())
    base = Base("3.11.7", "x86_64", "2.40", "1.9", {}, Layer({"lib/libc.so.6": libc}), format=1)
    with fails("UNSUPPORTED", "only Gramine's glibc") as caught:
        JailedCompiler(Jail(JailKind.NONE, None), base, blobs)
    assert "strongroom base follow" in caught.value.hint


@pytest.mark.parametrize("kind", [JailKind.NONE, JailKind.BUBBLEWRAP])
def test_base_whose_interpreter_cannot_start_is_blamed_and_the_store_is_not(tmp_path, kind):
    if kind == JailKind.BUBBLEWRAP and not shutil.which("bwrap"):
        pytest.skip("this needs bubblewrap")
    blobs = Blobs(tmp_path)
    base = Base("3.11.7", "x86_64", "2.40", None, {}, Layer({"readme": blobs.put(b"only this")}))
    with fails("UNSUPPORTED", "interpreter stopped while unpacking a wheel"):
        list(JailedCompiler(Jail(kind, None), base, blobs).run(zipped({}), "a wheel"))


def test_library_built_for_a_later_glibc_than_gramines_is_named(packaged, tmp_path):
    shutil.copy(packaged / "runtime/glibc/libdl.so.2", tmp_path)  # with only the oldest versions
    with fails("UNSUPPORTED", "/bin/ls needs GLIBC_.*Gramine's glibc"):
        glibc.require_new_enough(tmp_path, [Path("/bin/ls")])
    glibc.require_new_enough(packaged / "runtime/glibc", [Path("/bin/ls")])


def test_sgx_worker_refuses_a_noexec_device(packaged, tmp_path):
    """In a namespace of its own, where a file on a noexec mount stands in for the device."""
    script = f"""
        mount -t tmpfs -o noexec none {tmp_path} && touch {tmp_path}/sgx &&
        exec {sys.executable} -c '
from strongroom_host.worker import backends
backends.DEVICE = backends.AESM = "{tmp_path}/sgx"
backends.prepare("sgx", backends.JailKind.BUBBLEWRAP)'
    """
    if BEST_JAIL != "bubblewrap":
        pytest.skip("namespaces do not work here")
    env = os.environ | {"PATH": f"{packaged}:{os.environ['PATH']}"}
    argv = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script]
    assert "mounted noexec" in subprocess.run(argv, env=env, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_no_backend_falls_back_to_a_weaker_one(own_site):
    assert "trusts only a simulated root" in own_site.cli("serve", "--backend", "sgx", code=1).text
    own_site.env["PATH"] = ""
    assert "needs Gramine" in own_site.cli("serve", "--backend", "direct", code=1).text


def test_with_gramine_direct_is_the_default_and_refuses_a_base_without_it(own_site):
    gramine()
    site = own_site
    del site.env["STRONGROOM_BACKEND"]
    made = site.json("base", "make", "--no-gramine")
    assert made["simulation_only"]
    site.cli("base", "use", made["digest"])
    assert site.start().workers()[0].backend == "process"
    data = site.granted()
    site.stop()
    site.cli("base", "use", site.json("base", "make")["digest"])
    assert site.start().workers()[0].backend == "direct"
    with fails("UNSUPPORTED", "no Gramine"):
        site.run("", data)
