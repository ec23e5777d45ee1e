"""The owners' signatures in receipts, and what a broker that lies about them cannot get past."""

import base64
import json
from dataclasses import replace

import pytest

from strongroom._broker.profiles import Profiles
from strongroom_attestation.mandate import Mandate
from strongroom_proto.pem import fingerprint
from tests.audit.forging import forged

pytestmark = pytest.mark.slow


@pytest.fixture
def verify(site, do, command, tmp_path):
    do("admin", "trust", "export", "trust.json")

    def run(receipt, code=0):
        (tmp_path / "r.json").write_bytes(receipt)
        found = command("verify", "r.json", "--trust", "trust.json", "--json", code=code)
        if code:
            return found["error"]["message"]
        return [it["found"] for it in found["proved"] if it["check"] == "owners"]

    return run


def test_receipt_shows_who_signed_and_what_was_narrowed_since(site, shared, do, verify):
    data = shared()
    data.sign("bob", data.grant()["proposal"])
    (said,) = verify(data.run().receipt)
    assert f"version 2 of the policy of {data.name} was signed by 2 of 3 owners" in said
    signers = (Profiles(site.home).load(name).certificate for name in ("ann", "bob"))
    assert all(fingerprint(certificate) in said for certificate in signers)
    do("cy", "policy", "suspend", data.name)
    do("cy", "policy", "scan", data.name, "--block", "iban")
    (said,) = verify(data.run().receipt)
    assert "version 4 " in said
    assert "only narrows version 2, which was signed by 2 of 3" in said


def test_signatures_do_not_vouch_for_what_one_owner_widened(shared, verify):
    data = shared(quorum=1, granted=True)
    assert "signed by 1 of 1" in verify(data.run().receipt)[0]
    data.grant(by="bob")
    assert verify(data.run().receipt) == []


def test_lies_about_signatures_are_caught(site, shared, verify):
    data = shared()
    data.sign("bob", data.grant()["proposal"])
    receipt = data.run().receipt
    (text,) = (it for it in json.loads(receipt)["cited"].values() if '"signers"' in it)
    mandate, _ = Mandate.read(text)
    motion, cedar = mandate.motion, data.policy()["cedar"]
    ids = {it.name: it.identity for it in mandate.signatures} | {"dev": "id-other"}

    def written(motion=motion, signers=("ann", "bob"), keys=None, over=None, policy=None):
        """Without the checks that making a Mandate runs."""
        fake, signatures = object.__new__(Mandate), []
        for name, key in zip(signers, keys or signers, strict=True):
            own = Profiles(site.home).load(key)
            signed = {"certificate": own.certificate, "value": (over or motion).sign(own.key)}
            signatures.append(mandate.signatures[0]._replace(identity=ids[name], **signed))
        vars(fake).update(motion=motion, signatures=signatures)
        return fake.write(policy)

    def citing(text, version=2):
        def lie(entries, cite):
            for entry in (it for it in entries if "mandates" in it):
                entry["mandates"] = {motion.dataset: cite(text)}
                entry["decisions"][0]["policy_version"] = version

        return forged(site, receipt, lie)

    assert verify(citing(written()))
    assert verify(citing(written(policy=cedar), 3))
    empty = replace(motion, result=replace(motion.result, policy=motion.replaces.policy))
    alone = replace(motion, replaces=replace(motion.replaces, quorum=1))
    for lie, said in (
        (citing(written(signers=["ann"])), "1 of the 2"),
        (citing(written(signers=["ann", "ann"], keys=["ann", "bob"])), "counted twice"),
        (citing(written(keys=["ann", "ann"])), "counted twice"),
        (citing(written(signers=["ann", "dev"])), "not an owner"),
        (citing(written(alone, ["ann"], over=motion)), "not for this change"),
        (citing(written(replace(motion, broker="other"))), "another broker"),
        (citing(written(replace(motion, dataset="ds-other"))), "another dataset"),
        (citing(written(), 3), "not what its owners signed"),
        (citing(written(policy=cedar), 1), "not what its owners signed"),
        (citing(written(empty)), "not what its owners signed"),
        (citing(written(empty, policy=""), 3), "nor a narrowing"),
        (citing(written(empty, policy=cedar), 3), "not the one they signed"),
        (citing(text.replace("motion.v1", "approval.v1")), "not in the expected envelope"),
        (citing("[]"), "malformed or inconsistent"),
    ):
        assert said in verify(lie, 3)


def test_envelope_is_plain_dsse(shared):
    """Checked from the specification's words, with none of our code."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
    from cryptography.hazmat.primitives.hashes import SHA256

    cited = json.loads(shared(granted=True).run().receipt)["cited"].values()
    (mandate,) = (json.loads(it) for it in cited if '"signers"' in it)
    envelope = mandate["envelope"]
    kind, body = envelope["payloadType"].encode(), base64.b64decode(envelope["payload"])
    signed = b" ".join([b"DSSEv1", b"%d" % len(kind), kind, b"%d" % len(body), body])
    key = x509.load_pem_x509_certificate(mandate["signers"][0]["certificate"].encode()).public_key()
    key.verify(base64.b64decode(envelope["signatures"][0]["sig"]), signed, ECDSA(SHA256()))
    assert json.loads(body)["result"]["quorum"] == 2
