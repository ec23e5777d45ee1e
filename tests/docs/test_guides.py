"""The guides and the examples in other languages, followed as they are written."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

from tests.docs.pages import blocks, tutorial_agent
from tests.docs.walkthrough import follow_page
from tests.shared import CHECKOUT, lacking, program
from tests.site import write_files

pytestmark = pytest.mark.slow
# The first needs hardware, and the others have tests of their own.
APART = "run-on-sgx.md", "deploy-a-cluster.md", "train-and-score.md"
GUIDES = sorted(it.name for it in CHECKOUT.glob("docs/guides/*.md") if it.name not in APART)


def with_programs(*names):
    folders = [str(Path(path).parent) for path in (sys.executable, *map(program, names))]
    return {"PATH": os.pathsep.join([*folders, os.environ["PATH"]]), "no_proxy": "*"}


@pytest.mark.parametrize("guide", GUIDES)
def test_guide(guide, tmp_path):
    said = follow_page(f"docs/guides/{guide}", tmp_path, env=with_programs("age", "jq", "curl"))
    assert said.count("-- ended with") > 5


def test_guide_to_a_cluster(tmp_path, postgres, s3):
    page = "docs/guides/deploy-a-cluster.md"
    shown = dict(blocks((CHECKOUT / page).read_text()))["toml"].removeprefix("# stores.toml\n")
    database = postgres.new_database()
    stores = {"database": postgres.settings(database), "s3": s3.settings(database)}
    follow_page(page, tmp_path, swap={shown: tomli_w.dumps(stores)})
    assert s3.names(database)


def test_node_example(tmp_path):
    if not (modules := CHECKOUT / ".venv/node/node_modules").exists():
        lacking("`make test-slow` has not installed the example's packages")
    instead = f"cp examples/node/*.js* . && ln -s {modules} ."  # tests fetch nothing
    env = with_programs("node") | {"PROTOS": str(CHECKOUT / "proto")}
    said = follow_page("examples/node/README.md", tmp_path, swap={"npm ci": instead}, env=env)
    assert "SIMULATED" in said


def test_grpcurl_example(own_site, tmp_path):
    write_files(tmp_path, tutorial_agent())
    (tmp_path / "ledger.csv").write_text("payee,value\nacme,120\nglobex,900\n")
    [(_, script)] = blocks((CHECKOUT / "examples/grpcurl/README.md").read_text())
    script = script.replace("127.0.0.1:7443", own_site.start().address)
    env = own_site.env | with_programs("grpcurl", "age", "jq")
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=env, capture_output=True
    )
    assert done.stdout.endswith(b'{"large":1}'), done.stderr
