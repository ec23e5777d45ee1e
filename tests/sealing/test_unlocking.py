"""Who is given a share, and what the shares open."""

import os
from dataclasses import replace
from itertools import combinations

import msgspec
import pytest

from strongroom_attestation.dcap.appraisal import Expectations
from strongroom_attestation.sealing import messages
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.council import Council
from strongroom_attestation.sealing.greeting import Greeting
from tests.sealing.parties import Parties, hardware
from tests.site import fails
from tests.spoils import World

MASTER = b"m" * 32


def keys(count):
    return tuple(StewardKey(f"s{number}", bytes([number]) * 32) for number in range(count))


@pytest.mark.parametrize(
    ("count", "allowed"),
    [(0, ""), (1, "1"), (2, "2"), (3, "3"), (4, "34"), (5, "45"), (6, "456"), (7, "567"), (8, "")],
)
def test_any_two_quorums_share_two_stewards(count, allowed):
    for threshold in range(-1, 10):
        if str(threshold) in allowed:
            assert Council(keys(count), threshold).threshold == threshold
        else:
            with fails("INVALID_ARGUMENT"):
                Council(keys(count), threshold)


@pytest.mark.parametrize("same", [{"name": "s0"}, {"public": bytes(32)}])
def test_steward_cannot_sit_twice(same):
    first, second = keys(2)
    with fails("INVALID_ARGUMENT", "same name or the same key"):
        Council((first, replace(second, **same)), 2)


def test_every_quorum_opens_the_master_key_and_nothing_less():
    council = Council(keys(5), 4)
    shares = {name: os.urandom(32) for name in council.names}
    wrapped = council.wrap(MASTER, shares)
    for present in combinations(shares, 4):
        assert council.unwrap(wrapped, {name: shares[name] for name in present}) == MASTER
    for known in combinations(shares, 3):
        guessed = dict.fromkeys(shares, bytes(32)) | {name: shares[name] for name in known}
        with fails("DATA_CORRUPT"):
            council.unwrap(wrapped, guessed)


def test_false_share_only_makes_it_wait_for_another():
    council = Council(keys(4), 3)
    shares = {name: os.urandom(32) for name in council.names}
    wrapped, shares["s0"], last = council.wrap(MASTER, shares), bytes(32), shares.pop("s3")
    with fails("STEWARDS_MISSING", "stewards: s3.$"):
        council.unwrap(wrapped, shares)
    assert council.unwrap(wrapped, shares | {"s3": last}) == MASTER


def test_first_start_takes_every_steward_and_later_ones_a_quorum():
    parties = Parties("abcd", 3)
    with fails("STEWARDS_MISSING", "stewards: d.$"):
        parties.start(names="abc").unlock()
    first = parties.start().unlock()
    assert parties.start(first.store, "bcd").unlock().log_key == first.log_key
    with fails("STEWARDS_MISSING", "stewards: a, b.$"):
        parties.start(first.store, "cd").unlock()


def test_there_is_no_second_first_start_once_one_steward_has_pinned_a_log():
    (parties := Parties()).start().unlock().round("b")
    with fails("LOG_REWRITTEN", "b has seen"):
        parties.start().unlock()


@pytest.mark.parametrize(
    ("report", "code", "words"),
    [
        ({"mrenclave": b"x" * 32}, "MEASUREMENT_MISMATCH", "not approved"),
        ({"attributes": b"\x07" + bytes(15)}, "ATTESTATION_REFUSED", "debug"),
        ({"report_data": b"d" * 64}, "ATTESTATION_REFUSED", "report_data"),
    ],
)
def test_share_goes_only_to_the_approved_enclave(report, code, words):
    (parties := Parties()).stewards["a"].machines = Expectations(allow_debug=True)
    with fails(code, words):
        parties.greet("a", **report)


@pytest.mark.parametrize(
    ("terms", "days", "words"),
    [
        ({"root": World().root}, 0, "PCK chain"),
        ({"machines": Expectations(machines=["ab" * 16])}, 0, "not one of those expected"),
        ({"machines": Expectations(min_evaluation_number=999)}, 0, "at least 999"),
        ({"machines": Expectations(equal={"fmspc": "ab" * 6})}, 0, "fmspc should be"),
        ({}, 400, "validity period"),
    ],
)
def test_steward_goes_by_its_own_root_machines_and_clock(terms, days, words):
    vars((parties := Parties()).stewards["a"]).update(terms)
    parties.wait(days=days)
    with fails("ATTESTATION_REFUSED", words):
        parties.greet("a")


@pytest.mark.parametrize("swapped", ["challenge", "steward", "nonce", "public_key"])
def test_quote_serves_only_the_connection_that_it_was_made_for(swapped):
    def exchange(name):
        greeting = Greeting(parties.council, (hello := parties.stewards[name].hello()).encode())
        evidence = greeting.evidence(
            lambda data: (hardware().quote(report_data=data), hardware().collateral)
        )
        return hello, evidence

    parties = Parties()
    hello, evidence = (
        msgspec.structs.replace(own, **{swapped: getattr(other, swapped)})
        if hasattr(own, swapped)
        else own
        for own, other in zip(exchange("a"), exchange("b"), strict=True)
    )
    with fails("ATTESTATION_REFUSED", "report_data"):
        parties.stewards["a"].unlock(hello, evidence.encode(), parties.now)


def test_share_counts_once_and_on_its_own_connection():
    parties = Parties()
    (greeting, _, offer), (later, *_) = parties.greet("a"), parties.greet("a")
    assert parties.stewards["a"].share not in offer.encode()
    with fails("CHANNEL_BROKEN", "for this connection"):
        later.arrival(offer.encode())
    assert greeting.arrival(offer.encode()).share == parties.stewards["a"].share
    with fails("CHANNEL_BROKEN", "twice"):
        greeting.arrival(offer.encode())


def test_operators_own_steward_is_not_heard_even_under_anothers_key():
    parties, impostor = Parties(), Parties().stewards["a"]
    with fails("ACCESS_REFUSED", "not one of this broker's stewards"):
        Greeting(parties.council, impostor.hello().encode())
    impostor.hello, parties.stewards["a"] = parties.stewards["a"].hello, impostor
    greeting, _, offer = parties.greet("a")
    with fails("CHANNEL_BROKEN", "not that steward's"):
        greeting.arrival(offer.encode())


def test_share_of_another_size_is_refused():
    (parties := Parties()).stewards["a"].share += b"!"
    with fails("CHANNEL_BROKEN", "wrong size"):
        parties.start()


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"", "CHANNEL_BROKEN"),
        (b"\x91" * 100_000, "CHANNEL_BROKEN"),
        (messages.Hello(messages.VERSION, "a", b"short").encode(), "CHANNEL_BROKEN"),
        (messages.Hello(messages.VERSION, "a", bytes(32)).encode(), "INVALID_ARGUMENT"),
        (messages.Hello("strongroom-steward/2", "a", bytes(32)).encode(), "UNSUPPORTED"),
    ],
    ids=["empty", "nested", "challenge", "key", "version"],
)
def test_bad_hello_gets_a_clear_error(frame, code):
    with fails(code):
        Greeting(Parties().council, frame)
