"""What the released commit built and granted still works after an upgrade."""

import json
import subprocess

import pytest

from strongroom import Client
from tests.site import COMMAND, Site, eventually, project

pytestmark = [pytest.mark.slow, pytest.mark.each_backend]


def test_released_image_runs_under_its_grant(upgraded):
    site, agent = upgraded.site, upgraded.agent
    assert json.loads((site.home / "broker/images" / agent["base"]).read_text())["format"] == 1
    with Client(home=site.home) as client:
        run = client.run(f"aml@{agent['mrenclave']}", inputs={"data": "ledger"})
        stream = client.stream(f"aml@{agent['mrenclave']}", inputs={"data": "ledger"})
        assert ([*stream], stream.wait().result) == ([], upgraded.result)
    assert run.result == upgraded.result


def test_released_image_is_reproduced_bit_for_bit(upgraded):
    site, agent = upgraded.site, upgraded.agent
    verified = site.json("image", "verify", f"aml@{agent['mrenclave']}")
    assert (verified["mrenclave"], verified["base"]) == (agent["mrenclave"], agent["base"])


def test_upgrade_reaches_new_agents_and_one_command_moves_old_ones(upgraded, command):
    site, old = upgraded.site, upgraded.agent

    def do(*arguments):
        return command(*arguments, "--json", site=site)

    current, released = do("base", "list")["bases"][:2]
    assert (released["digest"], released["stale"], current["stale"]) == (old["base"], True, False)
    assert current["gramine"] == released["gramine"]
    assert site.agent().base == current["digest"]
    assert do("image", "build", project(site.folder / "local"))["base"] == current["digest"]
    made = [entry["base"] for entry in site.log() if entry["kind"] == "base.made"]
    assert made == [current["digest"]]
    assert do("status")["stale_bases"] == [{"digest": old["base"], "agents": ["aml"]}]
    assert f"{old['base'][:16]} is stale" in command("status", site=site).text
    assert f"{old['base'][:16]} (stale)" in command("agent", "list", site=site).text

    (rebuild,) = do("agent", "rebuild", "--stale")["rebuilds"]
    assert (rebuild["new_version"]["base"], rebuild["grants_requested"]) == (current["digest"], 1)
    assert do("status")["stale_bases"] == []
    with Client(home=site.home) as client:
        assert client.run("aml", inputs={"data": "ledger"}).mrenclave == old["mrenclave"]
        do("requests", "approve", "--base-only")
        run = client.run("aml", inputs={"data": "ledger"})
    assert (run.mrenclave, run.result) == (rebuild["new_version"]["mrenclave"], upgraded.result)
    original, copy = do("policy", "show", "ledger")["grants"]
    expected = original["cedar"].replace(old["mrenclave"], run.mrenclave)
    assert copy["cedar"] == expected.replace(original["id"], copy["id"])


def test_base_that_the_operator_chose_stays_with_a_warning(upgraded, command):
    site, old = upgraded.site, upgraded.agent

    def restart_after(*arguments):
        site.stop()
        command("base", *arguments, site=site)
        site.start("--no-worker")
        folder = project(site.folder / "another", "def main(ctx): pass")
        return command("agent", "add", folder, "--json", site=site)

    added = restart_after("use", old["base"][:12])
    assert (added["base"], added["stale"]) == (old["base"], True)
    assert "strongroom base follow" in added["warnings"][0]
    refusal = command("agent", "rebuild", added["name"], site=site, code=1).text
    assert "strongroom base follow" in refusal

    added = restart_after("follow")
    assert (added["base"] != old["base"], added["stale"], added["warnings"]) == (True, False, [])
    assert site.output.count("Making a base") == 1


def test_run_that_was_cut_short_after_its_child_ended_gets_an_ending(released_site, tmp_path):
    old = released_site(tmp_path, "process")
    waits = "import time\ndef main(ctx):\n    ctx.call_agent('child', {})\n    time.sleep(60)"
    try:
        old.start().dataset(name="ledger")
        old.grant("ledger", old.agent(waits, name="lead"), delegate=True)
        old.grant("ledger", old.agent("def main(ctx): return 1", name="child"), derived=True)
        argv = [*COMMAND, "run", "lead", "--input", "data=ledger"]
        with subprocess.Popen(argv, env=old.env, stderr=subprocess.DEVNULL):
            eventually(lambda: any(entry["kind"] == "run.succeeded" for entry in old.log()), 30)
            old.process.kill()
    finally:
        old.stop()

    old.configure(follow_upgrades=False)  # as no new base is needed
    try:
        (site := Site(tmp_path, "process")).start("--no-worker").cli("log", "verify")
        (last,) = (entry for entry in site.log() if entry["kind"] == "run.failed")
        assert (last["reason"], last["children"]["runs"]) == ("INTERRUPTED", 1)
    finally:
        site.stop()
