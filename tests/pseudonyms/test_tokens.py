"""Tokens, their table, and putting values back."""

import hmac
import json
import tempfile
from itertools import product

import pytest

from strongroom._datasets.pseudonyms import table, tokens
from strongroom._datasets.pseudonyms.keys import Key
from strongroom._datasets.pseudonyms.reveals import Revealed
from strongroom._datasets.pseudonyms.spool import Spool, SpooledFile
from strongroom_host.gateway.scanning import scan
from strongroom_proto import pseudonyms
from strongroom_proto.v1.dataset_pb2 import Pseudonyms
from tests.pseudonyms.tools import KEY, hidden, table_of, token, values
from tests.site import fails

ANN, LEE = token("Ann"), token('Lee, "Bo"')


def test_token_is_five_bits_of_each_of_the_hmacs_first_bytes():
    digest = hmac.digest(KEY.secret, "name\0Zoë Lee".encode(), "sha256")
    body = "".join("234679abcdefghijklmnopqrstuvwxyz"[byte % 32] for byte in digest[:16])
    assert token("Zoë Lee") == f"name_{body}"
    assert KEY.id == hmac.digest(KEY.secret, b"\0key id", "sha256")[:16].hex()


@pytest.mark.parametrize(
    "spellings",
    [
        ["Ann Lee", " Ann  Lee ", "Ann\tLee", "Ann\xa0Lee", "Ann\nLee", "\ufeffAnn Lee\u200b"],
        ["Ann", "Ann\0\0"],
        ["Zo\xeb", "Zoe\u0308", "\uff3ao\xeb"],
        ["GB29NWBK60161331926819", "GB29 NWBK 6016 1331 9268 19"],
        ["14730", "14 730", "14\u202f730", "\uff11\uff14\uff17\uff13\uff10"],
        ["\u30ac", "\uff76\uff9e"],
        ["Gri\ufb03n", "Griffin"],
    ],
)
def test_spacing_and_unicode_form_change_no_token(spellings):
    assert len({*map(token, spellings)}) == 1


def test_all_else_does():
    spellings = ["Ann", "ANN", "LI NA", "LIN A", "7", "007", "1", "1.000", "10"]
    made = [*map(token, spellings), token("Ann", "city"), token("Ann", key=Key.generate())]
    assert len({each[-16:] for each in made}) == len(made)


def test_few_tokens_are_found_in_a_few_reads_of_a_table_that_outgrew_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_IN_MEMORY", 200_000)
    monkeypatch.setattr(tokens, "_REMEMBERED", 200_000)
    names = [f"Person {number}" for number in range(60_000)] + ["é" * pseudonyms.MAX_VALUE]
    made = hidden(tmp_path, "\n".join(["name", *names, *names[:5000]]))
    assert sorted(values(made).values()) == sorted(names)
    assert made.table.count(b"\n") == len(names) + 1
    reads, wanted = [], {token(name): name for name in (names[0], names[-1])}
    asked = {*wanted, token("Nobody"), token(names[1]).replace("name", "city")}
    assert pseudonyms.look_up([table_of(made.table, reads)], asked) == wanted
    assert sum(reads) < len(made.table) / 4
    assert pseudonyms.look_up([table_of(made.table, [])], values(made)) == values(made)


@pytest.mark.parametrize("data", [b"name,token\n", pseudonyms.TABLE_HEAD + b"x" * 99_999])
def test_malformed_table_is_an_error(data):
    with pytest.raises(ValueError, match=r"format|too long"):
        pseudonyms.look_up([table_of(data, [])], {ANN})


def test_spool_has_nothing_in_the_clear():
    content = b"Ann Lee," * 400_000
    with tempfile.TemporaryFile() as file:
        spooled = SpooledFile(Spool(file))
        for start in range(0, len(content), 70_001):
            spooled.write(content[start : start + 70_001])
        spooled.finish()
        (opened := spooled.open()).seek(1_048_570)
        assert opened.read() == content[1_048_570:]
        file.seek(0)
        assert b"Ann Lee" not in (stored := file.read())
        assert len(stored) > len(content)


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        ({ANN: [f"{ANN}->{LEE}s", 1, None]}, {"Ann": ['Ann->Lee, "Bo"s', 1, None]}),
        (f"first_{ANN}, {ANN.capitalize()}, {token('Cy')}", f"first_Ann, Ann, {token('Cy')}"),
        ({"Ann": 1, ANN: 2}, {"Ann": 1, f"Ann ({ANN})": 2}),
        (f"{LEE} paid, twice".encode(), b'Lee, "Bo" paid, twice'),
        (f"who,sum\r\n{LEE},1\r\n".encode(), b'who,sum\r\n"Lee, ""Bo""",1\r\n'),
        (f'{{"a": "{LEE}"}}\n{{"a": 1}}\n'.encode(), b'{"a": "Lee, \\"Bo\\""}\n{"a": 1}\n'),
    ],
)
def test_values_go_wherever_their_tokens_are(result, wanted):
    known = {ANN: "Ann", LEE: 'Lee, "Bo"'}
    assert Revealed(result=None, values=known, withheld=(), receipt_id="").apply(result) == wanted


def test_scanner_takes_no_token_for_a_secret():
    names = [str(number) for number in range(3000)]
    for kind in ("ssn", "card", "iban", "email", "hf", "github_pat"):
        made = [f"{kind}_{body}" for body in tokens.bodies_of(KEY, kind, names)]
        for text in (json.dumps({kind: made}), " paid ".join(made), "\n".join([kind, *made])):
            assert scan(text.encode()) == set()
    with fails("INVALID_ARGUMENT", "cannot be the kind"):
        pseudonyms.check(Pseudonyms(columns={"a": "sk_live"}, key_id=KEY.id))


def test_token_and_the_next_word_are_no_iban():
    def is_valid(iban):
        return int("".join(str(int(mark, 36)) for mark in iban[4:] + iban[:4])) % 97 == 1

    endings = map("".join, product(pseudonyms.ALPHABET, repeat=3))
    body = next(body for end in endings if is_valid((body := f"gb29nwbkxyzqr{end}") + "helped"))
    assert scan(f"account_{body} helped".encode()) == set()
    assert scan(f"account {body} helped".encode()) == {"iban"}
    assert scan(b"iban_gb29nwbk60161331926819 helped") == {"iban"}
