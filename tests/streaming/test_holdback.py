"""Which pieces may leave, given when each came."""

import base64
import gzip
import json
import random

import pytest

from strongroom_enclave.results import encode
from strongroom_host.gateway.holdback import LONGEST_SECONDS, QUIET_SECONDS, Holdback
from strongroom_host.gateway.scanning import BUILT_IN, scan
from strongroom_wire.pieces import frame
from tests.gateway.test_scanning import CARD, VALUES

SENSITIVE = [(kind, value) for kind in BUILT_IN for value in VALUES[kind]]
IDS = [f"{kind}-{number}" for number, (kind, _) in enumerate(SENSITIVE)]
SHAPES = {
    "string": lambda number, text: [text],
    "bytes": lambda number, text: [text.encode()],
    "object": lambda number, text: [{"type": "token", "index": number, "text": text, "of": "a"}],
    "amid progress": lambda number, text: [{"delta": {"text": text}}, {"status": "thinking"}],
    "in turns": lambda number, text: [{"index": 0, "text": text}, {"index": 1, "text": "and "}],
    "changing shape": lambda number, text: [{"text": text} if number % 2 else text],
}


def framed(value):
    return frame(*encode(value))


def cut(text, size=3):
    return [text[start : start + size] for start in range(0, len(text), size)]


def drip(values, seconds_apart):
    """What would leave before the scanner finds something, and what it finds."""
    holdback, left = Holdback(), 0
    for number, value in enumerate(values):
        holdback.feed([framed(value)], number * seconds_apart)
        if not holdback.found:
            left = max(left, holdback.clear((number + 1) * seconds_apart))
    return values[:left], holdback.found


@pytest.mark.parametrize(("kind", "value"), SENSITIVE, ids=IDS)
def test_nothing_of_a_value_leaves_at_a_models_pace(kind, value):
    for size in (1, 3, 7):
        left, found = drip(["It is: ", *cut(value, size), " as ", "asked."], 0.02)
        assert (left, kind in found) == (["It is: "], True)


@pytest.mark.parametrize(("kind", "value"), SENSITIVE, ids=IDS)
def test_slow_model_gives_away_no_more_than_a_first_word(kind, value):
    left, found = drip(cut(value), 60)
    assert kind in found
    public = value.partition("@")[0] if kind == "email" else value[:15]  # such as AGE-SECRET-KEY-
    assert len("".join(left)) <= (len(public) + 2 if kind in ("email", "secret") else 6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value", [CARD, "AKIA" + "Q7" * 8])
def test_value_is_followed_through_each_shape_of_piece(shape, value):
    values = [piece for pair in enumerate(cut(value)) for piece in SHAPES[shape](*pair)]
    for seconds_apart in (0.02, 60):
        left, found = drip(values, seconds_apart)
        assert found
        assert len(left) <= (2 if seconds_apart > 1 or shape == "in turns" else 0)


@pytest.mark.parametrize("before", ["working", "step 1", "Finished step 1.", "ok"])
@pytest.mark.parametrize("after", ["done", "Done", "2 rows left"])
def test_messages_on_either_side_do_not_hide_a_value(before, after):
    values = CARD, "DE89370400440532013000", "sk" + "-ant-api03-" + "aB3" * 30, "ann@example.com"
    for value in values[: 3 if after[0].isdigit() else 4]:
        holdback = Holdback()
        holdback.feed([*map(framed, [before, *cut(value), after])], 0)
        assert holdback.found, value


def test_label_or_encoding_that_began_many_pieces_ago_still_counts():
    packed = gzip.compress(random.Random(1).randbytes(9000).hex().encode() + f" {CARD}".encode())
    assert "card" in drip(cut(base64.b64encode(packed).decode(), 2000), 0.02)[1]
    assert drip(["Her SSN is ", *cut("078051120")], 0.02) == (["Her SSN is "], {"ssn"})


@pytest.mark.parametrize(
    "result", [CARD[12:], int(CARD[12:]), CARD[12:].encode(), {"ok": "yes", "text": CARD[12:]}]
)
def test_result_can_complete_a_tail(result):
    holdback = Holdback()
    holdback.feed([framed({"text": text}) for text in cut(CARD[:12])], 0)
    assert (holdback.found, holdback.clear(1e9)) == (set(), 0)
    assert holdback.found_with(framed(result)) == {"card"}
    assert holdback.found_with(framed("Nothing.")) == set()


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        *((message, 0) for message in ("Reading\n", "Done!", 4111, {"rows": 4111111}, None, "")),
        *((message, QUIET_SECONDS) for message in ("working", "step 4", "Read 9 of 450000")),
        ({"day": "2027-01-31", "amount": "4500.50", "score": "0.4111111111111"}, QUIET_SECONDS),
        ({"id": "0b0e4b1e-8f0a-4c1d-9e21-411111111111"}, QUIET_SECONDS),
    ],
)
def test_progress_waits_for_a_moment_at_most(message, seconds):
    holdback = Holdback()
    holdback.feed([framed(message)], 10)
    assert holdback.due(10) == (10 + seconds if seconds else None)
    assert (holdback.clear(10), holdback.clear(10 + seconds)) == (0 if seconds else 1, 1)


def test_words_that_never_stop_coming_do_not_wait_for_ever():
    left, found = drip([f"step{letter}" for letter in "abcdefghij"], LONGEST_SECONDS / 5)
    assert (len(left), found) == (9, set())
    assert len(drip([{"type": "token", "text": "and "}] * 3, 0.02)[0]) == 3


def test_ordinary_answer_is_not_mistaken_or_held_to_its_end():
    numbers = random.Random(2)
    rows = [{"score": numbers.random(), "sum": numbers.randrange(10**8) / 100} for _ in range(60)]
    text = f"In 2027, these were the largest: {json.dumps(rows)}\n"
    assert not scan(text.encode())
    for size in (3, 4):
        left, found = drip(cut(text, size), 0.02)
        assert ("".join(left), found) == (text, set())


def test_tail_is_not_forgotten_among_many_other_keys():
    others = [{f"key{number}": "x"} for number in range(300)]
    left, found = drip([{"text": CARD[:12]}, *others, {"text": CARD[12:]}], 60)
    assert (left, found) == ([], {"card"})
    tails = [{f"key{number}": CARD[:12]} for number in range(100)]
    assert drip([*tails, *({key: "!"} for (key,) in tails)], 60)[0] == []
