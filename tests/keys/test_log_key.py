import json
import shutil
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom import Client
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import MAX_NOTE, LogKey
from strongroom_attestation.log.replay import checkpoint_line
from strongroom_attestation.log.succession import MAX_SUCCESSIONS, Succession
from strongroom_attestation.receipt.documents import Trust
from strongroom_host.broker.operations import key_rotation
from strongroom_proto.v1 import keys_pb2
from tests.site import fails, pinned

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def eras(site):
    """What people kept under each of three log keys, and that key, as a thief would have it."""
    data, found = site.granted(), []
    with Client(home=site.home) as client, site.connect() as broker:
        for number in range(3):
            if number:
                broker.keys.RotateKey(keys_pb2.RotateKeyRequest(kind=keys_pb2.KEY_KIND_LOG))
            names = "trust", "receipt", "checkpoint"
            era = SimpleNamespace(**{it: site.folder / f"{it}-{number}" for it in names})
            run = client.run(pinned(site.scripted()), inputs={"data": data}, task={"code": ""})
            era.receipt.write_bytes(run.receipt)
            era.checkpoint.write_bytes(json.loads(run.receipt)["checkpoint"].encode())
            site.cli("trust", "export", era.trust)
            with site.opened() as opened:
                era.id, era.key, era.signer = (
                    run.run_id,
                    opened.keys.committed.log_key,
                    opened.keys.committed.log_signer,
                )
            found.append(era)
    return found


def root_of(lines):
    tree = merkle.Tree()
    for line in lines:
        tree.add(merkle.leaf_hash(line.rstrip()))
    return tree.root()


def succeeded(key, signer, size, root=bytes(32)):
    new = Ed25519PrivateKey.generate()
    succession = Succession.sign(key.origin, signer, new, size, root)
    return LogKey(key.origin, succession.new, (*key.history, succession)), new


def test_trust_file_of_any_age_verifies_evidence_of_any_age(do, eras):
    assert len({it.key.public for it in eras}) == 3
    do("log", "export", "log")
    do("audit", "export", "bundle.zip")
    kept = [part for it in eras for part in ("--checkpoint", it.checkpoint)]
    for pin in eras:
        trust = "--trust", pin.trust
        for era in eras:
            assert do("verify", era.receipt, *trust, "--json")["id"] == era.id
        do("verify", eras[1].receipt, *trust, "--log", "log", *kept)
        assert do("verify", "bundle.zip", *trust, *kept, "--json")["checkpoints_matched"] == 3
        assert "The log is valid" in do("log", "verify", "log", *trust, *kept).out
        assert "The log is valid" in do("log", "verify", *trust, *kept).out
    do("runs", "receipt", eras[0].id, "again", "--checkpoint", eras[0].checkpoint)
    do("verify", "again", "--trust", eras[0].trust, "--checkpoint", eras[0].checkpoint)


def test_checkpoint_is_still_a_plain_signed_note_and_the_succession_is_dsse(do, site, eras):
    listed = [it["id"] for it in do("keys", "list", "--json")["keys"] if it["kind"] == "log"]
    publics = [b64decode(it.split("+", 2)[2])[1:] for it in listed]
    body, signatures = eras[2].checkpoint.read_text().split("\n\n")
    own, other = (b64decode(it.split()[2]) for it in signatures.splitlines())
    assert len(body.splitlines()) == 3
    assert own[:4].hex() == listed[2].split("+")[1] != other[:4].hex()
    Ed25519PublicKey.from_public_bytes(publics[2]).verify(own[4:], f"{body}\n".encode())

    entry = next(it for it in site.log() if it["kind"] == "log_key.rotated")
    kind, payload = entry["envelope"]["payloadType"], b64decode(entry["envelope"]["payload"])
    assert json.loads(payload)["size"] == entry["index"]
    signed = f"DSSEv1 {len(kind)} {kind} {len(payload)} ".encode() + payload
    for public, it in zip(publics[:2], entry["envelope"]["signatures"], strict=True):
        Ed25519PublicKey.from_public_bytes(public).verify(b64decode(it["sig"]), signed)


def test_retired_key_vouches_for_nothing_later_to_those_who_know(do, eras):
    old, new = eras[0], eras[2]
    receipt = json.loads(new.receipt.read_text())
    tree = new.key.open(receipt["checkpoint"])

    def verify(key, signer, trust, code):
        note = key.sign(signer, tree.size, tree.root)
        Path("forged").write_text(json.dumps(receipt | {"checkpoint": note}))
        return do("verify", "forged", "--trust", trust, code=code).text

    assert "retired" in verify(old.key, old.signer, new.trust, 3)
    thiefs = succeeded(old.key, old.signer, 1)
    assert "nor an earlier or later key" in verify(*thiefs, new.trust, 3)
    verify(old.key, old.signer, old.trust, 0)  # the limit that the docs state

    with fails("PROOF_INVALID", "retired"):
        new.key.open(old.key.sign(old.signer, new.key.history[0].size, bytes(32)))


def test_log_that_records_a_rotation_needs_the_new_key_whatever_is_pinned(do, eras):
    do("log", "export", "log")
    *lines, _ = Path("log").read_bytes().splitlines(keepends=True)
    old, end = eras[0], eras[2].key.history[0].size

    def verify(lines, key, signer):
        note = key.sign(signer, len(lines), root_of(lines))
        Path("log").write_bytes(b"".join([*lines, checkpoint_line(note)]))
        return do("log", "verify", "log", "--trust", old.trust, code=3).text

    assert f"replaced at entry {end}" in verify(lines, old.key, old.signer)
    unlogged = succeeded(old.key, old.signer, 2, root_of(lines[:2]))
    assert "replaced at entry 2" in verify(lines[:end], *unlogged)


def test_succession_needs_both_keys_and_an_unbroken_line(eras):
    old, first, second = eras[0], *eras[2].key.history
    stranger = Ed25519PrivateKey.generate()
    for history in (
        (replace(first, by_old=first.by_new), second),
        (first, replace(second, by_new=second.by_old)),
        (first, replace(second, size=second.size + 1)),
        (first, Succession.sign(old.key.origin, stranger, eras[2].signer, 99, bytes(32))),
        (first, Succession.sign(old.key.origin, eras[1].signer, eras[2].signer, 1, bytes(32))),
    ):
        key = replace(eras[2].key, history=history)
        with fails("PROOF_INVALID", "signature is wrong"):
            old.key.open(key.sign(eras[2].signer, 999, bytes(32)))
        with fails("PROOF_INVALID", "damaged"):
            Trust.read(Trust(key, "00" * 32, "").write())


def test_longest_history_fits_in_a_note(eras):
    key, signer = eras[0].key, eras[0].signer
    for size in range(MAX_SUCCESSIONS):
        key, signer = succeeded(key, signer, size)
    assert len(note := key.sign(signer, 999, bytes(32))) < MAX_NOTE
    assert eras[0].key.open(note).signer == key


def test_key_is_not_replaced_more_often_than_a_note_can_say(site, eras, monkeypatch):
    monkeypatch.setattr(key_rotation, "MAX_SUCCESSIONS", 2)
    with fails("TOO_LARGE"), site.opened() as opened:
        opened.run(
            key_rotation.rotate, opened.keys, keys_pb2.RotateKeyRequest(kind=keys_pb2.KEY_KIND_LOG)
        )


def test_new_trust_file_can_be_required_to_follow_the_pinned_one(do, eras):
    do("trust", "export", "new", "--extends", eras[0].trust)
    pin = Trust.read(eras[0].trust.read_bytes())
    assert Trust.read(Path("new").read_bytes()).fingerprint != pin.fingerprint
    for other in (
        replace(pin, log_key=succeeded(pin.log_key, eras[0].signer, 1)[0]),
        replace(pin, broker_key="00" * 32),
    ):
        Path("pin").write_bytes(before := other.write())
        do("trust", "export", "pin", "--extends", "pin", code=3)
        assert Path("pin").read_bytes() == before
    hidden = json.loads(eras[2].trust.read_text())
    hidden["successions"] = b64encode(eras[1].key.successions).decode()
    with fails("PROOF_INVALID", "damaged"):
        Trust.read(json.dumps(hidden).encode())


def test_monitor_and_feed_follow_across_a_rotation(do, eras):
    watch = "log", "watch", "mirror", "--trust", eras[0].trust, "--once"
    for _ in range(2):
        do(*watch)
        do("log", "events", "--cursor", "cursor")
        do("keys", "rotate", "log")
    do(*watch)
    assert "log_key.rotated" in do("log", "events", "--cursor", "cursor").out
    do("log", "verify", "mirror", "--trust", eras[2].trust)


@pytest.mark.ordinary("Stewards do not let an older database serve")
def test_restore_that_revives_a_key_is_refused_until_a_person_accepts_it(own_site, command):
    def do(*arguments, **options):
        return command(*arguments, site=own_site, **options)

    database = own_site.home / "broker/broker.db"
    shutil.copy(database, "backup")
    own_site.start("--no-worker")
    do("keys", "rotate", "log")
    do("log", "checkpoint", "kept")
    assert not do("log", "accept", "evidence", "--json")["accepted"]
    own_site.stop()

    shutil.copy("backup", database)
    own_site.start("--no-worker")
    error = do("keys", "list", "--json", code=3)["error"]
    assert (error["code"], "log accept" in error["hint"]) == ("LOG_REWRITTEN", True)
    own_site.invite("caller")
    assert "retired" in do("keys", "list", code=3).text
    do("log", "accept", "backup", code=2)
    do("keys", "list", code=3)
    assert do("log", "accept", "evidence", "--json")["accepted"]
    assert Path("evidence").read_bytes() == Path("kept").read_bytes()
    do("keys", "rotate", "log")
