"""CSV and Parquet as people save them."""

import io
import sys
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from strongroom._datasets import pseudonyms
from tests.pseudonyms.tools import hidden, rows, token, values
from tests.shared import shared
from tests.site import fails

LEDGER = 'id,name,memo\n1,"Lee, Ann",rent\n2,,"two\nlines"\n3,Zoë,\n'
WANTED = [["1", token("Lee, Ann"), "rent"], ["2", "", "two\nlines"], ["3", token("Zoë"), ""]]


@pytest.mark.parametrize(
    "content",
    [
        LEDGER,
        LEDGER.rstrip(),
        LEDGER.replace("\n", "\r\n"),
        LEDGER.replace("\n", "\r"),
        LEDGER.replace("rent\n", "rent\n\n  \n") + "\n",
        LEDGER.replace(',"', ', "').replace("2,,", "2, ,"),
        LEDGER.replace("name", '" NAME "'),
        f"\n,,\n{LEDGER}",
        f"sep=,\n{LEDGER}",
        *(LEDGER.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
    ],
)
def test_csv_gives_the_same_however_it_was_saved(tmp_path, content):
    made = hidden(tmp_path, content)
    assert rows(made)[1:] == WANTED
    assert values(made) == {token("Lee, Ann"): "Lee, Ann", token("Zoë"): "Zoë"}
    assert made.warnings == []


@pytest.mark.parametrize("mark", ";\t|")
def test_delimiter_is_found_and_kept(tmp_path, mark):
    made = hidden(tmp_path, f"name{mark}sum, in EUR, net\nLee, Ann{mark}1,5\n")
    assert rows(made, mark) == [["name", "sum, in EUR, net"], [token("Lee, Ann"), "1,5"]]


def test_kinds_join_columns_and_dropped_ones_go(tmp_path):
    content = 'payer,payee,Full Name,"born, on"\n7,8,7,1980\n8,7,Bo,1990\n'
    made = hidden(tmp_path, content, "payer=account,Payee=account,full name", '"born, on"')
    seven, eight = token("7", "account"), token("8", "account")
    assert rows(made) == [
        ["payer", "payee", "Full Name"],
        [seven, eight, token("7", "full_name")],
        [eight, seven, token("Bo", "full_name")],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("id,nmae\n1,Ann\n", "no column 'name'"),
        ("name,Name \nAnn,Bo\n", "2 columns named 'name'"),
        ('id,name\n"a\nb",Ann\n1,900,Bo\n', "3 cells, but its header has 2, on line 4"),
        ("id,name\n" + "1,Ann\n" * 3000 + "Bo\n", "1 cell, .* on line 3002"),
        ('id,name\n1,Ann\n2,"Bo\n3,Cy\n', "not closed.* on line 3"),
        ('name,memo\nAnn,"a\nBo,b\nCy,c"\n', "whole rows, on line 2"),
        ("Statement for Ann\n\nid,name\n1,Bo\n", "above its header, which is on line 3"),
        ("id,name\n1,Ann\nname,id\nBo,2\n", "header again, on line 3"),
        ("\ufeffid,name\n1,Ann\n\ufeffname,id\nBo,2\n", "header again, on line 3"),
        ('"id","name"\n1,Ann\n\ufeff"name","id"\nBo,2\n', "header again, on line 3"),
        ("id,name\n1,Ann\nName ,ID\nBo,2\n", "header again, on line 3"),
        ("name,sum\nAnn,1\nTotal,1\n,\n", "totals, on line 3"),
        ("name\nAnn\n1.23457E+11\n", "rounded.* on line 3"),
        (f"name\n{'a' * 4001}\n", "over 4,000 characters"),
        ("name\nZoë\n".encode("cp1252"), "nor text in UTF-8"),
        (b"PAR1\x15 and no more", "cannot be read as Parquet"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_doubtful_file_is_refused_with_its_cause(tmp_path, content, cause):
    with fails("INVALID_ARGUMENT", cause):
        hidden(tmp_path, content)


@pytest.mark.parametrize("path", ["Name=Cy/a.csv", "Ann Lee.csv", "Ann%20Lee/a.csv"])
def test_path_that_holds_a_value_is_refused(tmp_path, path):
    with fails("INVALID_ARGUMENT", "in its path|named after a value"):
        hidden(tmp_path, "name\nAnn Lee\n", path=path)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("name,payee\nAnn Lee,Cy\nBo,Ann Lee\n", "'payee' holds values"),
        ("name,other\n1,2\n2,3\n3,1\n", "'other' holds values"),
        ("name,memo\nAnn Lee,rent\nBo,owed to Ann Lee.\n", "'memo' holds values"),
        ("name\n250\n250.0\n", "2 values of the kind 'name' differ"),
        ("name\n250.0\n\n7.0\n", "'name' end in .0"),
        ("name\nDune\nDUNE\nElm\n", "2 values of the kind 'name' differ"),
    ],
)
def test_values_that_stay_readable_or_split_are_warned_of(tmp_path, content, warning):
    (said,) = hidden(tmp_path, content).warnings
    assert warning in said


def test_small_numbers_that_are_also_accounts_raise_no_false_alarm(tmp_path):
    ledger = shared("data/amlsim/transactions.csv").read_bytes()
    (said,) = hidden(tmp_path, ledger, "sourceNodeId").warnings
    assert "'targetNodeId' holds values" in said


def test_grown_file_starts_with_the_same_bytes_and_tables_only_what_is_new(tmp_path):
    old = "name\n" + "\n".join(f"Person {number}" for number in range(2048))
    before = hidden(tmp_path, old)
    after = hidden(tmp_path, f"{old}\nPerson 1\nAnn\n", held=len(before.data))
    assert after.data.startswith(before.data)
    assert values(after) == {token("Ann"): "Ann"}


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def test_parquet_keeps_no_value_in_statistics_dictionaries_or_metadata(tmp_path):
    names = pa.DictionaryArray.from_arrays([0, None, 1], ["Ann Lee", " ", "Unused Name"])
    fields = [
        pa.field("Name", names.type, metadata={"example": "Ann Lee"}),
        pa.field("born", pa.string()),
        pa.field("sums", pa.list_(pa.int8()), metadata={"of": "Ann Lee"}),
    ]
    schema = pa.schema(fields, metadata={"pandas": '{"attrs": "Ann Lee"}'})
    table = pa.table([names, ["1980-05-06"] * 3, [[1], [], None]], schema=schema)
    made = hidden(tmp_path, parquet(table, row_group_size=2), drop="born", path="a")
    read = pq.read_table(io.BytesIO(made.data))
    assert read.to_pydict() == {"Name": [token("Ann Lee"), None, ""], "sums": [[1], [], None]}
    assert not any([read.schema.metadata, *(field.metadata for field in read.schema)])
    assert not any(each in made.data for each in (b"Ann Lee", b"Unused", b"1980"))
    assert values(made) == {token("Ann Lee"): "Ann Lee"}
    assert hidden(tmp_path, parquet(table, row_group_size=2), drop="born").data == made.data


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (pa.array([2**62, None]), str(2**62)),
        (pa.array([14730.0, float("nan")]), "14730"),
        (pa.array([1e15, None]), "1000000000000000"),
        (pa.array([0.1, None], pa.float32()), "0.1"),
        (pa.array([Decimal("14730"), None]), "14730"),
        (pa.array([Decimal("14730.0000"), None]), "14730"),
        (pa.array([Decimal("0E-10"), None]), "0"),
        (pa.array([Decimal("1.10"), None]), "1.10"),
        (pa.array([date(1980, 5, 6), None]), "1980-05-06"),
        (pa.array([datetime(1980, 5, 6), None], pa.timestamp("ns")), "1980-05-06"),  # noqa: DTZ001
        (pa.array(["Ann", None], pa.large_string()), "Ann"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_value_has_the_token_of_its_text(tmp_path, array, text):
    made = hidden(tmp_path, parquet(pa.table({"name": array})))
    assert pq.read_table(io.BytesIO(made.data))["name"].to_pylist() == [token(text), None]
    assert values(made) == {token(text): text}


@pytest.mark.parametrize(
    ("value", "cause"), [(["Ann"], "no single text form"), (2.0**53, "be exact")]
)
def test_parquet_column_without_exact_text_is_refused(tmp_path, value, cause):
    with fails("INVALID_ARGUMENT", cause):
        hidden(tmp_path, parquet(pa.table({"name": [value]})))


def test_parquet_index_that_repeats_the_names_is_warned_of(tmp_path):
    table = pa.table({"name": ["Ann Lee"], "__index_level_0__": ["Ann Lee"]})
    assert "'__index_level_0__' holds" in hidden(tmp_path, parquet(table)).warnings[0]


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "strongroom._datasets.pseudonyms.parquet_files", raising=False)
    monkeypatch.delattr(pseudonyms, "parquet_files", raising=False)
    with fails("UNSUPPORTED", "pyarrow") as refusal:
        hidden(tmp_path, b"PAR1\x15")
    assert "[parquet]" in refusal.value.hint
