"""A broker that the released commit made and filled, and that today's code then serves."""

import io
import os
import shutil
import subprocess
import tarfile
from functools import cache
from types import SimpleNamespace

import pytest

from tests.index import serving, wheel
from tests.shared import CHECKOUT, gramine
from tests.site import Site, free_port, project, write_files

RELEASE = "4ee9467"
PACKAGE_FOLDERS = ("attestation", "cli", "client", "enclave", "host", "manifests", "proto", "tower")

AGENT = """
import left, rules

def main(ctx):
    return [left.word(), rules.LIMIT, ctx.path("data").read_text()]
"""
RESULT = ["beside", 500, "a,b\n"]
# Later builders treat several of these files differently, which an old image must not notice.
WHEEL_FILES = {
    "left/__init__.py": (
        "from importlib.resources import files\n\n"
        "def word():\n    return files('left').joinpath('word.txt').read_text()\n"
    ),
    "left/word.txt": "beside",
    "left/parts/__init__.py": "",
    "left-1.0.data/data/share/left/table.csv": "a,b\n",
    "left-1.0.data/purelib/left_extra.py": "",
    "left-1.0.dist-info/entry_points.txt": "[left.plugins]\nword = left:word\n",
}
LOCAL_PACKAGE = {
    "pyproject.toml": (
        '[project]\nname = "rules"\nversion = "2.0"\n'
        '[project.entry-points."left.plugins"]\nlimit = "rules:LIMIT"\n'
    ),
    "src/rules/__init__.py": "LIMIT = 500\n",
}


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """The PYTHONPATH under which this interpreter runs the released commit."""
    argv = ["git", "-C", CHECKOUT, "archive", RELEASE, *PACKAGE_FOLDERS]
    archive = shutil.which("git") and subprocess.run(argv, capture_output=True).stdout
    if not archive:
        pytest.skip(f"This checkout's history does not have the released commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    return os.pathsep.join(str(folder / name) for name in PACKAGE_FOLDERS)


def gramine_without_its_glibc(folder):
    """Returns a folder for PATH. The release cannot build with Gramine's patched glibc."""
    installed = gramine()
    (folder / "bin").mkdir(parents=True)
    for name in ("libsysdb.so", "direct", "sgx"):
        (folder / name).symlink_to(installed.folder / name)
    launcher = folder / "bin/gramine-direct"
    version = f'echo "Gramine {installed.version} (without its glibc)"'
    launcher.write_text(f"#!/bin/sh\nLIBPAL_PATH={folder}/direct/libpal.so\n{version}\n")
    launcher.chmod(0o755)
    return folder / "bin"


@pytest.fixture(scope="session")
def released_site(released_source, tmp_path_factory):
    """Gives a site that runs the release. Its `init` takes seconds, so each is a copy of one."""
    top = tmp_path_factory.mktemp("released-init")

    @cache
    def initialised(backend):
        (first := Site(top / backend, backend)).folder.mkdir()
        first.env["PYTHONPATH"] = released_source
        if backend != "process":
            launchers = gramine_without_its_glibc(first.folder / "gramine")
            first.env["PATH"] = f"{launchers}{os.pathsep}{first.env['PATH']}"
        first.cli("init", "--simulation", "--no-gramine" if backend == "process" else "--gramine")
        return first

    def make(folder, backend):
        first, site = initialised(backend), Site(folder, backend)
        site.env |= {name: first.env[name] for name in ("PYTHONPATH", "PATH")}
        shutil.copytree(first.home, site.home)
        site.address = f"127.0.0.1:{free_port()}"
        site.configure(listen=site.address)
        site.take_profiles(first)
        return site

    return make


@pytest.fixture(scope="module")
def upgraded(released_site, tmp_path_factory, backend):
    """`site` runs today's code. `agent` was built and granted on `ledger` by the release."""
    if backend == "sgx":
        pytest.skip("The release cannot build with the glibc that Gramine's packages have")
    old = released_site(folder := tmp_path_factory.mktemp("upgraded"), backend)
    write_files(folder / "rules", LOCAL_PACKAGE)
    write_files(folder, {"ledger.csv": "a,b\n"})
    project(
        folder / "aml",
        AGENT,
        "aml",
        files={"notes.txt": "A data file."},
        dependencies=["left", "rules"],
        uv={"sources": {"rules": {"path": "../rules"}}},
        env={"TZ": "Europe/Paris"},
    )
    try:
        old.start("--no-worker")
        with serving([wheel("left", files=WHEEL_FILES)]) as index:
            old.env["UV_DEFAULT_INDEX"] = index.url
            agent = old.json("agent", "add", "aml")
        old.cli("dataset", "add", "ledger", "ledger.csv")
        old.cli("grant", "ledger", "--agent", "aml")
    finally:
        old.stop()

    site = Site(folder, backend)
    try:
        yield SimpleNamespace(site=site.start(), agent=agent, result=RESULT)
    finally:
        site.stop()
