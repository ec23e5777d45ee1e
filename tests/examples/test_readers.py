"""The examples read a CSV file as a spreadsheet saves it, or say which line is wrong."""

import io
import re
import runpy

import pytest

from strongroom._datasets.sources.csv_warnings import oddities
from strongroom_enclave.testing import FakeContext
from tests.shared import CHECKOUT, shared

template = runpy.run_path(CHECKOUT / "cli/strongroom_cli/template/agent.py.in")["main"]
rings = runpy.run_path(CHECKOUT / "examples/joint/rings/rings.py")["main"]
aml = runpy.run_path(CHECKOUT / "examples/aml/agent.py")["main"]
read_names = runpy.run_path(CHECKOUT / "examples/screening/agent/screen/names.py")["read_names"]

HEADER = "sourceNodeId,targetNodeId,value\n"


def case(name):
    return shared(f"cases/ledgers/{name}.csv")


def large(ledger, over=500):
    return template(FakeContext({"over": over}, {"ledger": ledger}))["large"]


def patterns(ledger, **task):
    return aml(FakeContext({"senders": 2} | task, {"ledger": ledger}))


def names(text, what="payees"):
    return read_names(io.StringIO(text), what)


def test_template_on_the_shared_cases():
    assert large(case("template-blank-row")) == 3
    with pytest.raises(ValueError, match="line 3 has 3 cells"):
        large(case("template-ragged-row"))
    with pytest.raises(ValueError, match="line 7 looks like a total"):
        large(case("template-total-row"))


@pytest.mark.parametrize(
    ("ledger", "count"),
    [
        ("\n,\n Payee , VALUE \n\na, 900 \n , \nb,-900\n", 1),
        ("March\nsep=;\npayee;value\r\na;500,01\r\nb;499,99\r\n", 1),
        ("payee\tvalue\na\t9e2\n".encode("utf-16"), 1),
        ("payee,value\na,200\nb,400\nc,600\n", 1),
        ("payee,value\na,200\nb,200\nc,200\nd,600\nTotal Wine,700\n", 2),
        ("payee,booked,value\nTotal,2026-03-04,900\n", 1),
    ],
)
def test_template_counts_a_ledger_however_it_was_saved(ledger, count):
    assert large(ledger) == count


@pytest.mark.parametrize(
    ("ledger", "said"),
    [
        ("payee,amount\nacme,77\n", "needs a header"),
        ("payee,value,memo\nacme,1,770.25,\n", "line 2 has 4 cells"),
        ("payee,value\nacme,nan\n", "line 2 .* not a plain number"),
        ("payee;value\nacme;1.770\n", "line 2 .* thousands or decimals"),
        ('payee,value\nb,1\n"acme,77\nc,1\n', "line 3 has a quote"),
        ("payee,value\nGrand total:,77\nacme,77\n", "line 2 looks like a total"),
        ("payee,value\nacme,70\nacme,7\nacme Total,77\nb,1\n", "line 4 looks like a total"),
        ("payee,value\nacme,70\nb,7\n,77\nc,1\n", "line 4 looks like a total"),
        ("payee,value\nacme,70\nb,6.9\nc,0.1\nSumme,77\n,\n", "line 5 is the sum"),
    ],
)
def test_template_names_the_line_and_no_cell(ledger, said):
    with pytest.raises(ValueError, match=said) as caught:
        large(ledger)
    assert not re.search("acme|77", str(caught.value))


def test_amount_that_equals_the_tasks_is_neither_over_nor_under_it():
    assert large("value\n120.10\n", over=120.1) == 0
    assert patterns(HEADER + "1,9,0.10\n2,9,0.10\n", under=0.1)["fan_ins"] == []


def test_aml_on_the_shared_cases():
    found = patterns(case("aml-account-spelling"), under=5000, senders=3)
    assert found["fan_ins"] == [{"account": "Ludoma\u00e9", "senders": 3, "total": "1274.75"}]
    with pytest.raises(ValueError, match=r"line 3 .* differs from one on line 2"):
        patterns(case("aml-account-case"), under=5000, senders=3)
    exact = patterns(case("aml-account-case"), under=5000, exact_accounts=True)
    assert exact["fan_ins"] == [{"account": "Dune", "senders": 2, "total": "154.25"}]
    mended = case("aml-account-case").read_text().replace("DUNE", "Dune")
    assert patterns(mended, under=5000)["cycles"] == [["Alder", "Dune", "Elm"]]


@pytest.mark.parametrize(
    "ledger",
    [
        HEADER + "1,9,5.25\n2,9,6\n",
        HEADER + "1,9.0,5.25\n  \n,,\n 2, 9 , 6\n",
        "January\n\nValue,Source Node ID,target_node_id\n5.25,1,9\n6,2,9\n",
        "sep=;\r\nsourceNodeId;targetNodeId;value\r\n1;9;5,25\r\n2;9;6\r\n".encode("utf-8-sig"),
        (HEADER + "1,9,5.25\n2,9,6\n").replace(",", "\t").encode("utf-16"),
    ],
)
def test_ledger_is_read_however_it_was_saved(ledger):
    fan_in = {"account": "9", "senders": 2, "total": "11.25"}
    assert patterns(ledger) == {"transfers": 2, "fan_ins": [fan_in], "cycles": []}


@pytest.mark.parametrize(
    ("ledger", "said"),
    [
        ("", "needs a header"),
        (HEADER + "1,9,5\nTotal,,5\n", "line 3 lacks an account"),
        (HEADER + "1,9,1,250\n", "line 2 .* 4 cells"),
        (HEADER + '1,9,"1,250"\n', "line 2 .* not an amount"),
        (HEADER + "1,9,inf\n", "line 2 .* not an amount"),
        (HEADER + "1,9,-5000\n", "line 2 .* not an amount"),
        (HEADER + "1,9,5\nGrand total,2,5\n", "line 3 lacks an account"),
        (HEADER + "1,09,5\n2,9,5\n", "line 3 .* one on line 2"),
        (HEADER + "1,Elm Ltd.,5\nElm Ltd,2,5\n", "line 3 .* one on line 2"),
        (HEADER + "1,1.25E+11,5\n", "line 2 .* rounded"),
        (HEADER + '1,"9,5\n2,9,5\n', "line 2 has a quote"),
        ("Title\n" + HEADER.replace(",", ";") + "1;9;1.250\n", "line 3 .* thousands or decimals"),
    ],
)
def test_ledger_that_could_be_misread_is_refused(ledger, said):
    with pytest.raises(ValueError, match=said) as caught:
        patterns(ledger)
    assert not re.search(r"Elm|5000|1[.,]25", str(caught.value))


def test_account_is_not_one_of_its_own_senders():
    assert patterns(HEADER + "1,9,5\n9,9,6\n")["fan_ins"] == []


NORTH = "payer,payee,value,time,direction\nB1,C1,10.5,@1,out\nD1,7,12,@3,in\n7,B1,1,@4,internal\n"
SOUTH = "payer,payee,value,time,direction\nB1,C1,10.5,@1,in\nC1,D1,5,@2,internal\nD1,7,12,@3,out\n"


def rings_with(first, time=""):
    second = SOUTH.replace("@", time)
    banks = {"first": first, "second": second}
    inputs = {bank: {"secret": bytes(16), "transfers.csv": rows} for bank, rows in banks.items()}
    return rings(FakeContext(inputs=inputs))["rings"]


def test_banks_ledger_is_read_however_it_was_saved_or_its_line_is_named():
    plain = NORTH.replace("@", "")
    saved = "March\nPayer; Payee ;VALUE;time;direction\nb1;c 1;10.50;1.0;Out\n;;;;\n"
    saved += "D1;7.0;12;3;IN\n7;B1;1;4;internal\n"
    assert len(rings_with(plain)) == 1
    assert rings_with(saved) == rings_with(plain)
    for row, said in (
        ("7,B1,1,250,4,in", "first/transfers.csv: Line 5 has 6 cells"),
        ("Total,,23.5,,", "payer on line 5"),
        ("7,B1,1,4,outgoing", "direction on line 5"),
        ("7,B1,1,3/4/2026,out", "time on line 5"),
        ("7,B1,1,2026-03-04,out", "in one way"),
    ):
        with pytest.raises(ValueError, match=said):
            rings_with(plain + row)


def test_no_ring_is_lost_to_the_way_that_each_bank_writes_a_time():
    north = NORTH.replace("@", "2026-03-04 10:00:0")
    assert len(rings_with(north, "2026-03-04T10:00:0")) == 1
    with pytest.raises(ValueError, match="in one way"):
        rings_with(north, "2026-03-0")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('payee,value\n"Moon, Cheese",1\n', 2),
        ("payee\nMoon, Cheese\n", 2),
        ('name,payee\nSomeone else,"Moon, Cheese"\n', 2),
        ("January\n\nValue; Payee \n;\n1,5; Moon,\u00a0Cheese \n", 5),
    ],
)
def test_names_are_read_however_they_were_saved(text, line):
    assert names(text) == ({"Moon, Cheese": [line]}, [])


def test_name_that_the_model_cannot_read_is_reported_and_not_passed():
    lookalike = "M\u043e\u043en Cheese"  # with Cyrillic letters
    text = f"payee,value\nBarón,1\n月光,2\n{lookalike},3\n,4\nBaro\u0301n,5\n"
    assert names(text) == ({"Barón": [2, 6]}, [3, 4, 5])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Moon Cheese\n", "needs a header"),
        ("payee,value\nMoon, Cheese,1\n", "line 2 of payees has 3 cells"),
        ('payee\nMoon\n"Cheese\nSun\n', "line 3 of payees has a quote"),
        ("payee,Payee\nMoon,Cheese\n", "names a column twice"),
    ],
)
def test_names_that_could_be_misread_are_refused(text, said):
    with pytest.raises(ValueError, match=said):
        names(text)


@pytest.mark.parametrize(
    ("header", "only", "other"),
    [("payee,name", "payees", "watchlist"), ("name,country", "watchlist", "payees")],
)
def test_no_file_can_be_screened_against_itself(header, only, other):
    text = f"{header}\nMoon,Cheese\n"
    assert names(text, only) == ({"Moon": [2]}, [])
    with pytest.raises(ValueError, match="a column called payee"):
        names(text, other)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("payee,value\nacme,120\n\nglobex,1,900.25\n", ["has 3 cells on line 4"]),
        ('March\npayee,value\n"acme, inc",120,\n', []),
    ],
)
def test_owner_is_warned_of_a_ragged_row_when_sealing(tmp_path, text, said):
    (path := tmp_path / "ledger.csv").write_text(text)
    files = {path.name: path}
    assert re.findall(r"has \d cells on line \d", " ".join(oddities(files))) == said
