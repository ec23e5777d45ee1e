"""The two forms in which someone else's text is shown."""

import html
import json
import re
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strongroom_tower.readable import exact, readable

PERSIAN = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645"  # with a joiner
TEXTS = "Überweisung", "Иван Петров", "नमस्ते", "ที่นี่", "東京\u3000銀行", "مَرْحَبًا", PERSIAN, "😀"


def seen(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


@pytest.mark.parametrize("text", TEXTS)
def test_letters_are_readable_however_they_were_escaped(text):
    escaped = json.dumps(text)[1:-1]
    for written in (text, escaped, json.dumps(escaped)[1:-1], quote(text)):
        assert seen(readable(written)) == text
        assert "<mark" not in readable(written)


@given(st.text() | st.text("<>&\"'\\u0%8e2\u202e\u0430a\u05d0\u0301 "))
def test_exact_form_is_ascii_from_which_the_text_can_be_recovered(text):
    def letters(match):
        return "".join(chr(int(code, 16)) for code in re.findall(r"U\+(\w+)", match[1]))

    assert re.fullmatch("[\t -~]*", shown := str(exact(text)))
    assert (
        re.sub(
            "<mark>(.*?)</mark>|&[#\\w]+;",
            lambda m: letters(m) if m[1] else html.unescape(m[0]),
            shown,
        )
        == text
    )
    own_tags = '</?mark>|<mark class="mixed">|<bdi dir="rtl">|</bdi>'
    assert not {*"<>\"'"} & {*re.sub(own_tags, "", str(readable(text)))}


@pytest.mark.parametrize(
    "hidden",
    "\u202e\u2066\u200f\u061c\u200b\u200d\u00ad\ufe0f\u034f\u3164\U000e0041\U000e0100\x85\ud800",
)
def test_what_is_invisible_is_spelt_out_in_the_readable_form_too(hidden):
    for written in (hidden, json.dumps(hidden)[1:-1]):
        assert seen(readable(f"é{written}é")) == f"é<U+{ord(hidden):04X}>é"


def test_marks_cannot_be_piled_up_or_put_on_punctuation():
    assert seen(readable("a" + "\u0301" * 6)) == "a" + "\u0301" * 4 + "<U+0301>" * 2
    assert seen(readable("=\u0338")) == "=<U+0338>"


@pytest.mark.parametrize("text", [r"\u0022,\u0022to\u0022:", "%26to%3Dme", r"C:\\temp", "%FF%FE"])
def test_no_escape_is_decoded_into_ascii_or_into_what_it_is_not(text):
    assert readable(text) == exact(text)


def test_word_that_mixes_alphabets_is_marked():
    assert '<mark class="mixed">p\u0430ypal</mark>' in readable(r"to p\u0430ypal.com")
    assert "<mark" not in readable("Hello\\n" + "Иван" + "%2C" + "Иван IBM東京")


def test_fields_that_run_from_right_to_left_keep_their_order():
    payer, payee = "שרה כהן", "דוד"
    for line in (f'["{payer}", "{payee}"]', f"{payer},{payee}"):
        assert re.findall('<bdi dir="rtl">(.*?)</bdi>', readable(line)) == [payer, payee]
