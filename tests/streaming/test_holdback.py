"""Which pieces may leave, however the text was cut and whenever it paused."""

import base64
import gzip
import json
import random
from itertools import pairwise

import pytest

from strongroom_enclave.results import encode
from strongroom_host.gateway.holdback import Holdback
from strongroom_host.gateway.scanning import BUILT_IN, scan
from strongroom_wire.pieces import frame
from tests.gateway.test_scanning import BINARY, CARD, REDACTABLE, VALUES

SENSITIVE = [(kind, value) for kind in BUILT_IN for value in VALUES[kind]]
IDS = [f"{kind}-{number}" for number, (kind, _) in enumerate(SENSITIVE)]
SHAPES = {
    "string": lambda number, text: [text],
    "bytes": lambda number, text: [text.encode()],
    "object": lambda number, text: [{"type": "token", "index": number, "text": text, "id": "a"}],
    "amid progress": lambda number, text: [{"delta": {"text": text}}, {"status": "thinking"}],
    "in turns": lambda number, text: [{"index": 0, "text": text}, {"index": 1, "text": "and "}],
    "changing shape": lambda number, text: [{"text": text} if number % 2 else text],
}


def framed(value):
    return frame(*encode(value))


def cut(text, size=3):
    return [text[start : start + size] for start in range(0, len(text), size)]


def drip(values, pauses=lambda: True):
    """What leaves before the scanner finds something, and what it finds once the result has come.

    Pieces with no pause between them are scanned together.
    """
    holdback, left = Holdback(), 0
    for end in range(1, len(values) + 1):
        if pauses() or end == len(values):
            holdback.feed([*map(framed, values[holdback.count : end])])
            if not holdback.found:
                left = max(left, holdback.clear)
    return values[:left], holdback.found | holdback.found_with(framed(None))


def cut_at_random(text, chance):
    places = range(1, len(text))
    count = min(len(places), chance.choice([1, 3, 20, 50]))
    edges = [0, *sorted(chance.sample(places, count)), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize(("kind", "value"), SENSITIVE, ids=IDS)
def test_nothing_of_a_value_leaves_though_the_model_pauses_after_each_token(kind, value):
    for size in (1, 3, 7):
        left, found = drip(["It is: ", *cut(value, size), " as ", "asked."])
        assert (left, kind in found) == (["It is: "], True)


@pytest.mark.parametrize("seed", range(4))
def test_what_leaves_is_a_prefix_of_the_text_before_the_value_for_any_cuts_and_pauses(seed):
    chance = random.Random(seed)
    words = "the", "Zoë", "paid", "2027", "4,500.50", "in", "GB", "sk", "ring:", "(see", "e.g."
    for kind, value in SENSITIVE:
        before = "".join(word + chance.choice(" \n") for word in chance.choices(words, k=4)) + "is "
        text = before + value + chance.choice(["", ".", ", as asked.", "\nDone\n"])
        assert kind in scan(text.encode())
        shape = chance.choice([*SHAPES])
        parts = cut_at_random(text.encode() if shape == "bytes" else text, chance)
        wrap = SHAPES["string" if shape == "bytes" else shape]
        groups = [wrap(number, part) for number, part in enumerate(parts)]
        often = chance.choice([0.1, 0.5, 1])
        values = [piece for group in groups for piece in group]
        left, found = drip(values, lambda often=often: chance.random() < often)
        seen = parts[: -(-len(left) // len(groups[0]))]
        joined = b"".join(seen) if shape == "bytes" else "".join(seen).encode()
        assert (before.encode().startswith(joined), kind in found) == (True, True), (shape, parts)


@pytest.mark.parametrize("name", [*REDACTABLE, "UTF-16", "big-endian UTF-16"])
def test_nothing_of_an_encoded_value_leaves(name):
    for value in ("4111 1111 1111 1111", "jane.doe@example.com"):
        encoded = (REDACTABLE | BINARY)[name](value.encode())
        left, found = drip([b"It is: ", *cut(encoded), b" as asked."])
        assert (left, bool(found)) == ([b"It is: "], True)


def test_gap_or_letter_that_is_cut_between_its_bytes_ends_no_tail():
    for value in ("4111\u20091111\u20091111\u20091111", "JOSÉ@example.com"):
        left, found = drip(cut(value.encode(), 1))
        assert (left, bool(found)) == ([], True)


@pytest.mark.parametrize("text", [f"Order {CARD}2345 is in.\n", "See logo@2x.png for it.\n"])
def test_pause_does_not_make_a_value_of_what_only_begins_like_one(text):
    assert not scan(text.encode())
    for pauses in (lambda: True, lambda: False):
        assert drip(cut(text, 1), pauses) == (cut(text, 1), set())


@pytest.mark.parametrize("rest", [["x"], ["x" * 300_000, "x"]])
def test_value_that_ends_inside_the_last_word_keeps_its_start_back(rest):
    assert drip([*cut("4111 1111 1111 111"), "1x", *rest]) == ([], {"card"})


def test_match_in_a_very_long_word_is_not_forgotten():
    left, found = drip(["step 1", *cut("4111 1111 1111 111"), "1X", "X" * 8180, "X", " "])
    assert (left, found) == (["step 1"], {"card"})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value", [CARD, "AKIA" + "Q7" * 8, "bonbon@example.com"])
def test_value_is_followed_through_each_shape_of_piece(shape, value):
    left, found = drip([piece for pair in enumerate(cut(value)) for piece in SHAPES[shape](*pair)])
    assert (left, bool(found)) == ([], True)


@pytest.mark.parametrize("before", ["working", "step 1", "Finished step 1.", "ok"])
@pytest.mark.parametrize("after", ["done", "Done", "2 rows left"])
def test_messages_on_either_side_do_not_hide_a_value(before, after):
    values = CARD, "DE89370400440532013000", "sk" + "-ant-api03-" + "aB3" * 30, "ann@example.com"
    for value in values[: 3 if after[0].isdigit() else 4]:
        assert drip([before, *cut(value), after], lambda: False)[1], value


def test_label_or_encoding_that_began_many_pieces_ago_still_counts():
    packed = gzip.compress(random.Random(1).randbytes(9000).hex().encode() + f" {CARD}".encode())
    assert "card" in drip(cut(base64.b64encode(packed).decode(), 2000))[1]
    assert drip(["Her SSN is ", *cut("078 05 1120")]) == (["Her SSN is "], {"ssn"})


@pytest.mark.parametrize(
    "result", [CARD[12:], int(CARD[12:]), CARD[12:].encode(), {"ok": "yes", "text": CARD[12:]}]
)
def test_result_can_complete_a_tail(result):
    holdback = Holdback()
    holdback.feed([framed({"text": text}) for text in cut(CARD[:12])])
    assert (holdback.found, holdback.clear) == (set(), 0)
    assert holdback.found_with(framed(result)) == {"card"}
    assert holdback.found_with(framed("Nothing.")) == set()


@pytest.mark.parametrize(
    "message",
    [
        *("Reading\n", "Done!", "Reading...", "two words ", 4111, {"rows": 4111111}, None, ""),
        {"stage": "reading", "file": "ledger.csv", "day": "2027-01-31"},
        {"row": {"payer": "ann", "amount": "12.50", "score": "0.4111111111111"}},
        {"progress": ["step", "4"]},
        {"id": "0b0e4b1e-8f0a-4c1d-9e21-411111111111"},
        {"type": "token", "text": "and "},
    ],
)
def test_progress_and_whole_words_leave_at_once(message):
    assert drip([message]) == ([message], set())
    assert drip([message] * 3) == ([message] * 3, set())


@pytest.mark.parametrize(
    "piece",
    ["jane", "jane.", {"any": "jane"}, {"progress": 0.5, "text": "jane"}, {"status": CARD[:12]}],
)
def test_what_may_be_the_start_of_a_value_waits(piece):
    assert drip([piece, {"stage": "next"}]) == ([], set())


def stalled(values):
    """What leaves if the stream stalls after every piece."""
    holdback, left = Holdback(), 0
    for value in values:
        holdback.feed([framed(value)])
        holdback.excuse_plain_words()
        left = left if holdback.found else max(left, holdback.clear)
    return values[:left]


@pytest.mark.parametrize(
    "messages",
    [
        ["Reading", "Scoring", "Done."],
        ["Read the ledger.", "Found 12 rings.", "OK"],
        ["step 1", "step 2", "3/10", "at 50%"],
        [{"message": "part-0"}, {"message": "part-1"}, {"message": "Prüfung"}],
    ],
)
def test_message_that_ends_in_a_plain_word_leaves_a_stalled_stream(messages):
    for count in range(1, len(messages) + 1):
        assert stalled(messages[:count]) == messages[:count]


@pytest.mark.parametrize(
    ("pieces", "left"),
    [
        ([*CARD], CARD[:4]),
        (cut(CARD), CARD[:3]),
        (cut(CARD, 6), ""),
        ([*"078-05-1120"], "078"),
        (["jane", ".doe", "@example.com"], "jane"),
        (["jane.", "doe", "@example.com"], "jane."),
        (["jane.doe", "@example.com"], ""),
        (["jane_doe", "@example.com"], ""),
        (cut("AKIA" + "QZ" * 8, 4), "AKIA"),
        (cut("DE89370400440532013000", 4), ""),
        (cut(base64.b64encode(CARD.encode()).decode(), 4), ""),
    ],
)
def test_stalled_stream_lets_out_no_more_than_a_plain_word_or_four_digits(pieces, left):
    assert "".join(stalled(pieces)) == left


def test_tokens_are_one_behind_even_if_an_index_counts_them():
    for shape in ("string", "object"):
        values = [SHAPES[shape](number, " word")[0] for number in range(200)]
        assert drip(values) == (values[:-1], set())


def test_ordinary_answer_is_not_mistaken_or_held_to_its_end():
    numbers = random.Random(2)
    rows = [{"score": numbers.random(), "sum": numbers.randrange(10**8) / 100} for _ in range(60)]
    text = f"In 2027, these were the largest: {json.dumps(rows)}\n"
    assert not scan(text.encode())
    for size in (3, 4):
        left, found = drip(cut(text, size))
        assert ("".join(left), found) == (text, set())


def test_tail_is_not_forgotten_among_many_other_keys():
    others = [{f"key{number}": "x"} for number in range(300)]
    left, found = drip([{"text": CARD[:12]}, *others, {"text": CARD[12:]}])
    assert (left, found) == ([], {"card"})
    tails = [{f"key{number}": CARD[:12]} for number in range(100)]
    assert drip([*tails, *({key: "!"} for (key,) in tails)])[0] == []
