"""Which packages a project's own requirements and locks put into its image."""

import subprocess

import pytest
from uv import find_uv_bin

from strongroom._images.manifests import downloader
from strongroom_host.image.manifest import Manifest
from tests.index import pin, serving, wheel
from tests.site import project, write_files

pytestmark = pytest.mark.slow

LEFT, RIGHT, NEWER = wheel("left", requires=["right"]), wheel("right"), wheel("right", "2.0")
DYNAMIC = """
[project]
name = "dynamic"
dynamic = ["dependencies"]
[tool.strongroom]
entrypoint = "agent:main"
"""


@pytest.fixture(scope="module", autouse=True)
def index(site):
    with serving([LEFT, RIGHT, NEWER]) as index:
        site.env["UV_DEFAULT_INDEX"] = index.url
        yield index


@pytest.fixture
def shipped(site, do):
    def wheels_in_image(folder):
        added = do("agent", "add", folder, "--json")
        with site.connect() as broker:
            image = Manifest(downloader(broker)(added["image"]), downloader(broker))
            return [it.partition("-py3")[0] for it in image.description["wheels"]]

    return wheels_in_image


@pytest.fixture
def refusal(do):
    return lambda folder: do("agent", "add", folder, code=2).text


def test_dynamic_dependencies_follow_a_change_in_an_included_file(shipped, tmp_path):
    files = {
        "requirements.txt": "# --hash, one day\r-r more/base.txt\r",
        "more/base.txt": "right\n--constraint=pins.txt\n-r ../requirements.txt",
        "more/pins.txt": "right<2",
        "pyproject.toml": DYNAMIC,
    }
    assert shipped(project(tmp_path, files=files)) == ["right-1.0"]
    assert shipped(write_files(tmp_path, {"more/pins.txt": "right>1"})) == ["right-2.0"]


def test_hashes_in_an_included_file_are_honoured(shipped, refusal, tmp_path):
    files = {"requirements.txt": "-r prod.txt", "prod.txt": pin("right==1.0 \\\n", RIGHT)}
    assert shipped(project(tmp_path, files=files)) == ["right-1.0"]
    assert "hash" in refusal(write_files(tmp_path, {"prod.txt": pin("right==1.0", NEWER)}))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "-r missing.txt"}, "not a file"),
        ({"requirements.txt": "right\n-c c.txt", "c.txt": pin("right==1.0", RIGHT)}, "with -r"),
        ({"requirements.txt": "./old", "old/setup.py": ""}, "never runs setup.py"),
        ({"pyproject.toml": DYNAMIC}, "`dynamic`"),
        (
            {"requirements.txt": "-r a", "a": pin("right==1.0", RIGHT), "requirements.lock": "x"},
            "Delete one",
        ),
        ({"requirements.txt": pin("left==1.0", LEFT)}, "No Linux wheel of right"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(refusal, tmp_path, files, said):
    assert said in refusal(project(tmp_path, files=files))


def uv_lock(site, folder):
    subprocess.run([find_uv_bin(), "lock", "-q"], cwd=folder, env=site.env, check=True)


def test_uv_lock_is_refused_once_any_local_package_asks_for_something_else(
    site, shipped, refusal, tmp_path
):
    rules = '[project]\nname = "rules"\nversion = "1"\ndependencies = []\n'
    rules += '[project.optional-dependencies]\nA_b = ["left"]\nall = ["rules[a-b]"]\n'
    write_files(tmp_path, {"rules/pyproject.toml": rules})
    asked = ["Rules>=1", "right <2, >=1.0; python_version >= '3.8'"]
    folder = project(
        tmp_path / "a", dependencies=asked, uv={"sources": {"rules": {"path": "../rules"}}}
    )
    uv_lock(site, folder)
    assert shipped(folder) == ["right-1.0"]
    for name, old, new in [
        ("a", '"Rules>=1",', ""),
        ("a", "Rules", "rules[all]"),
        ("a", "../rules", "../other"),
        ("rules", "[]", '["left"]'),
    ]:
        text = (path := tmp_path / name / "pyproject.toml").read_text()
        path.write_text(text.replace(old, new))
        assert f"does not satisfy {path}" in refusal(folder)
        path.write_text(text)


def test_member_of_a_uv_workspace_takes_its_own_part_of_the_lock(site, shipped, refusal, tmp_path):
    top = '[tool.uv.workspace]\nmembers = ["agents/*"]\n'
    write_files(tmp_path, {"pyproject.toml": f"{top}[tool.uv.sources]\nb.workspace = true\n"})
    first = project(tmp_path / "agents/a", dependencies=["b"])
    project(tmp_path / "agents/b", name="b", dependencies=["right"])
    other = project(tmp_path / "agents/c", dependencies=["left", "right<2"])
    uv_lock(site, tmp_path)
    assert shipped(first) == ["right-1.0"]
    assert shipped(other) == ["left-1.0", "right-1.0"]
    assert "uv lock" in refusal(project(tmp_path / "agents/new", dependencies=["right"]))


@pytest.mark.parametrize("changed", ["a", "rules"])
def test_lock_that_was_fetched_before_is_refused_once_an_extra_needs_more(
    index, shipped, refusal, tmp_path, changed
):
    index.files |= dict([core := wheel("core", requires=["right; extra == 'more'"])])
    rules = '[project]\nname = "rules"\nversion = "1"\ndependencies = ["core"]\n'
    write_files(tmp_path, {"rules/pyproject.toml": rules})
    lock = {"requirements.lock": "../rules\n" + pin("core==1.0", core)}
    folder = project(tmp_path / "a", dependencies=["core"], files=lock)
    assert shipped(folder) == ["core-1.0"]
    path = tmp_path / changed / "pyproject.toml"
    path.write_text(path.read_text().replace('"core"', '"core[more]"'))
    assert "No Linux wheel of right" in refusal(folder)


def test_local_wheel_that_was_rebuilt_is_not_taken_from_the_cache(shipped, do, tmp_path):
    name, built = wheel("own")
    files = {name: built, "requirements.txt": f"./{name}\n"}
    folder = project(tmp_path / "a", files=files)
    assert shipped(folder) == ["own-1.0"]
    (folder / name).write_bytes(built[:-2] + b"\1\0!")  # now with a comment, as a ZIP may have
    assert "does not have the SHA-256" in do("agent", "add", folder, code=3).text
