"""Being refused is no way to read a policy."""

import json
import zipfile
from types import SimpleNamespace

import pytest

from tests.audit.test_receipts import count_refused_spoilings, receipt_of
from tests.site import fails, pinned

PATTERN = "FALCON-[0-9]{4}"


@pytest.fixture(scope="module")
def guarded(site):
    """A dataset whose signed policy has a grantee and a pattern, and a stranger's refusal."""
    owner, grantee, stranger = (site.identity(role) for role in ("owner", "caller", "caller"))
    data, partner = site.dataset(profile=owner.name), site.identity("owner").name
    site.grant(data, site.scripted(), owner.name, caller=grantee.name)
    site.cli("policy", "scan", data, "--block", f"project={PATTERN}", "--as", owner.name)
    known = site.cli("identity", "fingerprint", "--as", partner).stdout.decode().strip()
    site.cli("dataset", "owners", data, "--add", known, "--as", owner.name)
    with fails("POLICY_REFUSED") as caught:
        site.run("", data, profile=stranger.name)
    return SimpleNamespace(
        data=data,
        owner=owner.name,
        grantee=grantee,
        stranger=stranger.name,
        refusal=caught.value.run_id,
    )


def shows_policy(receipt, guarded):
    found = {private in receipt.decode() for private in (PATTERN, guarded.grantee.id, "signers")}
    assert len(found) == 1
    return found.pop()


def test_caller_with_no_grant_gets_hashes_and_owners_and_auditors_all(site, verify, guarded):
    receipt = receipt_of(site, guarded.refusal, guarded.stranger)
    assert not shows_policy(receipt, guarded)
    assert not any("permit (" in text for text in json.loads(receipt)["cited"].values())
    found, refused = verify(receipt, "--json"), site.log(guarded.refusal)[-1]
    hashes = {each["policy"] for each in refused["decisions"]} | {*refused["mandates"].values()}
    assert (found["outcome"], found["withheld"]) == ("refused", sorted(hashes))
    assert found["proved"][-1]["found"] == "refused; 0 of 2 decisions made again"
    assert all(digest in verify(receipt).out for digest in hashes)

    for reader in (guarded.owner, site.identity("auditor").name):
        whole = receipt_of(site, guarded.refusal, reader)
        assert shows_policy(whole, guarded)
        assert json.loads(whole)["format"] == (3 if site.stewards else 1)
        assert "refused; 2 of 2 decisions made again" in verify(whole).out


def test_admin_or_owner_of_another_input_gets_no_more(site, verify, guarded):
    other = site.identity("owner", "caller", "admin")
    own = site.dataset(profile=other.name)
    site.grant(own, site.scripted(), other.name)
    with fails("POLICY_REFUSED") as caught:
        site.run("", {"own": own, "theirs": guarded.data}, profile=other.name)
    receipt = receipt_of(site, caught.value.run_id, other.name)
    assert not shows_policy(receipt, guarded)
    assert any(other.id in text for text in json.loads(receipt)["cited"].values())
    verify(receipt)


def test_refused_download_or_read_shows_no_policy(site, do, verify, guarded):
    do("dataset", "get", guarded.data, "got", "--as", guarded.stranger, code=3)
    receipt = receipt_of(site, site.log()[-1]["receipt"], guarded.stranger)
    assert not shows_policy(receipt, guarded)
    assert verify(receipt, "--json")["withheld"]

    caller = guarded.grantee.name
    run = site.run("", data := site.granted(caller=caller), profile=caller)
    assert verify(run.receipt, "--json")["withheld"] == []
    do("revoke", data, "--agent", pinned(site.scripted()), "--to", caller)
    do("policy", "scan", data, "--block", f"project={PATTERN}")
    do("runs", "result", run.run_id, "--as", caller, code=3)
    receipt = receipt_of(site, site.log()[-1]["receipt"], caller)
    assert PATTERN not in receipt.decode()
    assert verify(receipt, "--json")["withheld"]


def test_no_field_of_a_receipt_that_withholds_can_be_altered(site, story, guarded):
    receipt = receipt_of(site, guarded.refusal, guarded.stranger)
    assert count_refused_spoilings(receipt, story.trust) > 300


def test_policy_that_let_something_out_cannot_be_withheld(site, story, verify):
    receipt, policy = json.loads(story.receipt.read_text()), site.log(story.id)[-1]
    del receipt["cited"][digest := policy["decisions"][0]["policy"]]
    hiding = json.dumps(
        receipt | {"format": max(receipt["format"], 2), "withheld": [digest]}
    ).encode()
    assert "may withhold only" in verify(hiding, code=3).text


def test_bundle_withholds_nothing(site, verify, guarded):
    with zipfile.ZipFile("b.zip", "w") as bundle:
        period = {"from": "2020-01-01T00:00:00Z", "to": "2999-01-01T00:00:00Z"}
        bundle.writestr(
            "bundle.json", json.dumps({"type": "strongroom-bundle", "format": 1} | period)
        )
        bundle.writestr("log.jsonl", "")
        receipt = receipt_of(site, guarded.refusal, guarded.stranger)
        bundle.writestr(f"receipts/{guarded.refusal}.json", receipt)
    assert "withholds a policy" in verify("b.zip", code=3).text
