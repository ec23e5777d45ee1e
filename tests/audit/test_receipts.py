"""Receipts of honest brokers verify. Changed ones, and those of a broker that lies, do not."""

import base64
import copy
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pyrage
import pytest

from strongroom import Client
from strongroom_attestation.dcap import pki
from strongroom_attestation.policy import rules, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_proto.errors import StrongroomError
from tests.audit.forging import forged
from tests.meddler import Meddler
from tests.site import SCRIPT_AGENT, fails, pinned
from tests.spoils import REPORT, World


def receipt_of(site, receipt_id, profile=None):
    with Client(profile, home=site.home) as client:
        return client.receipt(receipt_id)


def test_receipt_verifies_offline_and_says_first_that_it_is_simulated(verify, story, site):
    lines = verify().out.splitlines()
    assert lines[0].startswith("SIMULATED")
    assert Trust.read(story.trust.read_bytes()).fingerprint in lines[1]
    found = verify(story.receipt, "--disclosure", story.disclosure, "--json")
    assert (found["id"], found["outcome"], found["valid_now"]) == (story.id, "succeeded", None)
    assert found["mrenclave"] == site.scripted().mrenclave
    assert [said.partition(" permits ")[2] for said in found["not_reopened"]] == [SCANNED]
    sealed = ["sealed broker", "stewards"] * bool(site.stewards)
    steps = ["log", "root", *sealed, "quote", "binding", "statement", "task", "result"]
    assert [it["check"] for it in found["proved"]][1:] == [*steps, "policy: run", "policy: result"]
    assert b"return 42" not in story.receipt.read_bytes()
    assert "Hardware was required" in verify(story.receipt, "--require-hardware", code=3).text


def test_ordinary_brokers_receipt_is_not_sealed(verify, do, story, site):
    if site.stewards:
        pytest.skip("It is about an ordinary broker.")
    fields = ["type", "format", "id", "checkpoint", "entries", "cited"]
    assert list(receipt := json.loads(story.receipt.read_text())) == fields
    assert receipt["format"] == 1
    found = verify(story.receipt, "--json")
    assert (found["sealed"], found["broker"], found["stewards_word"]) == (False, None, [])
    assert found["brokers_word"][0].startswith("the times")
    assert "sealed broker was required" in verify(story.receipt, "--require-sealed", code=3).text


def test_verify_asks_for_a_disclosure_only_where_one_would_help(verify, story):
    assert "size and shape, which needs a disclosure" in verify().out
    said = verify(story.receipt, "--disclosure", story.disclosure).out
    assert f"{SCANNED}, which is the broker's word" in said
    assert "needs a disclosure" not in said


def test_verify_loads_neither_grpc_nor_the_host(story):
    argv = [sys.executable, "-X", "importtime", "-m", "strongroom_cli", "verify", story.receipt]
    done = subprocess.run(
        [*argv, "--trust", story.trust], capture_output=True, text=True, check=True
    )
    assert "cedarpy" in done.stderr
    assert not any(name in done.stderr for name in (" grpc", "strongroom_host"))


SCANNED = "what the scanner found"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_receipt_that_was_saved_again_still_verifies(verify, story, encoding):
    text = json.dumps(
        json.loads(story.receipt.read_text()), indent=4, sort_keys=True, ensure_ascii=False
    )
    assert "Valid then: yes" in verify(text.replace("\n", "\r\n").encode(encoding)).out


def spoilings(node):
    """Each way to change, drop or add one field, at any depth, and inside the entries' own JSON."""
    if isinstance(node, dict | list):
        keys = list(node) if isinstance(node, dict) else range(len(node))
        yield node | {"extra": ""} if isinstance(node, dict) else [*node, *(node[-1:] or [""])]
        for key in keys:
            dropped = copy.copy(node)
            del dropped[key]
            yield dropped
            for other in spoilings(node[key]):
                changed = copy.copy(node)
                changed[key] = other
                yield changed
    elif isinstance(node, str) and node.startswith('{"actor"'):
        yield from (json.dumps(it, separators=(",", ":")) for it in spoilings(json.loads(node)))
    elif isinstance(node, str):
        yield from (node + " ", node + "\n", "AB"[node[:1] == "A"] + node[1:], None)
    else:
        yield from ([node + 1, float(node), True] if type(node) is int else [not node])


def count_refused_spoilings(receipt, trust_file):
    trust, count = Trust.read(trust_file.read_bytes()), 0
    verify_receipt(receipt, trust)
    for count, spoiled in enumerate(spoilings(json.loads(receipt)), 1):  # noqa: B007
        with pytest.raises(StrongroomError) as caught:
            verify_receipt(json.dumps(spoiled).encode(), trust)
        assert caught.value.code.exit_code == 3
    return count


def test_no_field_can_be_changed_dropped_or_added(story):
    assert count_refused_spoilings(story.receipt.read_bytes(), story.trust) > 1000


def test_repeated_field_and_added_signature_are_refused(verify, story):
    text = story.receipt.read_text()
    assert "twice" in verify(text.replace("{", '{"id": "run-0",', 1).encode(), code=3).text
    receipt = json.loads(text)
    receipt["checkpoint"] += "\N{EM DASH} witness AAAAAAAA\n"
    assert "added to" in verify(json.dumps(receipt).encode(), code=3).text
    assert "cut short" in verify(text[:-9].encode(), code=2).text


def test_two_valid_receipts_cannot_be_spliced(verify, story, site):
    other = site.run("return 42", story.data).run_id
    first, second = (json.loads(receipt_of(site, it)) for it in (story.id, other))
    assert first["checkpoint"] == second["checkpoint"]
    for cut in range(5):
        entries = first["entries"][:cut] + second["entries"][cut:]
        verify(json.dumps(first | {"entries": entries}).encode(), code=3)
    verify(json.dumps(second).encode(), "--disclosure", story.disclosure, code=3)


def test_trust_file_decides_whose_receipts_pass_and_adds_no_hardware_root(verify, story):
    for field, value, said in [
        ("simulated_root", "", "is not Intel's"),
        ("simulated_root", pki.INTEL_ROOT.hex(), "is not Intel's"),
        (
            "hardware_root",
            json.loads(story.trust.read_text())["simulated_root"],
            "exactly the fields",
        ),
        ("broker_key", "00" * 32, "another broker key"),
    ]:
        Path("t.json").write_text(json.dumps(json.loads(story.trust.read_text()) | {field: value}))
        assert said in verify(trust="t.json", code=3).text


def facts(entry, **changes):
    for decision in entry["decisions"]:
        decision["request"]["context"].update(changes)


def refusing(entry, cite):
    entry["decisions"][0] |= {"policy": cite("// Nothing."), "permitted": False, "by": []}


LIES = {
    "Valid then: yes": lambda it, cite: None,
    "does not decide as": lambda it, cite: it[2]["decisions"][0].update(policy=cite("// Nothing.")),
    "does not decide as entry 4": lambda it, cite: it[4]["decisions"][0].update(policy=cite("//")),
    "do not support its outcome": lambda it, cite: refusing(it[2], cite),
    "from each policy": lambda it, cite: it[2]["decisions"].pop(),
    "Entry 2 lacks": lambda it, cite: it[2].update(decisions=[]),
    "malformed or inconsistent": lambda it, cite: it[2].pop("schema"),
    "on other facts": lambda it, cite: facts(it[2], machine="00" * 16),
    "other facts than": lambda it, cite: it[0].update(actor="id-other"),
    "lacks the decision": lambda it, cite: it[2].update(time="2020-01-01T00:00:00+00:00"),
    "complete sequence": lambda it, cite: it.pop(1),
    "has expired": lambda it, cite: it[1].update(time="2999-01-01T00:00:00+00:00"),
    "CRL": lambda it, cite: it[2].update(collateral=cite(World().collateral.to_json())),
    "not bound": lambda it, cite: it[1].update(nonce="00" * 32),
    "other code": lambda it, cite: it[0].update(mrenclave="00" * 32),
    "(Intel) is trusted": lambda it, cite: it[0].update(root=pki.INTEL_ROOT.hex()),
    "another task": lambda it, cite: it[2].update(task="00" * 32),
    "another inputs": lambda it, cite: it[0]["inputs"].update(more=["ds-other", 1]),
    "does not match this run": lambda it, cite: it[3]["statement"].update(payload="e30="),
}


@pytest.mark.parametrize("said", LIES)
def test_broker_that_signs_a_lie_is_caught(verify, story, site, said):
    receipt = forged(site, story.receipt.read_bytes(), LIES[said])
    assert said in verify(receipt, code=0 if "yes" in said else 3).text


def test_disclosure_of_other_bytes_is_refused(verify, story):
    for part in ("task", "result"):
        given = json.loads(story.disclosure.read_text())
        given["values"][part] = base64.b64encode(b"43").decode()
        Path("d.json").write_text(json.dumps(given))
        assert f"not the {part}" in verify(story.receipt, "--disclosure", "d.json", code=3).text


def test_decision_on_size_is_reopened_only_by_the_result_even_a_sealed_one(verify, do, site):
    data, key = site.granted(max_result_bytes=10), pyrage.x25519.Identity.generate()
    run = (
        "run",
        pinned(site.scripted()),
        "--input",
        f"data={data}",
        "--task",
        '{"code": "return 12345"}',
    )
    do(
        *run,
        "--recipient",
        key.to_public(),
        "--out",
        "sealed",
        "--receipt",
        "r",
        "--disclosure",
        "d",
    )
    Path("result").write_bytes(pyrage.decrypt(Path("sealed").read_bytes(), [key]))
    assert "result of that size" in verify("r", "--disclosure", "d").out
    (said,) = verify("r", "--disclosure", "d", "--result", "result", "--json")["not_reopened"]
    assert said.endswith(SCANNED)
    verify("r", "--disclosure", "d", "--result", "sealed", code=3)


def test_disclosed_result_is_tried_against_its_schema(verify, do, site):
    loose, strict = ('{"type": "integer"' + more + "}" for more in ("", ', "maximum": 9'))
    run = site.run("return 42", site.granted(result_schema=loose))
    do("runs", "receipt", run.run_id, "r", "--disclosure", "d")
    assert "fits 1 that the policies have" in verify("r", "--disclosure", "d").out

    def tightened(entries, cite):
        for entry in entries:
            for decision in entry.get("decisions", ()):
                text = json.loads(run.receipt)["cited"][decision["policy"]]
                for name, stored in rules.schemas([load(text)]).items():
                    text = text.replace(syntax.string(stored), syntax.string(strict))
                    text = text.replace(name, rules.name_of(strict))
                decision["policy"] = cite(text)

    lie = forged(site, run.receipt, tightened)
    assert "result of that size and shape" in verify(lie).out
    assert "does not decide as entry 4" in verify(lie, "--disclosure", "d", code=3).text


@pytest.mark.parametrize(
    ("terms", "code", "outcome", "left"),
    [
        (None, "", "refused", "nothing"),
        ({"machines": ["00" * 16]}, "", "refused", "nothing"),
        ({"max_result_bytes": 1}, "return 123", "refused", "an error code"),
        ({}, "raise ValueError", "failed", "an error code"),
        ({}, "import os; os._exit(1)", "failed", "an error code"),
    ],
)
def test_refusals_and_failures_have_receipts(verify, do, site, terms, code, outcome, left):
    data = site.dataset() if terms is None else site.granted(**terms)
    run = (
        "run",
        pinned(site.scripted()),
        "--input",
        f"data={data}",
        "--task",
        json.dumps({"code": code}),
    )
    do(*run, "--receipt", "r", "--disclosure", "d", code=3 if outcome == "refused" else 1)
    found = verify("r", "--json")
    assert (found["outcome"], found["what_left"][: len(left)]) == (outcome, left)
    assert Path("d").exists() == (left != "nothing")
    if left != "nothing":  # the salt alone would let a withheld result be guessed
        assert list(json.loads(Path("d").read_text())["salts"]) == ["task"]


def test_run_has_a_receipt_only_once_it_ends(verify, do, story, site):
    run_id = site.begin("import time; time.sleep(60)", story.data)
    assert "has not ended" in do("runs", "receipt", run_id, "r", code=2).text
    do("runs", "cancel", run_id)
    assert verify(receipt_of(site, run_id), "--json")["reason"] == "CANCELLED"


@pytest.mark.slow
def test_rejected_quote_is_in_the_receipt(own_site, command):
    own_site.configure(remote_simulated_workers=True)
    data, meddler = own_site.start("--no-worker").granted(), Meddler(own_site)
    with meddler.working(report={"svn": 9}), fails("ATTESTATION_REFUSED") as caught:
        own_site.run("", data)
    Path("r").write_bytes(receipt := receipt_of(own_site, caught.value.run_id))
    command("trust", "export", "t", site=own_site)
    assert "no quote was verified" in command("verify", "r", "--trust", "t").out
    assert json.loads(json.loads(receipt)["entries"][1]["entry"])["quote"]


def test_receipt_is_for_its_caller_its_datas_owners_and_auditors(verify, site):
    caller, owner, auditor, *others = (
        site.identity(it).name for it in ["caller", "owner", "auditor", "caller", "owner"]
    )
    site.grant(data := site.dataset(profile=owner), site.scripted(), owner, caller=caller)
    run = site.run("", data, profile=caller)
    assert verify(run.receipt, "--json")["caller"] == caller
    assert receipt_of(site, run.run_id, owner) == receipt_of(site, run.run_id, auditor)
    for other in others:
        with fails("NOT_FOUND"):
            receipt_of(site, run.run_id, other)


def test_key_releases_reads_and_refused_calls_have_receipts_too(verify, do, site, story):
    world = World(site.vendor())
    world.certify((1,) * 16)
    do("grant", data := site.dataset(), "--release", "--mrenclave", REPORT.mrenclave.hex())
    with Client(home=site.home) as client:
        with fails("POLICY_REFUSED") as caught:
            client.release(data, quote=lambda it: world.quote(report_data=it))
        do(
            "policy",
            "accept",
            data,
            "--tcb",
            "OutOfDate",
            "--reason",
            "Being patched",
            "--expires",
            "1d",
        )
        release = client.release(data, quote=lambda it: world.quote(report_data=it))
    assert verify(receipt_of(site, caught.value.run_id), "--json")["outcome"] == "refused"
    (relied_on,) = verify(receipt_of(site, release.id), "--json")["exceptions"]
    assert (relied_on["finding"], relied_on["reason"]) == ("OutOfDate", "Being patched")

    do("runs", "result", story.id)
    assert (
        "the result of"
        in verify(receipt_of(site, site.log()[-1]["receipt"]), "--json")["what_left"]
    )
    do("runs", "result", story.id, "--as", site.identity("auditor").name, code=3)
    assert "policy: inspect     refused" in verify(receipt_of(site, site.log()[-1]["receipt"])).out


def test_image_ties_a_receipt_to_code(verify, do, site, story):
    do("agent", "export", pinned(site.scripted()), "image", "--image")
    assert "has that measurement" in verify(story.receipt, "--image", "image").out
    Path("image/image/app/extra.py").touch()
    assert "extra.py" in verify(story.receipt, "--image", "image", code=3).text
    Path("image/image/app/agent.py").write_text("")
    assert "agent.py" in verify(story.receipt, "--image", "image", code=3).text
    with Path("image/agent.manifest").open("r+") as manifest:
        text = manifest.read().replace(
            hashlib.sha256(SCRIPT_AGENT.encode()).hexdigest(), hashlib.sha256().hexdigest()
        )
        manifest.seek(0), manifest.write(text)
    assert "but the image measures" in verify(story.receipt, "--image", "image", code=3).text


def test_valid_then_and_valid_now_are_reported_apart(verify, site, story):
    def now(world, code=0):
        Path("c.json").write_text(world.collateral.to_json())
        found = verify(story.receipt, "--collateral", "c.json", "--json", code=code)
        return found["valid_then"], found["valid_now"], found["valid_now_because"]

    world = World(site.vendor())
    assert now(world) == (True, True, "the machine is UpToDate")
    world.level("tcb_info", "OutOfDate", "SA-NEW")
    assert now(world, 3) == (True, False, "the machine is OutOfDate, with SA-NEW")
    world.level("tcb_info", "Revoked")
    assert now(world, 3) == (True, False, "the platform is Revoked")
    assert "Valid now: NO" in verify(story.receipt, "--collateral", "c.json", code=3).out


def test_checkpoint_that_an_auditor_kept_narrows_the_time(verify, do, site, story):
    do("log", "checkpoint", "before")
    run_id = site.run("", story.data).run_id
    do("log", "checkpoint", "after")
    site.dataset()
    do("runs", "receipt", run_id, "r", "--checkpoint", "after")
    assert "logged before the checkpoint" in verify("r", "--checkpoint", "after").out
    assert "give --log" in verify("r", "--checkpoint", "before", code=2).text
    do("log", "export", "log")
    assert (
        "logged after the checkpoint" in verify("r", "--checkpoint", "before", "--log", "log").out
    )
    parallel = forged(site, Path("r").read_bytes(), lambda *_: None)
    assert "has forked" in verify(parallel, "--log", "log", code=3).text


def test_transcript_needs_a_permit_from_every_dataset(do, site, story):
    inputs, auditor = {"a": story.data, "b": site.granted()}, site.identity("auditor").name
    opening = "transcript", "open", site.run("return 7", inputs).run_id, "--trust", story.trust
    for data in inputs.values():
        assert data in do(*opening, "--as", auditor, code=3).text
        do("grant", data, "--agent", pinned(site.scripted()), "--to", auditor, "--transcripts")
    assert do(*opening, "--as", auditor, "--json")["task"] == {"code": "return 7"}
    do(*opening, code=3)
    do("runs", "result", opening[2], "--as", auditor, code=3)
