"""Projects of Poetry, PDM, Conda and Pipenv, and pylock.toml: what the client gathers for them."""

import hashlib
import os
import re
import subprocess
import zipfile

import pytest
import tomli_w
from uv import find_uv_bin

from strongroom._agents import agent_versions, source_files
from strongroom._agents.project import gather as gather_project
from strongroom_proto import limits, poetry
from strongroom_proto.v1.agent_pb2 import Base
from tests.index import serving, wheel
from tests.site import fails, project, write_files

SHARED = {"cffi": "2.0", "cryptography": "51.0"}
BASE = Base(python="3.11.2", machine="x86_64", glibc="2.36", packages=SHARED)
WHEELS = dict(
    [
        *(wheel("right", version) for version in ("1.0", "1.5", "2.0", "3.0")),
        wheel("left", requires=["right", "speed; extra == 'fast'"]),
        wheel("strict", requires=["right>1", "speed"]),
        *map(wheel, ("speed", "linter", "cryptography")),
    ]
)


@pytest.fixture(scope="module")
def index():
    with serving(WHEELS) as index:
        yield index


@pytest.fixture
def gather(index, tmp_path, tmp_path_factory, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "uv-of-tool-locks"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "no-config"))
    return lambda files: gather_project(
        write_files(tmp_path / "a", files), lambda: BASE, tmp_path / "wheels"
    )


def wheels_of(source):
    wheels = (path for path in source.files if path.startswith(".wheels/"))
    return " ".join(sorted(path.removeprefix(".wheels/").partition("-py3")[0] for path in wheels))


def standard(*dependencies, **tool):
    table = {"name": "a", "version": "1", "dependencies": dependencies}
    return {"pyproject.toml": tomli_w.dumps({"project": table, "tool": tool})}


def with_poetry(more=None, **dependencies):
    table = {"name": "a", "version": "1", "dependencies": {"python": "^3.9"} | dependencies}
    return {"pyproject.toml": tomli_w.dumps({"tool": {"poetry": table | (more or {})}})}


def entry(release, wheels=WHEELS, **fields):
    """A package as poetry.lock and pdm.lock both write it."""
    (name, version), file = release.split("-"), f"{release}-py3-none-any.whl"
    files = [{"file": file, "hash": f"sha256:{hashlib.sha256(wheels[file]).hexdigest()}"}]
    return {"name": name, "version": version, "files": files} | fields


def lock(tool, *entries, **metadata):
    packages = [entry(given) if isinstance(given, str) else given for given in entries]
    return {f"{tool}.lock": tomli_w.dumps({"package": packages, "metadata": metadata})}


def pylock(*releases, name="pylock.toml", **fields):
    """Its wheels lie beside it."""
    packages, files = [], {}
    for package in (entry(given) if isinstance(given, str) else given for given in releases):
        (file,) = package.pop("files")
        files[file["file"]] = WHEELS[file["file"]]
        hashes = dict([file["hash"].split(":")])
        packages.append(package | {"wheels": [{"path": file["file"], "hashes": hashes}]})
    document = {"lock-version": "1.0", "created-by": "test", "packages": packages} | fields
    return files | {name: tomli_w.dumps(document)}


@pytest.mark.parametrize(
    ("constraint", "ranges"),
    [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.2.3", ">=0.2.3,<0.3"),
        ("^0.0.3", ">=0.0.3,<0.0.4"),
        ("^0.0", ">=0.0,<0.1"),
        ("~1.2.3", ">=1.2.3,<1.3"),
        ("~1", ">=1,<2"),
        ("1.2.*", "==1.2.*"),
        (">= 1.2 <2, !=1.5", ">=1.2,<2,!=1.5"),
        ("1.0 || ~=2.1", "==1.0|~=2.1"),
        ("*", ""),
    ],
)
def test_poetry_constraint_becomes_standard_ranges(constraint, ranges):
    assert "|".join(poetry.ranges_of(constraint)) == ranges


RULES = with_poetry({"name": "rules", "extras": {"x": ["speed"]}}, speed={"optional": True})
BY_PYTHON = [{"version": "1.0", "python": "3.11"}, {"version": "2.0", "python": "^3.12"}]
HONOURED = {
    "caret": (with_poetry(right="^1.0"), "right-1.5"),
    "choice of ranges": (with_poetry(right="~1.0 || ^2 || ^4"), "right-2.0"),
    "range for each Python": (with_poetry(right=BY_PYTHON), "right-1.0"),
    "extras": (with_poetry(left={"extras": ["fast"]}), "left-1.0 right-3.0 speed-1.0"),
    "optional, other system and group": (
        with_poetry(
            {"group": {"dev": {"dependencies": {"linter": "*"}}}},
            right="2.0",
            left={"version": "*", "optional": True},
            speed={"version": "*", "platform": "win32"},
        ),
        "right-2.0",
    ),
    "Poetry narrows [project]": (
        standard("right", poetry={"dependencies": {"right": "<2"}}),
        "right-1.5",
    ),
    "local folder and wheel": (
        with_poetry(rules={"path": "../b", "extras": ["x"]}, c={"path": wheel("c")[0]})
        | {"../b/pyproject.toml": RULES["pyproject.toml"]}
        | dict([wheel("c")]),
        "c-1.0 speed-1.0",
    ),
    "poetry.lock": (
        standard("left") | lock("poetry", "left-1.0", "right-1.0", "linter-1.0"),
        "left-1.0 right-1.0",
    ),
    "poetry.lock with markers": (
        standard("right")
        | lock(
            "poetry",
            entry("right-1.0", markers={"main": 'python_version < "3.12"'}),
            entry("right-2.0", markers='python_version >= "3.12"'),
        ),
        "right-1.0",
    ),
    "poetry.lock without markers": (
        standard("left")
        | lock(
            "poetry", entry("left-1.0", dependencies={"right": BY_PYTHON}), "right-1.0", "right-2.0"
        ),
        "left-1.0 right-1.0",
    ),
    "pdm.lock": (
        standard("left[fast]")
        | lock("pdm", "left-1.0", entry("left-1.0", extras=["fast"]), "right-1.5", "speed-1.0"),
        "left-1.0 right-1.5 speed-1.0",
    ),
    "PDM's overrides and exclusions": (
        standard("strict", pdm={"resolution": {"overrides": {"right": "1"}, "excludes": ["speed"]}})
        | lock("pdm", "strict-1.0", "right-1.0"),
        "right-1.0 strict-1.0",
    ),
    "pylock.toml": (
        standard()
        | pylock(
            entry("right-1.0", marker="'main' in dependency_groups"),
            entry("linter-1.0", marker="'dev' in dependency_groups"),
            **{"default-groups": ["main"]},
        )
        | pylock("right-2.0", name="pylock.other.toml"),
        "right-1.0",
    ),
    "one named pylock": (
        standard("right") | pylock("right-1.5", name="pylock.x.toml"),
        "right-1.5",
    ),
    "locks that agree": (
        standard("right") | lock("poetry", "right-1.0") | pylock("right-1.0"),
        "right-1.0",
    ),
    "Conda has only Python": (standard() | {"environment.yml": "dependencies: [python=3.11]"}, ""),
    "tools for developers": (standard() | {"requirements-dev.txt": "linter"}, ""),
}


@pytest.mark.parametrize(("files", "expected"), HONOURED.values(), ids=HONOURED)
def test_project_gets_the_wheels_that_its_tool_would_install(gather, files, expected):
    assert wheels_of(gather(files)) == expected


NEWER_PYTHON = {"python-versions": "^3.12"}
REFUSED = [
    (standard("right>1") | lock("poetry", "right-1.0"), "right>1 is needed, and the lock has 1.0"),
    (standard("left") | lock("pdm", "left-1.0"), "pdm.lock is out of date: right is needed"),
    (standard("right>1") | pylock("right-1.0"), "pylock.toml is out of date: right>1"),
    (standard("left[fast]") | pylock("left-1.0", "right-1.0"), "speed is needed"),
    (standard("right") | lock("poetry", entry("right-1.0", files=[])), "hash that is in poetry"),
    (standard("right") | lock("poetry", **NEWER_PYTHON), "and the base has 3.11.2"),
    (standard() | pylock(**{"requires-python": ">=3.12"}), "does not suit the base"),
    (standard("right") | lock("pdm", lock_version="9.0"), "newer than Strongroom knows"),
    (standard("right") | {"poetry.lock": "<<<<<<< HEAD"}, "poetry.lock cannot be read"),
    (standard("right") | {"pdm.lock": "a = " + "[" * 9999}, "pdm.lock cannot be read"),
    (standard("right") | {"uv.lock": "a = " + "[" * 9999}, "was made from, cannot be read"),
    (standard("right") | {"pylock.toml": "packages = 1"}, "pylock.toml cannot be read"),
    (standard() | pylock(name="pylock.a.toml") | pylock(name="pylock.b.toml"), "unclear which"),
    (
        standard("right") | lock("poetry", "right-1.0") | lock("pdm", "right-2.0"),
        "poetry.lock has right 1.0, and pdm.lock has 2.0",
    ),
    (standard("cryptography<2"), "cryptography==51.0 comes from the base"),
    (standard("cryptography") | lock("pdm", "cryptography-1.0"), "base has cryptography 51.0"),
    (with_poetry(right="about 2"), "[tool.poetry] of"),
    (with_poetry(right={"git": "http://127.0.0.1:1/r"}), "right comes from a repository"),
    (with_poetry(right={"source": "ours"}), "from the source 'ours'"),
    (standard(pdm={"source": [{"name": "x", "password": "s"}]}), "would go into the image"),
    (standard() | {"environment.yml": "dependencies:\n- pip: [six]"}, "only in environment.yml"),
    (standard() | {"conda-lock.yml": "package: [{name: a, version: 1}]"}, "only in conda-lock"),
    (standard() | {"Pipfile": "[packages]\nsix = '*'"}, "only in Pipfile"),
    (standard() | {"setup.py": "setup(install_requires=['six'])"}, "only in setup.py"),
    (standard() | {"setup.cfg": "[options]\ninstall_requires =\n  six"}, "only in setup.cfg"),
    (standard() | {"requirements/base.txt": "six"}, "only in requirements/base.txt"),
    (
        standard("right") | {"environment.yml": "dependencies: ['forge::right=1.5=py_0']"},
        "environment.yml asks for right==1.5.*, but the agent would get 3.0",
    ),
    (
        standard("right") | {"Pipfile.lock": '{"default": {"right": {"version": "==1.0"}}}'},
        "Pipfile.lock asks for right==1.0",
    ),
]


@pytest.mark.parametrize(("files", "said"), REFUSED, ids=[said for _, said in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name(gather, files, said):
    with fails("INVALID_ARGUMENT", re.escape(said)):
        gather(files)


def test_packages_that_only_conda_lists_are_named(gather):
    source = gather(standard("right") | {"environment.yml": "dependencies: [right>=2, jupyter]"})
    assert "from environment.yml, so the agent does not have jupyter." in source.notes[-1]


def test_changes_reach_the_agent_although_earlier_answers_are_kept(gather):
    assert wheels_of(gather(with_poetry(right="^1"))) == "right-1.5"
    assert wheels_of(gather(with_poetry(right="^2"))) == "right-2.0"
    source = gather(with_poetry(right="*") | lock("poetry", "right-1.0", "speed-1.0"))
    assert wheels_of(source) == "right-1.0"
    assert "requirements.lock" not in source.files
    assert wheels_of(gather(with_poetry(speed="*"))) == "speed-1.0"


def test_pylock_that_uv_exports_is_followed_unless_its_own_lock_disagrees(gather, tmp_path):
    folder = write_files(tmp_path / "a", standard("left", "right<2"))
    subprocess.run([find_uv_bin(), "export", "-q", "-o", "pylock.toml"], cwd=folder, check=True)
    (folder / "uv.lock").unlink()
    assert wheels_of(gather(standard("left"))) == "left-1.0 right-1.5"
    subprocess.run([find_uv_bin(), "lock", "-q"], cwd=folder, check=True)
    with fails("INVALID_ARGUMENT", "uv.lock has right 3.0, and pylock.toml has 1.5"):
        gather({})


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("kind", ["primary", "explicit", "pdm"])
def test_private_source_wins_over_the_usual_index(gather, monkeypatch, kind, locked):
    ours = dict([wheel("right", files={"ours.py": ""})])
    monkeypatch.setenv("POETRY_HTTP_BASIC_OUR_BANK_USERNAME", "team")
    monkeypatch.setenv("POETRY_HTTP_BASIC_OUR_BANK_PASSWORD", "s3:cr@t")
    monkeypatch.setenv("TOKEN", "s3:cr@t")
    with serving(ours, login="team:s3:cr@t") as private:
        source = {"name": "our-bank", "url": private.url}
        if kind == "pdm":
            login = {"username": "team", "password": "${TOKEN}"}
            files = standard("right", pdm={"source": [source | login]})
        else:
            right = {"source": "our-bank"} if kind == "explicit" else "*"
            files = with_poetry({"source": [source | {"priority": kind}]}, right=right)
        tool = "pdm" if kind == "pdm" else "poetry"
        found = gather(files | (lock(tool, entry("right-1.0", ours)) if locked else {})).files
    assert "ours.py" in zipfile.ZipFile(found.pop(f".wheels/{next(iter(ours))}")).namelist()
    assert not any(b"s3%3A" in path.read_bytes() for path in found.values())


def test_broker_builds_from_poetry_lock_and_refuses_an_upload_without_its_wheels(
    site, gather, tmp_path
):
    files = with_poetry(right="^1") | lock("poetry", "right-1.0")
    files["pyproject.toml"] += '[tool.strongroom]\nentrypoint = "agent:main"\n'
    project(tmp_path / "a", "import right\ndef main(ctx): return right.VERSION")
    source = gather(files)
    with site.connect() as broker:
        agent_versions.add_agent(broker, source)
    site.grant("", "a")
    assert site.run("", {}, "a").result == "1.0"
    with fails("INVALID_ARGUMENT", "'right>=1,<2'"), site.connect() as broker:
        agent_versions.add_agent(broker, source_files.select(tmp_path / "a"))


def test_too_many_installed_files_are_refused_with_the_largest_packages():
    paths = {f"site/{number}": "big" for number in range(limits.MAX_INSTALLED_FILES)}
    limits.check_installed(paths)
    said = "200,001 files, and the limit is 200,000. The largest packages are 'big' (200,000), 'x'"
    with fails("TOO_LARGE", re.escape(said)):
        limits.check_installed(paths | {"site/x.py": "x"})
