"""What may leave a sealed broker, and when."""

import hashlib
from base64 import b64decode, b64encode
from copy import copy
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.log.succession import Succession
from strongroom_attestation.sealing import rounds
from strongroom_attestation.sealing.clock import Clock
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.messages import Standing, Witnessed
from tests.sealing.parties import Parties
from tests.site import fails
from tests.spoils import NOW


@pytest.fixture
def parties():
    return Parties()


@pytest.fixture
def broker(parties):
    return parties.start().unlock().round()


def test_cosignature_is_as_c2sp_has_it(parties, broker):
    steward, checkpoint = parties.stewards["a"], broker.history().checkpoint
    key, seconds = steward.key, int(NOW.timestamp())
    key_id = hashlib.sha256(b"a\n\x04" + key.public).digest()[:4]
    assert str(key) == "+".join(["a", key_id.hex(), b64encode(b"\x04" + key.public).decode()])
    assert StewardKey.parse(f" {key}\r\n") == key

    dash, name, encoded = (line := key.cosign(steward.private_key, checkpoint, NOW)).split()
    signed = f"cosignature/v1\ntime {seconds}\nlog\n1\n{b64encode(checkpoint.root).decode()}\n"
    expected = key_id + seconds.to_bytes(8, "big") + steward.private_key.sign(signed.encode())
    assert (dash, name, b64decode(encoded)) == ("\u2014", "a", expected)
    assert key.verify(line, checkpoint) == NOW
    assert broker.log_key.open(checkpoint.note + line) == checkpoint


def test_cosignature_with_any_character_changed_is_refused(parties, broker):
    steward, checkpoint = parties.stewards["a"], broker.history().checkpoint
    line = steward.key.cosign(steward.private_key, checkpoint, NOW)
    for place, letter in enumerate(line):
        with fails("PROOF_INVALID"):
            other = "B" if letter == "A" else "A"
            steward.key.verify(line[:place] + other + line[place + 1 :], checkpoint)
    broker.commit("logged")
    with fails("PROOF_INVALID"):
        steward.key.verify(line, broker.history().checkpoint)


def test_key_that_was_cut_or_renamed_is_refused(parties):
    key = str(parties.stewards["a"].key)
    for text in "", key[:-1], f"b{key}", f"a,{key}":
        with fails("INVALID_ARGUMENT"):
            StewardKey.parse(text)


def test_it_waits_for_a_quorum_and_names_who_is_missing():
    broker = Parties("abcd", 3).start().unlock()
    ticket = broker.decide("logged")
    assert [broker.round(name).missing(ticket) for name in "cab"] == ["abd", "bd", ""]


def test_round_that_began_before_the_request_does_not_count(broker):
    broker.begin()
    ticket = broker.decide()
    for name in "ab":
        broker.send(name)
        broker.hear(name)
    assert broker.missing(ticket) == "ab"
    assert not broker.round().missing(ticket)


def test_round_that_does_not_cover_the_batch_does_not_count(broker):
    earlier, ticket = broker.history(), broker.decide("quiet")
    broker.history = lambda: earlier
    assert broker.round().missing(ticket) == "ab"


def test_rounds_need_not_wait_for_one_another(parties, broker):
    for _ in range(5):
        ticket = broker.decide("logged")
        broker.begin()
    for name in "ab":
        broker.send(name)
        broker.hear(name)
    assert not broker.missing(ticket)


def test_silent_steward_is_sent_only_so_many_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "MOST_UNANSWERED", 3)
    broker = Parties("abcd", 3).start().unlock()
    assert all(broker.serves("logged", "abc") for _ in range(9))
    assert len(broker.wires["d"].out) == 3
    assert broker.round("d").serves("logged", "bcd")


@pytest.mark.parametrize("how", ["repeated", "changed", "reflected", "skipped"])
def test_host_cannot_meddle_with_frames(broker, how):
    wire = broker.wires["a"]
    broker.begin(), broker.begin()
    asked = wire.out[0]
    broker.send("a")
    first, second = wire.back
    frames = {"repeated": [first, first], "changed": [first[:-1] + b"!"], "reflected": [asked]}
    *honest, bad = frames.get(how, [second])
    for frame in honest:
        broker.rounds.receive(wire.link, frame, 0)
    with fails("CHANNEL_BROKEN", "changed, repeated or left out"):
        broker.rounds.receive(wire.link, bad, 0)


def test_steward_cosigns_nothing_that_it_could_not_save(parties, broker):
    def full_disk(_):
        raise OSError("No space left on device")

    steward = parties.stewards["a"]
    before, steward.save, ticket = steward.witnessed, full_disk, broker.decide("logged")
    with pytest.raises(OSError, match="No space"):
        broker.round("ba")
    assert (broker.missing(ticket), steward.witnessed) == ("a", before)


def test_steward_writes_nothing_for_a_read(parties, broker):
    assert broker.serves()
    assert len(parties.saved["a"]) == 1


def test_earlier_release_loses_its_stewards_once_another_is_approved(parties, broker):
    parties.stewards["a"].approved = b"n" * 32
    with fails("MEASUREMENT_MISMATCH"):
        broker.round()


@pytest.mark.parametrize(
    ("lost", "instead", "words"),
    [
        ("logged", [], "rolled back"),
        ("logged", ["logged"], "forked"),
        ("logged", ["logged", "logged"], "forked"),
        ("quiet", [], "lacks a change"),
        ("quiet", ["quiet", "logged"], "lacks a change"),
    ],
)
def test_old_copy_of_the_stores_is_refused_with_the_evidence(parties, broker, lost, instead, words):
    old = copy(broker.store)
    assert broker.serves(lost)
    other = parties.start(old).unlock()
    for kind in instead:
        other.commit(kind)
    with fails("LOG_REWRITTEN", words) as caught:
        other.round()
    assert caught.value.cosigned.note == broker.history().checkpoint.note
    assert caught.value.refused.next.note == other.history().checkpoint.note
    assert broker.serves("logged")


def test_steward_keeps_to_the_first_log_that_it_saw(parties):
    first, second = parties.start().unlock(), parties.start().unlock()
    first.round()
    with fails("LOG_REWRITTEN", "another log"):
        second.round().round()


def test_standby_takes_over_and_what_it_was_kept_from_voids_its_decisions(parties, broker):
    standby = parties.start(copy(broker.store)).unlock().round()
    assert broker.serves("logged")
    stale = standby.decide()
    standby.store = broker.store
    assert standby.round().round().missing(stale) == "ab"
    assert standby.serves("logged")


def test_late_answer_does_not_undo_catching_up_with_another_broker(parties, broker):
    assert parties.start(broker.store).unlock().serves("logged")
    broker.commit("logged"), broker.begin(), broker.begin()
    for name, wire in broker.wires.items():
        broker.send(name)
        broker.rounds.receive(wire.link, wire.back.popleft(), 0)
    broker.decide("logged"), broker.begin()
    broker.hear("a"), broker.hear("b")
    assert broker.serves("logged")


def test_end_of_an_old_connection_leaves_the_new_one(broker):
    old = broker.wires["a"].link
    broker.connect("a")
    broker.rounds.detach(old)
    assert broker.serves()


def test_log_key_is_followed_when_it_rotates_and_the_old_one_is_done(parties, broker):
    history, old, new = broker.history(), broker.signer, Ed25519PrivateKey.generate()
    step = Succession.sign("log", old, new, history.checkpoint.size, history.checkpoint.root)
    first_key = broker.log_key
    broker.signer, broker.log_key = new, LogKey("log", step.new, (step,))
    assert broker.serves("logged")
    broker.signer, broker.log_key = old, first_key
    with fails("LOG_REWRITTEN", "retired"):
        broker.serves("logged")


def test_round_for_one_acceptance_does_not_serve_the_next(parties, broker):
    note = broker.history().checkpoint.note
    parties.stewards["a"].accept(note)
    assert broker.round().round().restore_if_due()
    parties.stewards["a"].accept(note)
    assert not broker.serves()


def test_stewards_that_accepted_are_shown_no_history_from_before_the_holds(parties, broker):
    earlier = broker.history()
    for steward in parties.stewards.values():
        steward.accept(earlier.checkpoint.note)
    assert broker.round().restore_if_due()
    assert broker.rounds.begin(earlier) == []


@pytest.mark.parametrize(
    ("batch", "time"), [(-1, 0), (0, -1), (0, 2**60), (0, "2026-01-01T00:00:00-23:00")]
)
def test_steward_cannot_state_a_batch_or_a_time_that_there_cannot_be(broker, batch, time):
    wire = broker.wires["a"]
    frame = wire.attested.channel.seal(Standing(Witnessed(batch=batch), time))
    with fails("CHANNEL_BROKEN", "malformed"):
        broker.rounds.receive(wire.link, frame, 0)


def test_steward_that_rejoins_vouches_for_nothing_from_before():
    broker = (parties := Parties("abcd", 3)).start().unlock().round()
    stale = broker.decide()
    assert parties.start(broker.store).unlock().serves("logged", "abd")
    parties.stewards["a"].accept(broker.history().checkpoint.note)
    assert broker.round().round().round().serves("logged", "abc")
    assert broker.missing(stale) == "abd"


def test_restore_takes_acceptance_and_nothing_from_before_its_holds_leaves(parties, broker):
    backup = copy(broker.store)
    assert broker.serves("logged")
    for steward in parties.stewards.values():
        steward.accept(parties.start(backup).unlock().history().checkpoint.note)
    early = (restored := parties.start(backup).unlock()).decide("logged")
    assert not restored.serves()
    assert restored.restore_if_due()
    assert restored.serves()
    assert restored.missing(early) == "ab"
    assert not restored.restore_if_due()
    with fails("LOG_REWRITTEN"):
        broker.round().round()


def test_steward_that_was_led_astray_rejoins_with_no_restore():
    broker = (parties := Parties("abcd", 3)).start().unlock().round()
    parties.start(copy(broker.store)).unlock().serves("logged", "d")
    assert broker.serves("logged", "abc")
    parties.stewards["d"].accept(broker.history().checkpoint.note)
    broker.connect("d")
    assert not broker.serves("logged", "bcd")
    assert broker.serves("logged")
    assert not broker.restore_if_due()
    assert broker.serves("logged", "bcd")


def test_only_a_checkpoint_of_the_pinned_log_can_be_accepted(parties, broker):
    note = (others := Parties()).start().unlock().history().checkpoint.note
    with fails("PROOF_INVALID"):
        parties.stewards["a"].accept(note)
    with fails("CONFLICT", "cosigned nothing"):
        others.stewards["a"].accept(note)


def test_frozen_clock_releases_nothing_late_and_then_catches_up(parties, broker):
    parties.wait(seconds=60)
    assert broker.serves()
    parties.wait(seconds=61)
    assert not broker.serves()
    assert broker.serves()


def test_cosignatures_from_long_before_the_decision_do_not_count(broker):
    ticket = broker.decide()._replace(decided=NOW + timedelta(seconds=61))
    assert broker.round().missing(ticket) == "ab"


def test_steward_cannot_answer_with_anothers_cosignature(parties, broker):
    parties.stewards["a"].private_key = parties.stewards["b"].private_key
    with fails("PROOF_INVALID"):
        broker.round()


@pytest.mark.parametrize(
    ("said", "ticks", "expected"),
    [
        ([], 5, -100),
        ([0, 0], 5, -100),
        ([0, 1, 2], 5, 5),
        ([0, 1, 2, 10**6], 5, 6),
        ([-(10**6), 1, 2, 3], 5, 6),
        ([0, 0, 0], 10**9, 30),
        ([0, 0, 0], -(10**9), 0),
        ([-500, -500, -500], 0, -100),
    ],
)
def test_time_is_what_a_quorum_has_reached_and_never_goes_back(said, ticks, expected):
    clock = Clock(3, last_logged=NOW - timedelta(seconds=100))
    for steward, seconds in enumerate(said):
        clock.hear(str(steward), NOW + timedelta(seconds=seconds), 0)
    assert [clock.now(ticks), clock.now(-1)] == [NOW + timedelta(seconds=expected)] * 2


def test_time_does_not_go_back_past_the_log_at_a_restart():
    clock = Clock(1, last_logged=NOW - timedelta(days=999))
    clock.hear("a", NOW - timedelta(days=1), 0)
    clock.not_before(NOW)
    assert clock.now(0) == NOW
