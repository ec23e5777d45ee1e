"""What the analyst gives pandas. test_analyst.py runs the whole agent."""

import csv
import io
import re
from decimal import Decimal

import pytest

from examples.analyst.reading import write_plain_copy
from strongroom_enclave.testing import FakeContext
from tests.shared import shared


def read(ledger, **options):
    ctx, copy = FakeContext(inputs={"ledger": ledger}), io.StringIO()
    types = write_plain_copy(lambda: ctx.open("ledger"), copy, **options)
    return types, list(csv.reader(io.StringIO(copy.getvalue())))


def case(name):
    return shared(f"cases/ledgers/analyst-{name}.csv")


def column(cells, separator=";", **options):
    rows = "".join(f'acme{separator}"{cell}"\n' for cell in cells.split("|"))
    types, rows = read(f"payee{separator}booked\n{rows}", **options)
    return types["booked"], "|".join(row[1].removesuffix(" 00:00:00") for row in rows)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("blank-rows", {}),
        ("mixed-line-ends", {}),
        ("utf16", {}),
        ("decimal-comma", {}),
        ("month-first", {"dates": "month first"}),
    ],
)
def test_shared_case_has_five_rows_and_their_sum(name, options):
    types, rows = read(case(name), **options)
    assert types == {"payee": "string", "booked": "datetime", "value": "float64"}
    assert (len(rows), sum(Decimal(row[2]) for row in rows)) == (5, Decimal("15086.40"))
    assert rows[0][1].startswith("2026-03-04")


@pytest.mark.parametrize(
    ("name", "said"),
    [("total-row", "line 7 looks like a total"), ("month-first", "line 2 has an ambiguous date")],
)
def test_shared_case_is_refused(name, said):
    with pytest.raises(ValueError, match=said):
        read(case(name))


@pytest.mark.parametrize(
    ("cells", "kind", "plain"),
    [
        ("1|-20|n/a", "Int64", "1|-20|"),
        ("1,900.25|1,250|$5", "float64", "1900.25|1250|5"),
        ("1.900,25|1.250|1\u00a0000,5 €", "float64", "1900.25|1250|1000.5"),
        ("(75.10)|75.10-|\u221275.10|0.00", "float64", "-75.10|-75.10|-75.10|0.00"),
        ("3/4/2026|31/01/2026", "datetime", "2026-04-03|2026-01-31"),
        ("3/4/26|1/31/26", "datetime", "2026-03-04|2026-01-31"),
        ("31.01.2026|2026/03/04|4 Mar 2026", "datetime", "2026-01-31|2026-03-04|2026-03-04"),
        ("2026-03-04T01:30:00+02:00", "datetime", "2026-03-03 23:30:00"),
        ("1001|007|A17", "string", "1001|007|A17"),
        ("12345678901234567890|1", "string", "12345678901234567890|1"),
        ("20-45-77|40-47-84", "string", "20-45-77|40-47-84"),
        ("Jan 2026|NA|Lo\u0308w ", "string", "Jan 2026|NA|L\u00f6w"),
    ],
)
def test_column_is_read_in_the_one_way_that_fits_it(cells, kind, plain):
    assert column(cells) == (kind, plain)


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        ("5|1.770", "line 3 has an ambiguous number"),
        ("5.50|6.25|7,75", "line 4 .* not a plain number"),
        ("5|about 77|6", "line 3 .* not a plain number"),
        ("EUR|5.50|6.25", "line 2 .* not a plain number"),
        ("$5|€77", "line 3 has a second currency"),
        ("31/01/2026|1/31/2026", "line 3 .* not a plain date"),
        ("2026-03-04|2026-02-30", "line 3 .* not a plain date"),
        ("1/1/2026|3.4.2026", "line 3 has an ambiguous date"),
        ("26-03-04", "line 2 has an ambiguous date"),
        ("26/01/02|26/01/30", "line 2 has an ambiguous date"),
        ("46077|46085", "line 2 .* number for a date"),
    ],
)
def test_column_that_could_be_misread_is_refused_unless_it_is_kept_as_text(cells, said):
    with pytest.raises(ValueError, match=f"{said}.*column 2") as caught:
        column(cells)
    assert not re.search("acme|77|2026", str(caught.value))
    assert column(cells, text_columns=["Booked"]) == ("string", cells)


def test_point_marks_decimals_where_commas_separate_cells():
    assert column("5|1.250", separator=",") == ("float64", "5|1.250")


@pytest.mark.parametrize(
    ("ledger", "said"),
    [
        ("\n,\n", "is empty"),
        ("acme,120.50\nb,5\n", "line 1 .* must name the columns"),
        ("March,\npayee,value\na,5\n", "line 1 must give each column a name"),
        ("value,Value\n1,2\n", "line 1 must give each column a name"),
        ("March\n\npayee,value\n", "line 3 has 2 cells"),
        ('payee,value\n"a\nb",1\nc,1,900.25\n', "line 4 has 3 cells"),
        ('payee,value\n"a,1\nb,2\n', "line 2 has a quote"),
        ("payee,memo\na,b\npayee,memo\n", "line 3 repeats the header"),
        ("payee,value\nTOTAL,9\na,5\n", "line 2 looks like a total"),
        ("payee,value\na,5\na Total,5\nb,1\n", "line 3 looks like a total"),
        ("payee,in,out\na,5,1\nb,6,1\n,11,2\nc,1,1\n", "line 4 looks like a total"),
        ("payee,value\na,5\nb,6\nc,1\nSumme,12\n,\n", "line 5 is the sum"),
    ],
)
def test_row_that_is_not_a_payment_is_refused(ledger, said):
    with pytest.raises(ValueError, match=said):
        read(ledger)


def test_payments_that_only_resemble_totals_are_kept():
    ledger = "sep=,\n,id, the  payee ,value,\n0,1,a,100,\n1,2,Total Wine,250,\n,,,-,\n2,3,,70,\n"
    types, rows = read(ledger)
    assert (list(types), len(rows)) == (["column1", "id", "the payee", "value"], 3)
    assert len(read("payee,value\na,100\nb,200\nc,300\n")[1]) == 3
