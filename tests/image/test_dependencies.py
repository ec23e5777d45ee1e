"""Locking, fetching and installing, against an index on loopback."""

import hashlib
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from strongroom._agents import agent_versions, source_files
from tests.index import Index, pin, serving, wheel
from tests.site import fails, project, unique, write_files

pytestmark = pytest.mark.slow

VERSIONS = "import left, right\ndef main(ctx): return [left.VERSION, right.VERSION]"
FIRST = [wheel("left", requires=["right"]), wheel("right")]
NEWER = [wheel("right", "2.0")]


@pytest.fixture
def index(site, tmp_path):
    with serving(FIRST) as index:
        before = site.env
        site.env = before | {"UV_DEFAULT_INDEX": index.url, "UV_CACHE_DIR": str(tmp_path / "cache")}
        yield index
        site.env = before


@pytest.fixture
def added_and_run(site, do):
    def add_and_run(folder):
        name = do("agent", "add", folder, "--json")["name"]
        site.grant("", name)
        return site.run("", {}, name).result

    return add_and_run


def upload(site, folder, *wheels, lock=None):
    """As a client that does not check what it sends."""
    write_files(folder, {"requirements.lock": pin("any", *wheels) if lock is None else lock})
    source = source_files.select(folder)
    source.files |= {
        f".wheels/{it}": write_files(folder.parent, {it: data}) / it for it, data in wheels
    }
    with site.connect() as broker:
        return agent_versions.add_agent(broker, source)


def test_dependencies_are_locked_by_hash_and_stay_locked(site, do, added_and_run, index, tmp_path):
    folder = project(tmp_path / "a", VERSIONS, dependencies=["left"])
    assert "Locked the dependencies" in do("agent", "add", folder).text
    lock = (folder / "requirements.lock").read_text()
    assert hashlib.sha256(FIRST[1][1]).hexdigest() in lock
    assert "127.0.0.1" not in lock

    index.files |= dict([*NEWER, wheel("third")])
    index.requests.clear()
    assert added_and_run(folder) == ["1.0", "1.0"]
    assert index.requests == []
    site.env["UV_NO_CACHE"] = "1"
    assert added_and_run(project(folder, VERSIONS, dependencies=["left", "third"])) == [
        "1.0",
        "1.0",
    ]
    (folder / "requirements.lock").unlink()
    assert added_and_run(folder) == ["1.0", "2.0"]


def test_uv_lock_is_honoured_and_a_stale_one_is_named(site, do, added_and_run, index, tmp_path):
    folder = project(
        tmp_path / "a", VERSIONS, "locked", dependencies=["left", "windows; os_name == 'nt'"]
    )
    index.files |= dict([wheel("windows")])
    subprocess.run([find_uv_bin(), "lock", "-q"], cwd=folder, env=site.env, check=True)
    index.files |= dict(NEWER)
    assert added_and_run(folder) == ["1.0", "1.0"]
    assert not (folder / "requirements.lock").exists()
    assert do("agent", "list", "--package", "windows", "--json") == {"agents": []}
    project(folder, VERSIONS, "locked", dependencies=["left", "right>=2"])
    assert "does not satisfy" in do("agent", "add", folder, code=2).text


@pytest.mark.parametrize("hashed", [True, False])
def test_requirements_txt_is_honoured_as_powershell_saves_it(
    added_and_run, index, tmp_path, hashed
):
    index.files |= dict(NEWER)
    text = pin("left==1.0", FIRST[0]) + pin("right==1.0", FIRST[1]) if hashed else "left\nright<2\n"
    files = {"requirements.txt": text.replace("\n", "\r\n").encode("utf-16")}
    assert added_and_run(project(tmp_path / "a", VERSIONS, files=files)) == ["1.0", "1.0"]


@pytest.mark.parametrize(("lies", "code"), [(True, 3), (False, 2)])
def test_wheel_that_is_not_the_locked_one_is_refused(do, index, tmp_path, lies, code):
    name = unique("lib").replace("-", "_")
    (file, genuine), (_, other) = wheel(name), wheel(name, files={"evil.py": ""})
    index.files[file] = genuine if lies else other
    index.swapped[file] = other
    folder = project(
        tmp_path / "a", files={"requirements.txt": pin(f"{name}==1.0", (file, genuine))}
    )
    said = do("agent", "add", folder, code=code).text
    assert "SHA-256" in said or "hash" in said


@pytest.mark.parametrize(
    "start",
    [b"Content-Length: 900\r\n\r\nPK", b"Transfer-Encoding: chunked\r\n\r\n384\r\nPK"],
    ids=["sized", "chunked"],
)
def test_download_that_is_cut_short_is_not_a_changed_wheel(do, index, tmp_path, monkeypatch, start):
    def cut_short(handler):
        if "urllib" not in handler.headers["User-Agent"]:  # uv, which reads the metadata
            return whole(handler)
        return handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)

    whole, name = Index.do_GET, unique("lib").replace("-", "_")
    index.files |= dict([wheel(name)])
    monkeypatch.setattr(Index, "do_GET", cut_short)
    said = do("agent", "add", project(tmp_path / "a", dependencies=[name]), code=2).text
    assert "cannot be fetched: the download was cut short" in said


def test_the_wheel_is_the_bases_and_not_this_systems(do, added_and_run, index, tmp_path):
    machine = do("base", "list", "--json")["bases"][0]["machine"]
    tags = [
        "win_amd64",
        "macosx_11_0_arm64",
        f"manylinux_2_99_{machine}",
        f"manylinux2014_{machine}",
        "any",
    ]
    index.files |= dict(
        wheel("multi", files={"multi.py": f"TAG = {it!r}"}, tag=f"py3-none-{it}") for it in tags
    )
    folder = project(
        tmp_path / "a", "import multi\ndef main(ctx): return multi.TAG", dependencies=["multi"]
    )
    assert added_and_run(folder) == tags[3]


def test_package_with_no_wheel_is_refused_and_never_built(do, index, tmp_path):
    index.files["sourceonly-1.0.tar.gz"] = b"never fetched"
    said = do("agent", "add", project(tmp_path / "a", dependencies=["sourceonly"]), code=2).text
    assert "no usable wheels" in said
    assert not any(".tar.gz" in it for it in index.requests)


@pytest.mark.parametrize("how", ["url", "named", "netrc", "requirements", "pip"])
def test_private_index_whose_password_stays_out_of_the_image(
    site, added_and_run, tmp_path, how, monkeypatch
):
    name = unique("lib").replace("-", "_")
    with serving([wheel(name)], login="team:s3cret") as index:
        secret_url, options = index.url.replace("//", "//team:s3cret@"), {"dependencies": [name]}
        write_files(tmp_path, {"netrc": "machine 127.0.0.1 login team password s3cret\n"})
        env = {
            "url": {"UV_DEFAULT_INDEX": secret_url},
            "pip": {"PIP_INDEX_URL": secret_url},
            "named": {"UV_INDEX_OUR_BANK_USERNAME": "team", "UV_INDEX_OUR_BANK_PASSWORD": "s3cret"},
            "netrc": {"UV_DEFAULT_INDEX": index.url, "NETRC": str(tmp_path / "netrc")},
            "requirements": {"TOKEN": "s3cret"},
        }[how]
        if how == "named":
            options["uv"] = {"index": [{"name": "our-bank", "url": index.url, "default": True}]}
        if how == "requirements":
            line = f"--index-url {secret_url.replace('s3cret', '${TOKEN}')}\n{name}\n"
            options = {"files": {"requirements.txt": line}}
        monkeypatch.setattr(site, "env", site.env | env)
        folder = project(tmp_path / "a", f"import {name}\ndef main(ctx): return 1", **options)
        assert added_and_run(folder) == 1
    assert not any(b"s3cret" in it.read_bytes() for it in folder.iterdir())


@pytest.mark.parametrize(
    ("file", "login"),
    [("requirements.txt", "team:s3cret"), ("requirements.txt", "s3cret"), ("more.txt", "s3cret:")],
)
def test_password_written_in_the_project_is_refused(do, tmp_path, file, login):
    files = {"requirements.txt": "-r more.txt"} | {file: f"-i http://{login}@127.0.0.1:1/\nleft\n"}
    said = do("agent", "add", project(tmp_path, files=files), code=2).text
    assert "password in a URL" in said
    assert "s3cret" not in said


def test_local_folder_and_local_wheel(do, added_and_run, index, tmp_path):
    shared = {
        "pyproject.toml": '[project]\nname = "Shared"\nversion = "3"\ndependencies = ["right"]\n',
        "src/shared/__init__.py": "from right import VERSION",
        ".env": "SECRET=1",
    }
    file, data = wheel("vendored", "7")
    write_files(tmp_path / "shared", shared)
    sources = {"shared": {"path": "../shared"}, "vendored": {"path": file}}
    source = "import shared, vendored\ndef main(ctx): return [shared.VERSION, vendored.VERSION]"
    options = {
        "dependencies": ["shared", "vendored"],
        "uv": {"sources": sources},
        "files": {file: data},
    }
    folder = project(tmp_path / "a", source, "uses-local", **options)
    assert added_and_run(folder) == ["1.0", "7"]
    (tmp_path / "shared/src/shared/__init__.py").write_text("VERSION = 'edited'")
    assert added_and_run(folder) == ["edited", "7"]
    exported = do("agent", "export", "uses-local", tmp_path / "review", "--json")["files"]
    assert [it for it in exported if "shared" in it] == [
        ".local/shared/pyproject.toml",
        ".local/shared/src/shared/__init__.py",
    ]
    assert do("image", "verify", "uses-local", "--json")["verified"]
    assert [
        it["package_version"]
        for it in do("agent", "list", "--package", "SHARED", "--json")["agents"]
    ] == ["3", "3"]


def test_installing_runs_nothing_and_packages_behave_as_if_unpacked(site, tmp_path):
    files = {
        "pkg/__init__.py": "def f():\n    return 1\n",
        "pkg/table.txt": "data",
        "pkg/sub/__init__.py": "# only code",
        "pkg/old.py": "print 'not Python 3'",
        "pkg/__pycache__/__init__.cpython-311.pyc": "unreviewed",
        "hook.pth": "# a comment\nimport os; os._exit(9)\ninner\n../../../../app",
        "inner/by_path.py": "",
        "colorsys.py": "1 / 0",
        "pkg-1.0.data/data/share/rates.txt": "7",
        "sitecustomize.py": "import os; os._exit(9)",
        "pkg-1.0.data/purelib/beside.py": "",
        "pkg-1.0.data/scripts/tool": "",
    }
    source = """
        import importlib.metadata, importlib.resources, inspect, os, pkgutil, sysconfig
        import beside, by_path, colorsys, pkg
        def main(ctx):
            sub = importlib.resources.files("pkg.sub")
            assert sub.is_dir() and not (sub / "other").exists() and not [*sub.glob("*.txt")]
            return [
                {it.name: it.read_text("ascii") for it in sub.iterdir() if it.is_file()},
                inspect.getsource(pkg.f), importlib.metadata.version("pkg"),
                (importlib.resources.files("pkg") / "table.txt").read_text(),
                [it.name for it in pkgutil.iter_modules(pkg.__path__)],
                os.listdir(pkg.__path__[0]),
                open(os.path.join(pkg.__path__[0], "sub", "..", "table.txt")).read(),
                open(os.path.join(sysconfig.get_path("data"), "share/rates.txt")).read(),
                os.path.dirname(beside.__file__) == sysconfig.get_path("purelib"),
                sorted(os.listdir.__wrapped__(pkg.__path__[0])),  # as native code sees it
            ]
    """
    usual = [
        {"__init__.py": "# only code"},
        "def f():\n    return 1\n",
        "1.0",
        "data",
        ["old", "sub"],
        ["__init__.py", "old.py", "sub", "table.txt"],
        *("data", "7", True),
    ]
    for unpacked, listed in (([], ["sub"]), (["pkg"], ["__init__.py", "old.py", "sub"])):
        added = upload(
            site, project(tmp_path / "a", source, unpacked=unpacked), wheel("pkg", files=files)
        )
        assert added.warnings == ["hook.pth: code in .pth files is not run"]
        site.grant("", added.agent_version)
        assert site.run("", {}, added.agent_version).result == [*usual, [*listed, "table.txt"]]


def test_library_that_a_wheel_needs_and_nothing_has_is_named(site, tmp_path):
    native = Path("/bin/true").read_bytes()
    files = {"odd/__init__.py": "", "odd/part.so": native.replace(b"libc.so.6\0", b"libq.so.6\0")}
    files["odd/damaged.so"] = native[:100]
    folder = project(tmp_path, "def main(ctx): pass")
    (warning,) = upload(site, folder, wheel("odd", files=files)).warnings
    assert warning.startswith("odd needs 'libq.so.6', which neither the base nor a wheel has")


def link():
    info = zipfile.ZipInfo("link")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


def claiming(size):
    """A small file whose directory declares a huge member."""
    name, data = wheel("bad", files={"big": "x"})
    at = data.rindex(b"PK\x01\x02") + 24
    return name, data[:at] + size.to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize(
    ("wheels", "said"),
    [
        ([wheel("bad", files={"../lib/libc.so.6": ""})], "is not a valid file path"),
        ([wheel("bad", files={"/etc/x": ""})], "is not a valid file path"),
        ([wheel("bad", files={"a\tb.py": ""})], "is not a valid file path"),
        ([wheel("bad", files={link(): "/etc/passwd"})], "is a link"),
        ([claiming(2**32 - 2)], "unpacks to over"),
        ([("bad-1.0-py3-none-any.whl", b"not a zip")], "cannot be unpacked"),
        ([wheel("bad", files={"a.py": "", "bad-1.0.data/purelib/a.py": "x"})], "twice"),
        ([wheel("a", files={"x.py": "1"}), wheel("b", files={"x.py": "2"})], "both install"),
        ([wheel("a", files={"x": "1"}), wheel("b", files={"x/y": "2"})], "file and a folder"),
        ([wheel("bad", tag="cp311-cp311-win_amd64")], "does not fit"),
        ([wheel("cryptography", "1.0")], "runtime has already loaded"),
    ],
    ids=range(11),
)
def test_broker_refuses_a_bad_wheel(site, tmp_path, wheels, said):
    with fails("INVALID_ARGUMENT", said):
        upload(site, project(tmp_path / "a"), *wheels)


def test_broker_refuses_a_wheel_that_the_lock_does_not_name(site, tmp_path):
    with fails("INVALID_ARGUMENT", "not in the agent's lock"):
        upload(site, project(tmp_path / "a"), wheel("left"), lock=pin("left", wheel("left", "2")))


def test_after_a_change_only_that_file_is_sent(site, tmp_path, monkeypatch):
    big, sent = wheel("big", files={"big.bin": bytes(range(256)) * 8000}), []
    folder = project(tmp_path / "a", name="again")
    upload(site, folder, big)
    parts = agent_versions._parts
    monkeypatch.setattr(
        agent_versions, "_parts", lambda files: (sent.append(it) or it for it in parts(files))
    )
    upload(site, project(folder, "def main(ctx): return 'changed'", "again"), big)
    assert [it.file for it in sent if it.file] == ["agent.py"]


def test_build_warns_with_file_and_line(do, tmp_path):
    source = """\
        import os, multiprocessing.pool
        from subprocess import run as sh
        import concurrent.futures as cf
        def main(ctx, frame=None):
            os.system("x"), frame.eval("fine"), os.getcwd()
            exec(ctx.task)
            cf.ProcessPoolExecutor(), cf.ThreadPoolExecutor()
            from concurrent.futures.process import ProcessPoolExecutor as Pool
            import runpy
            Pool(), os.execve(), os.posix_spawnp(), os.spawnlp(), runpy.run_path()
    """
    files = {"lib/broken.py": "\ndef (", "queue.py": ""}
    warnings = do("agent", "add", project(tmp_path, source, files=files), "--json")["warnings"]
    assert [" ".join(it.split()[:3]) for it in warnings] == [
        "agent.py:1: multiprocessing cannot",
        "agent.py:2: subprocess cannot",
        "agent.py:5: os.system cannot",
        "agent.py:6: exec runs",
        "agent.py:7: concurrent.futures.ProcessPoolExecutor cannot",
        "agent.py:10: concurrent.futures.process.ProcessPoolExecutor cannot",
        "agent.py:10: os.execve cannot",
        "agent.py:10: os.posix_spawnp cannot",
        "agent.py:10: os.spawnlp cannot",
        "agent.py:10: runpy.run_path can",
        "lib/broken.py:2: it cannot",
        "queue.py: it hides",
    ]
