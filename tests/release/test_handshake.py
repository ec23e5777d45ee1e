"""Proof before release, against a worker that tries each way around it."""

import base64
import json
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_attestation.dcap import pki
from strongroom_attestation.simulation.processor import QUOTING_ENCLAVE
from strongroom_attestation.simulation.vendor import Signer, Vendor
from strongroom_proto.pem import new_key
from strongroom_proto.v1 import worker_pb2
from strongroom_proto.v1.worker_pb2 import Frame
from strongroom_wire import handshake, hybrid
from strongroom_wire.frames import Kind
from tests.meddler import DATA, READ, Meddler, assert_nothing_released, at, before, body, flip
from tests.site import fails


def test_faithful_worker_gets_the_result_and_each_step_is_logged(site, meddler, data):
    with meddler.working():
        run = site.run(READ, data)
    assert run.result == len(DATA)
    entries = site.log(run.run_id)
    steps = ["run.created", "enclave.attested", "run.released", "run.stated", "run.succeeded"]
    assert [it["kind"] for it in entries] == steps
    envelope = entries[3]["statement"]
    payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"].encode()
    Ed25519PublicKey.from_public_bytes(base64.b64decode(entries[1]["signing_key"])).verify(
        base64.b64decode(envelope["signatures"][0]["sig"]),
        b" ".join([b"DSSEv1", str(len(kind)).encode(), kind, str(len(payload)).encode(), payload]),
    )
    assert json.loads(payload)["task"] == entries[2]["task"]


def test_another_image_launched_in_its_place_is_refused(site, meddler, data):
    other = site.agent("def main(ctx): return 'other'")

    def swap(order):
        order.image = other.image
        return order

    with meddler.working(launch=swap), fails("ATTESTATION_REFUSED", other.mrenclave) as caught:
        site.run(READ, data)
    assert site.scripted().mrenclave in caught.value.message
    assert_nothing_released(site, meddler, caught)


@pytest.mark.parametrize(
    ("report", "named"),
    [
        ({"attributes": b"\x07" + bytes(15)}, "debug flag should be False"),
        ({"attributes": b"\x15" + bytes(15)}, "attributes"),
        ({"mrsigner": bytes(32)}, "signer"),
        ({"product_id": 1}, "product id"),
        ({"svn": 1}, "SVN"),
        ({"misc_select": 2}, "MISCSELECT"),
    ],
)
def test_enclave_with_other_attributes_is_refused_whatever_policy_says(
    site, meddler, report, named
):
    data = site.dataset()
    site.set_policy(data, "permit (principal, action, resource);")
    with meddler.working(report=report), fails("ATTESTATION_REFUSED", named) as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


def test_quote_under_another_root_is_refused(site, meddler, data):
    now = datetime.now(UTC)
    forger = Vendor.under(Signer.issue(pki.ROOT_CA, None, now), new_key(), now)
    quote = forger.processor(bytes(16), now).quote
    with meddler.working(quote=quote), fails("ATTESTATION_REFUSED", "its root is") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


def test_quote_with_a_wrong_signature_is_refused(site, meddler, data):
    def edited(report):
        quote = meddler.processor.quote(replace(report, mrenclave=bytes(32)))
        return quote[:48] + report.encode() + quote[432:]

    with meddler.working(quote=edited), fails("ATTESTATION_REFUSED", "quote signature") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


def test_out_of_date_machine_is_refused_until_the_owner_accepts_it(site, meddler, own_data):
    def outdated(report):
        old = replace(meddler.processor, quoting_enclave=replace(QUOTING_ENCLAVE, svn=1))
        return old.quote(report)

    both = "should be UpToDate, but is OutOfDate"
    with meddler.working(quote=outdated), fails("POLICY_REFUSED", both) as caught:
        site.run(READ, own_data)
    assert "worker" in caught.value.hint
    assert_nothing_released(site, meddler, caught)
    accepting = "--advisory", "SIMULATED-SA-QE", "--reason", "Known", "--expires", "1d"
    site.cli("policy", "accept", own_data, *accepting)
    with meddler.working(quote=outdated):
        assert site.run(READ, own_data).result == len(DATA)


@pytest.mark.parametrize("replayed", ["evidence", "quote", "nonce"])
def test_nothing_from_an_earlier_handshake_works_again(site, meddler, data, replayed):
    with meddler.working():
        site.run(READ, data)
    challenge, evidence = meddler.received[0], meddler.sent[1]
    meddling = {
        "evidence": {"up": at(Kind.EVIDENCE, lambda _: [evidence])},
        "quote": {"quote": lambda _: handshake.Evidence.decode(evidence.body).quote},
        "nonce": {"down": at(Kind.CHALLENGE, lambda _: [challenge])},
    }[replayed]
    with meddler.working(**meddling), fails("ATTESTATION_REFUSED", "not bound") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


@pytest.mark.parametrize("key", ["kem_key", "signing_key"])
def test_swapped_key_is_refused(site, meddler, data, key):
    own = {"kem_key": hybrid.derive(bytes(32))[1], "signing_key": bytes(32)}[key]
    swap = body(lambda it: handshake.Evidence.decode(it)._replace(**{key: own}).encode())
    with meddler.working(up=at(Kind.EVIDENCE, swap)), fails("ATTESTATION_REFUSED") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


@pytest.mark.parametrize(
    ("setting", "late", "what"),
    [
        ("nonce_seconds", (Kind.EVIDENCE, 1), "nonce"),
        ("attestation_seconds", (Kind.MESSAGE, 2), "quote"),
    ],
)
def test_stale_proof_is_refused(own_site, setting, late, what):
    own_site.configure(remote_simulated_workers=True, **{setting: 0.2})
    data, meddler = own_site.start("--no-worker").granted(), Meddler(own_site)
    delay = before(late[0], lambda: time.sleep(0.3), late[1])
    with meddler.working(up=delay), fails("ATTESTATION_REFUSED", f"{what} is .* old") as caught:
        own_site.run(READ, data)
    assert_nothing_released(own_site, meddler, caught)


def test_simulated_quote_is_refused_by_a_broker_that_trusts_intel(own_site):
    own_site.configure(remote_simulated_workers=True)
    data, meddler = own_site.start("--no-worker").granted(), Meddler(own_site)
    with meddler.working():
        assert own_site.run(READ, data).simulated
    own_site.stop()
    # The same agents and grants, under the root that `init` without --simulation stores.
    own_site.trust_intel()
    own_site.start("--no-worker")
    with meddler.working(), fails("ATTESTATION_REFUSED", r"\(Intel\) is trusted") as caught:
        own_site.run(READ, data)
    assert_nothing_released(own_site, meddler, caught)


def hosts_offer(meddler):
    evidence = handshake.Evidence.decode(meddler.sent[1].body)
    return handshake.make_offer(meddler.received[0].body, evidence, Ed25519PrivateKey.generate())


@pytest.mark.parametrize("kind", [Kind.CHALLENGE, Kind.OFFER])
def test_enclave_takes_no_second_handshake(site, meddler, data, kind):
    def second(frame):
        content = hosts_offer(meddler)[0] if kind == Kind.OFFER else bytes(32)
        return [frame, Frame(kind=kind, body=content)]

    with meddler.working(down=at(Kind.OFFER, second)), fails("CHANNEL_BROKEN"):
        site.run(READ, data)
    assert [frame.kind for frame in meddler.sent].count(Kind.EVIDENCE) == 1


def test_host_that_takes_the_handshake_itself_gets_no_key(site, meddler, data):
    own = at(Kind.OFFER, body(lambda _: hosts_offer(meddler)[0]))
    with meddler.working(down=own), fails("CHANNEL_BROKEN") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


def test_offer_with_a_wrong_signature_ends_the_enclave(site, meddler, data):
    forged = body(lambda it: flip(it[:96]) + it[96:])
    with meddler.working(down=at(Kind.OFFER, forged)), fails("AGENT_CRASHED") as caught:
        site.run(READ, data)
    assert_nothing_released(site, meddler, caught)


def test_enclave_has_one_stream_which_only_its_worker_opens(site, meddler, data):
    stranger, codes = Meddler(site), []

    def intrude(who):
        opening = worker_pb2.RelayRequest(enclave_id=meddler.orders[0].enclave_id)
        with fails("ACCESS_REFUSED") as caught, who.broker.errors():
            list(who.stub.Relay(iter([opening])))
        codes.append(caught.value.code)

    meddling = {
        "launch": lambda order: (intrude(stranger), order)[1],
        "down": before(Kind.OFFER, lambda: intrude(meddler)),
    }
    with meddler.working(**meddling):
        assert site.run(READ, data).result == len(DATA)
    assert len(codes) == 2
