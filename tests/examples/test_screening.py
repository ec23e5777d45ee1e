"""examples/screening, with the real model in a real image."""

import json
import runpy
import shutil
import subprocess
import sys

import huggingface_hub
import pytest

from strongroom import Client
from tests import index, outside
from tests.shared import CHECKOUT, downloaded_wheels, lacking
from tests.site import fails

pytestmark = pytest.mark.slow

EXAMPLE, MODEL = CHECKOUT / "examples/screening", CHECKOUT / ".venv/models"
INPUTS = {"payees": "payees", "watchlist": "watchlist"}


@pytest.fixture(scope="module")
def add(site):
    """Adds a copy of the example, after `change` has been at it."""
    if not (MODEL / "model.onnx").exists():
        lacking("`make test-slow` has not fetched the model")
    for name in INPUTS:
        site.dataset((EXAMPLE / f"sample/{name}.csv").read_bytes(), name)

    def add(change=lambda _: None):
        left_out = shutil.ignore_patterns("*.lock", "model")
        folder = shutil.copytree(EXAMPLE / "agent", site.folder / "agent", ignore=left_out)
        shutil.copytree(MODEL, folder / "model")
        change(folder)
        added = site.json("agent", "add", folder)
        shutil.rmtree(folder)
        return f"screen@{added['mrenclave']}"

    with index.serving(downloaded_wheels()) as wheels:
        site.env["UV_DEFAULT_INDEX"] = wheels.url
        yield add


@pytest.fixture(scope="module")
def reviewed(site, add):
    return grant(site, add())


def grant(site, agent, **terms):
    for name in INPUTS:
        site.grant(name, agent, **terms)
    return agent


def screen(site, agent, **task):
    with Client(home=site.home) as client:
        return client.run(agent, inputs=INPUTS, task=task).result


def test_figures_in_the_readme_are_what_it_gives(site, reviewed):
    result = screen(site, reviewed, threshold=0.6)
    assert (result["screened"], result["unscreened_lines"]) == (96, {it: [] for it in INPUTS})
    found = {it["payee"]: (it["listed"], it["lines"]) for it in result["matches"]}
    assert found["MOONBEAM CHEESE MINING LIMITED"] == ("Moonbeam Cheese Mining Ltd", [2])
    (saved := site.folder / "result.json").write_text(json.dumps(result))
    table = subprocess.check_output([sys.executable, EXAMPLE / "evaluate.py", saved], text=True)
    assert table.count("\n") == 4
    assert table in (EXAMPLE / "README.md").read_text()


def test_caller_cannot_lower_the_threshold_to_list_every_payee(site, reviewed):
    with fails("AGENT_FAILED", "threshold must be from 0.6"):
        screen(site, reviewed, threshold=0)


def test_one_changed_bit_of_the_model_is_another_measurement_and_gets_no_key(site, add, reviewed):
    def flip(folder):
        weights = bytearray((folder / "model/model.onnx").read_bytes())
        weights[len(weights) // 2] ^= 1
        (folder / "model/model.onnx").write_bytes(weights)

    changed = add(flip)
    assert changed != reviewed
    with fails("POLICY_REFUSED"):
        screen(site, changed)
    assert add() == reviewed


def test_its_grant_lets_no_call_out_even_if_the_code_tries(site, add, command):
    with outside.serving() as server:
        command("destination", "add", "lookup", server.url, site=site)
        command("destination", "allow", "lookup", site=site)
        calling = f"""
def main(ctx):
    import urllib.error, urllib.request
    try:
        return urllib.request.urlopen("{server.url}/names").status
    except urllib.error.HTTPError as refusal:
        return refusal.code
"""

        def append(folder):
            with (folder / "screen/__init__.py").open("a") as source:
                source.write(calling)

        agent = grant(site, add(append))
        assert (screen(site, agent), server.seen) == (403, [])
        grant(site, agent, destinations=["lookup"])
        assert (screen(site, agent), len(server.seen)) == (200, 1)


def test_download_that_is_not_the_pinned_model_is_not_kept(tmp_path, monkeypatch):
    def download(repository, name, local_dir):
        (path := tmp_path / local_dir / "download").write_bytes(b"another model")
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(SystemExit, match="has the SHA-256"):
        runpy.run_path(EXAMPLE / "fetch_model.py")["fetch"](tmp_path)
    assert not list(tmp_path.iterdir())
