"""What .gitignore files keep out of an image. Git itself is the reference."""

import os
import random
import subprocess

import pytest

from strongroom._agents import source_files
from tests.forks import COMMAND
from tests.shared import program
from tests.site import fails, project, write_files

OWN = {"agent.py", "pyproject.toml"}
FOLDERS = "", "data/", "data/raw/", "a/", "a/data/", "a/b/", "a/b/data/", "x.csv.d/"
NAMES = "x.csv", "keep.csv", "raw.txt", "r1", "c d", "#n", "!n", "é", "end "
PATTERNS = r"""
    * ** *.csv keep.csv /keep.csv /* /*/ */ **/ data data/ /data /data/ data/* data/** data/**/
    data/raw **/data **/data/ **/data/*.csv a/**/x.csv a/**/data a/* a/*/ a/b b/ */x.csv */*/x.csv
    raw* r? r[0-9] r[!0-9] r[^a] r[[:digit:]] [[:alpha:]]1 r[ ? ?? é \#n #n \!n c\ d
    a/***/x.csv **.csv x.csv/ ./x.csv data//x.csv / x.csv\ **/** X.CSV
""".replace("\\ d", "\\_d").split()
PATTERNS = [pattern.replace("_", " ") for pattern in PATTERNS] + ["r1  ", "end\\ ", "end ", " r1"]


def git(folder, *arguments):
    env = {"HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1", "PATH": os.environ["PATH"]}
    return subprocess.check_output([program("git"), *arguments], cwd=folder, env=env).decode()


def test_selection_is_what_git_would_track(tmp_path):
    data = {folder + name: "" for folder in FOLDERS for name in NAMES}
    agent = project(tmp_path / "team/agent", files=data, include=["agent.py"])
    git(tmp_path, "init", "-q")
    places = [tmp_path, agent.parent, *(agent / folder for folder in FOLDERS[:6])]
    chance, outcomes = random.Random(0), set()
    for _ in range(150):
        rules = {}
        for place in places:
            lines = chance.choices(PATTERNS, k=chance.choice([0, 0, 1, 2, 4]))
            rules[place] = ["!" * (chance.random() < 0.45) + line for line in lines]
            (place / ".gitignore").write_text(chance.choice(["\n", "\r\n"]).join(rules[place]))
        tracked = git(agent, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        chosen = source_files.select(agent).files.keys() - OWN
        assert chosen == data.keys() & tracked, rules
        outcomes.add(frozenset(chosen))
    assert len(outcomes) > 50


def test_parents_count_up_to_the_repositorys_root_and_a_machines_own_excludes_never(tmp_path):
    files = dict.fromkeys(["above", "root", "own", "sub/nested", "sub/kept"], "")
    agent = project(tmp_path / "repo/agent", files=files | {"sub/.gitignore": "nested"})
    write_files(tmp_path, {".gitignore": "above", "repo/.gitignore": b"# caf\xe9\nroot"})
    assert source_files.select(agent).ignored == ["sub/nested"]
    write_files(tmp_path, {"repo/.git/info/exclude": "own"})
    assert source_files.select(agent).ignored == ["root", "sub/nested"]
    write_files(agent, {".git": "gitdir: a worktree's or a submodule's"})
    assert source_files.select(agent).ignored == ["sub/nested"]


def test_only_include_brings_back_a_hidden_or_an_ignored_file(tmp_path):
    files = {".gitignore": "!.token\nmodels/", ".token": "", "models/a.onnx": "", "models/b": ""}
    agent = project(tmp_path, files=files, include=["*.onnx"])
    assert source_files.select(agent).files.keys() == {*OWN, "models/a.onnx"}


def test_project_in_an_ignored_folder_must_say_what_goes_in(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/"})
    with fails("INVALID_ARGUMENT", "gitignore ignores all of"):
        source_files.select(project(agent := tmp_path / "scratch/agent", files={"rows.csv": ""}))
    assert source_files.select(project(agent, include=["*.py"])).files.keys() == OWN


@pytest.mark.parametrize("pattern", ["[[:punct:]]", "[z-a]"])
def test_pattern_that_cannot_be_followed_is_refused_and_not_skipped(tmp_path, pattern):
    with fails("INVALID_ARGUMENT", "gitignore has a pattern"):
        source_files.select(project(tmp_path, files={".gitignore": pattern}))


@pytest.mark.parametrize(
    ("command", "closed", "mode", "include", "code"),
    [
        ("agent", "prompts", 0o100, [], 2),
        ("agent", "db", 0o100, ["*.py"], 2),
        ("agent", "db", 0o000, [], 0),
        ("agent", ".cache", 0o000, [], 0),
        ("dataset", "prompts", 0o100, [], 2),
    ],
)
def test_unreadable_folder_is_refused_unless_it_would_be_left_out(
    site, tmp_path, command, closed, mode, include, code
):
    files = {".gitignore": "db/", f"{closed}/a.py": ""}
    folder = project(tmp_path, files=files, include=include)
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    argv = [*powerless, *COMMAND, command, "add", *["closed"] * (command == "dataset"), folder]
    (folder / closed).chmod(mode)
    done = subprocess.run(argv, env=site.env, capture_output=True, text=True)
    (folder / closed).chmod(0o700)
    assert done.returncode == code, done.stderr
    assert (f"{closed} cannot be used: Permission denied" in done.stderr) == bool(code)
