"""Values that must not merge, stay readable or be lost, and files that a value must not break."""

import csv
import io
import json
from xml.dom import minidom

import pyarrow as pa
import pyarrow.csv
import pytest

from strongroom._datasets.pseudonyms import columns, hidden_files, tokens
from strongroom._datasets.pseudonyms.reveals import Revealed
from tests.pseudonyms.test_files import parquet
from tests.pseudonyms.tools import KEY, hidden, rows, token, values
from tests.site import fails, write_files

VALUE = 'Lee, "Bo" & Co | <UK>'
LEE = token(VALUE)


@pytest.mark.parametrize(
    "pair",
    [
        ("12 5TH AVE", "1 25TH AVE"),
        ("FLAT 1 12 HIGH ST", "FLAT 11 2 HIGH ST"),
        ("12 3456789", "123 456789"),
        ("008", "008.0"),
        ("250", "250.0"),
        ("1.1", "1.10"),
        ("10\xb2", "102"),
        ("1\xbd", "11\u20442"),
        ("\u2460\u2461", "12"),
        ("1234 5", "12 345"),
        ("1\x0023", "12\x003"),
    ],
)
def test_different_values_are_each_revealed_as_themselves(tmp_path, pair):
    made = hidden(tmp_path, "\n".join(["name", *pair]))
    assert tuple(values(made)[cell] for (cell,) in rows(made)[1:]) == pair


@pytest.mark.parametrize("code", ["4111 1111 1111 1111", "3782 822463 10005", "+44 20 7946 0958"])
def test_cards_and_telephone_numbers_may_be_grouped(code):
    assert token(code) == token(code.replace(" ", ""))


@pytest.mark.parametrize("mark", ["NULL", "\\N", "N/A", "#N/A", "NaN", "-"])
def test_missing_values_do_not_become_one_party(tmp_path, mark):
    made = hidden(tmp_path, f"name,memo\n{mark},{mark}\n{mark} ,a\nNull,b\n")
    assert [row[0] for row in rows(made)[1:]] == [mark, mark, token("Null")]
    assert (values(made), made.warnings) == ({token("Null"): "Null"}, [])


@pytest.mark.parametrize(
    "path",
    [
        "GB29NWBK60161331926819_2026-01.csv",
        "statement-ann-lee.csv",
        "Ann_Lee/a.csv",
        "Ann Lee.2026.csv",
        "for Okafor.csv",
    ],
)
def test_value_within_a_path_is_refused(tmp_path, path):
    with fails("INVALID_ARGUMENT", "named after a value"):
        hidden(tmp_path, "name\nAnn Lee\nOkafor\nGB29 NWBK 6016 1331 9268 19\n", path=path)


def test_ordinary_path_is_not_taken_for_a_value(tmp_path):
    content = "name\nData\nPart\n2026\n202601\n"
    assert len(values(hidden(tmp_path, content, path="data/2026-01/part-00000.csv"))) == 4


def test_path_is_refused_for_a_value_in_a_later_file_or_in_a_long_one(tmp_path, monkeypatch):
    files = {"Ann Lee.csv": "name\nBo\n", "people.csv": "name\nAnn Lee\n"}
    write_files(tmp_path, files)
    paths = {name: tmp_path / name for name in files}
    chosen = columns.parse(["name"], [])
    with fails("INVALID_ARGUMENT", "Lee.csv is named after"), hidden_files.hide(paths, chosen, KEY):
        pass
    monkeypatch.setattr(tokens, "_REMEMBERED", 1000)
    with fails("INVALID_ARGUMENT", "named after a value"):
        hidden(tmp_path, "name\nAnn Lee\n" + "\n".join(map(str, range(3000))), path="Ann Lee.csv")


@pytest.mark.parametrize("hide", ["", "id"])
@pytest.mark.parametrize("as_parquet", [False, True])
def test_dropped_value_is_sought_in_paths_and_other_columns(tmp_path, hide, as_parquet):
    content = "id,name,memo\n1,Bo,rent\n2,Ann Lee,owed to Ann Lee\n"
    if as_parquet:
        content = parquet(pyarrow.csv.read_csv(io.BytesIO(content.encode())))
    (said,) = hidden(tmp_path, content, hide, drop="name").warnings
    assert "'memo' holds values" in said
    with fails("INVALID_ARGUMENT", "named after a value"):
        hidden(tmp_path, content, hide, drop="name", path="statement-ann-lee.csv")


@pytest.mark.parametrize(
    "nested",
    [
        pa.array([["Ann Lee"], None]),
        pa.array([{"who": "Ann Lee", "is_new": True}, None]),
        pa.array([[("who", "Ann Lee")], None], pa.map_(pa.string(), pa.string())),
        pa.array([b"Ann Lee", None]),
    ],
)
def test_values_are_sought_within_lists_structs_maps_and_bytes(tmp_path, nested):
    content = parquet(pa.table({"name": ["Ann Lee", "Bo"], "more": nested}))
    assert "'more' holds" in hidden(tmp_path, content).warnings[0]
    assert "'name' holds" in hidden(tmp_path, content, "", drop="more").warnings[0]


def test_dropped_flag_raises_no_false_alarm(tmp_path):
    assert hidden(tmp_path, "pep,fraud\n0,1\n1,0\n", "", drop="pep").warnings == []


def test_second_header_is_refused_when_columns_are_only_dropped(tmp_path):
    with fails("INVALID_ARGUMENT", "header again"):
        hidden(tmp_path, "id,name\n1,Ann\nname,id\nBo,2\n", "", drop="name")


def from_pandas(content, **metadata):
    return parquet(pa.table(content).replace_schema_metadata({"pandas": json.dumps(metadata)}))


@pytest.mark.parametrize("options", [{}, {"pseudonymise": "", "drop": "name"}])
def test_pandas_index_that_copies_a_chosen_column_is_refused(tmp_path, options):
    index = "__index_level_0__"
    content = from_pandas(
        {"name": ["Ann"], "sum": [1], index: ["Ann"]},
        index_columns=[index],
        columns=[{"name": "name", "field_name": name} for name in ("name", index)],
    )
    with fails("INVALID_ARGUMENT", "'name' as its pandas index"):
        hidden(tmp_path, content, **options)
    assert b"Ann" not in hidden(tmp_path, content, drop=index).data


def test_pandas_index_that_is_only_in_the_metadata_is_not_lost(tmp_path):
    index = {"kind": "range", "name": "id", "start": 101, "stop": 102, "step": 1}
    with fails("INVALID_ARGUMENT", "'id' only"):
        hidden(tmp_path, from_pandas({"name": ["Ann"]}, index_columns=[index]))
    unnamed = from_pandas({"name": ["Ann"]}, index_columns=[index | {"name": None}])
    assert values(hidden(tmp_path, unnamed)) == {token("Ann"): "Ann"}


def revealed(text, value=VALUE):
    known = Revealed(result=None, values={LEE: value}, withheld=(), receipt_id="")
    assert known.apply({"a": [text]}) == {"a": [known.apply(text.encode()).decode()]}
    return known.apply(text)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("who,sum\n@,5\n", 'who,sum\n"Lee, ""Bo""",5\n'),
        ("@,5", '"Lee, ""Bo""",5'),
        ("@,100", '"Lee, ""Bo""",100'),
        ("\ufeff@,5\r\n", '\ufeff"Lee, ""Bo""",5\r\n'),
        ("Report\na,b,c\n1,paid @\n", 'Report\na,b,c\n1,"paid Lee, ""Bo"""\n'),
        ('"a","b"\n"to\n@, ""x""",5', '"a","b"\n"to\nLee, ""Bo"", ""x""",5'),
        ('"who"\n"@"\n', '"who"\n"Lee, ""Bo"""\n'),
        ("who, sum\n@, 5\n", 'who, sum\n"Lee, ""Bo""", 5\n'),
        ("See @:\n```\na,b\n@,5\n```", 'See Lee, "Bo":\n```\na,b\n"Lee, ""Bo""",5\n```'),
        ("@", 'Lee, "Bo"'),
        ("@, @ and others", 'Lee, "Bo", Lee, "Bo" and others'),
        ("@ paid 1,000.\n@ got 2,000.", 'Lee, "Bo" paid 1,000.\nLee, "Bo" got 2,000.'),
        ("- @ paid 1.234,56 or 1,00,000", '- Lee, "Bo" paid 1.234,56 or 1,00,000'),
        ("1,2,@", '1,2,"Lee, ""Bo"""'),
        ("| a | b |\n|---|---|\n| @ | 1 |", '| a | b |\n|---|---|\n| Lee, "Bo" | 1 |'),
    ],
)
def test_values_are_quoted_in_rows_of_csv_and_not_in_prose(text, wanted):
    assert revealed(text.replace("@", LEE), 'Lee, "Bo"') == wanted.replace("@", 'Lee, "Bo"')


@pytest.mark.parametrize("value", ["=1+1", "@SUM(A1)", "+44 20 7946 0958", "-2+3"])
def test_revealed_cell_is_no_formula(value):
    assert revealed(f"who,sum\n{LEE},-5\n", value) == f"who,sum\n'{value},-5\n"
    assert revealed(LEE, value) == value


def test_agents_formula_does_not_run_on_a_value_and_a_number_stays_one():
    assert revealed(f"1,=F({LEE})", "Ann") == "1,'=F(Ann)"
    assert revealed(f"1,{LEE}", "-5") == "1,-5"


@pytest.mark.parametrize("mark", ";\t|")
@pytest.mark.parametrize("header", ["sum", "sum, net"])
def test_revealed_csv_keeps_its_cells_with_any_delimiter(mark, header):
    text = revealed(f"who{mark}{header}\n{LEE}{mark}1,5\n")
    assert text.split(mark, 1)[1].startswith(f'{header}\n"Lee, ""Bo""')
    assert [*csv.reader(io.StringIO(text), delimiter=mark)] == [["who", header], [VALUE, "1,5"]]


def test_revealed_csv_of_one_column_keeps_one():
    assert [*csv.reader(io.StringIO(revealed(f"who\n{LEE}\n")))] == [["who"], [VALUE]]


def test_revealed_json_stays_valid_however_it_is_laid_out():
    assert json.loads(revealed(f'{{"a": 1,\n "b": "{LEE}"}}')) == {"a": 1, "b": VALUE}
    lines = revealed(f'["{LEE}"]\n["{LEE}"]\n').splitlines()
    assert [*map(json.loads, lines)] == [[VALUE]] * 2


def test_revealed_value_is_no_markup_in_a_chart():
    chart = minidom.parseString(revealed(f'<svg id="{LEE}">{LEE}</svg>')).documentElement
    assert chart.getAttribute("id") == chart.firstChild.data == VALUE
