import json
import os
import subprocess
import sys

import pytest

from tests.outside import script, serving
from tests.site import BEST_JAIL, Site, project

pytestmark = [pytest.mark.each_backend, pytest.mark.slow]


@pytest.fixture(scope="module")
def laptop(tmp_path_factory, backend):
    if backend == "sgx":
        pytest.skip("`dev` always simulates")
    laptop = Site(tmp_path_factory.mktemp("laptop"), backend)
    laptop.cli("new", "screen")
    return laptop


def test_new_project_passes_its_own_test_and_runs(laptop):
    done = subprocess.run(
        [sys.executable, "-m", "unittest"], cwd=laptop.folder / "screen", capture_output=True
    )
    assert (done.returncode, b"Ran 2 tests" in done.stderr) == (0, True)
    run = laptop.json(
        "dev", "screen", "--input", "ledger=screen/sample/ledger.csv", "--task", '{"over": 500}'
    )
    assert (run["result"], run["simulated"], run["backend"]) == ({"large": 2}, True, laptop.backend)
    assert sorted(os.listdir(laptop.home)) == ["images"]
    assert "already has files" in laptop.cli("new", "screen", code=2).text


def test_dev_shows_prints_and_tracebacks(laptop):
    laptop.cli("new", "broken")
    source = "def main(ctx):\n    print(ctx.files('ledger'))\n    ctx.emit('Halfway!')\n"
    source += "    return {}['missing']\n"
    (laptop.folder / "broken/agent.py").write_text(source)
    said = laptop.cli("dev", "broken", "--input", "ledger=broken/sample", code=1).text
    assert "['ledger/ledger.csv']\nTraceback" in said.partition("Halfway!")[2]
    assert "return {}['missing']" in said
    assert "[project] dependencies" not in said
    (laptop.folder / "broken/agent.py").write_text("import no_such_package\n" + source)
    assert "[project] dependencies" in laptop.cli("dev", "broken", code=1).text
    assert (
        "needs the path of a file"
        in laptop.cli("dev", "broken", "--input", "ledger=nothing", code=2).text
    )


def test_doctor_launches_an_enclave_and_verifies_its_quote(laptop):
    report = laptop.json("doctor", "--jail", BEST_JAIL)
    assert (report["ready"], report["simulated"]) == (True, True)
    assert (
        f"under {laptop.backend}, and its simulated quote verifies"
        in report["checks"][-1]["detail"]
    )


def test_doctor_gives_a_remedy_for_each_failure(laptop):
    if os.path.exists("/dev/sgx_enclave"):
        pytest.skip("this machine has an SGX device")
    bare = Site(laptop.folder)
    bare.env["PATH"] = ""
    checks = bare.json("doctor", "--backend", "sgx", code=1)["checks"]
    failed = {it["check"]: it["remedy"] for it in checks if it["status"] == "failed"}
    assert failed.keys() >= {"driver", "device", "AESM", "Gramine", "namespaces"}
    assert all(failed.values())


def test_dev_calls_what_it_is_allowed_with_a_key_from_the_environment(laptop, tmp_path):
    site = laptop
    site.env["MY_KEY"] = "from-the-environment"
    with serving() as server:
        code = script(f'return [call("{server.url}" + it)[0] for it in ("/v1/ok", "/v2")]')
        options = "--allow", f"{server.url}/v1", "--header", "X-Key: {secret:MY_KEY}"
        done = site.json(
            "dev", project(tmp_path / "a"), "--task", json.dumps({"code": code}), *options
        )
    assert done["result"] == [200, 403]
    assert [it.headers["x-key"] for it in server.seen] == ["from-the-environment"]


def test_input_that_is_given_twice_is_refused(laptop, tmp_path):
    twice = "--input", f"ledger={tmp_path}", "--input", f"ledger={tmp_path}/a"
    assert "given twice" in laptop.cli("dev", project(tmp_path / "a"), *twice, code=2).text
