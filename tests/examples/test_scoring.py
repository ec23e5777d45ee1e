"""examples/scoring, by the commands in its README."""

import csv
import shlex
import shutil
import subprocess

import pytest

from tests import index
from tests.docs.pages import blocks
from tests.shared import CHECKOUT, downloaded_wheels, shared

pytestmark = [pytest.mark.slow, pytest.mark.each_backend]

EXAMPLE = CHECKOUT / "examples/scoring"


def column(path, key, value):
    with path.open(newline="") as file:
        return {row[key]: row[value] for row in csv.DictReader(file)}


def smallest_transfers(path):
    with path.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: -float(row["value"]))
    return {
        row[end]: float(row["value"]) for row in rows for end in ("sourceNodeId", "targetNodeId")
    }


def test_model_from_one_run_ranks_unseen_accounts_in_another(site, command, monkeypatch):
    monkeypatch.chdir(site.folder)
    for name in ("transactions.csv", "nodes.csv"):
        shutil.copyfile(shared(f"data/amlsim/{name}"), site.folder / name)
    # A copy, since `agent add` writes a lock beside the source.
    shutil.copytree(EXAMPLE, site.folder / "example", ignore=shutil.ignore_patterns("*.lock"))
    readme, runs = (EXAMPLE / "README.md").read_text(), []
    script = "".join(body for language, body in blocks(readme) if language == "sh")
    with index.serving(downloaded_wheels()) as wheels:
        site.env["UV_DEFAULT_INDEX"] = wheels.url
        for line in script.replace("$EXAMPLE", "example").splitlines():
            program, *arguments = shlex.split(line)
            if program != "strongroom":
                subprocess.run(line, shell=True, cwd=site.folder, check=True)
                continue
            if arguments[:2] == ["agent", "add"]:  # which needs the site's own settings for uv
                site.cli(*arguments)
            else:
                command(*arguments, site=site)
            runs += [arguments] * (arguments[0] == "run")

    fraud = column(site.folder / "nodes.csv", "nodeid", "isFraud")
    labelled = column(site.folder / "labels.csv", "nodeid", "isFraud")
    ranked = column(site.folder / "scores.csv", "account", "score")
    unseen = [account for account in ranked if account not in labelled]
    planted = sum(fraud[account] == "1" for account in unseen)
    smallest = smallest_transfers(site.folder / "transactions.csv")
    by_rule = sorted(unseen, key=lambda account: (smallest[account], account))
    for method, ranking in ("The model", unseen), ("An account's smallest transfer", by_rule):
        found = sum(fraud[account] == "1" for account in ranking[:planted])
        assert f"| {method} | {found} of {planted} |" in readme
    assert f"| Chance | {round(planted * planted / len(unseen))} of {planted} |" in readme

    command("revoke", "labels", "--agent", "risk", site=site)
    assert "dataset 'labels' refuses" in command(*runs[-1], code=3, site=site).text
