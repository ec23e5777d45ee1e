"""The analyst example, with a stand-in for the model that says what each test tells it to."""

import csv
import json
import shutil
from collections import Counter
from itertools import islice

import pytest

from strongroom import Client
from tests import index
from tests.outside import serving
from tests.shared import CHECKOUT, downloaded_wheels, shared
from tests.site import fails

pytestmark = pytest.mark.slow

KEY = "key-90c2f6e1b7d5"
SAMPLE = 500  # rows, for the tests that do not need all of a ledger
COUNT = "SELECT count(*) FROM ledger"
ONE_SELECT, NO_FILES = "Only one SELECT", "file system operations are disabled"
# Each list is one run, whose last attempt then counts the rows.
REFUSED = {
    "read": [
        ("FROM read_text('agent.py')", NO_FILES),
        ("FROM glob('/tmp/inputs/*')", NO_FILES),
    ],
    "attach": [("ATTACH '/tmp/other.db'", ONE_SELECT), (f"{COUNT}; ATTACH ':memory:'", ONE_SELECT)],
    "extend": [
        ("INSTALL httpfs", ONE_SELECT),
        ("FROM sqlite_scan('a', 'b')", "not in the catalog"),
    ],
    "write a file": [
        ("COPY ledger TO '/tmp/out.csv'", ONE_SELECT),
        ("WITH it AS (COPY ledger TO '/tmp/out.csv') SELECT 1", NO_FILES),
    ],
    "write the table": [
        ("DROP TABLE ledger", ONE_SELECT),
        ("WITH it AS (DELETE FROM ledger RETURNING *) FROM it", "read-only"),
    ],
    "configure": [
        ("SET enable_external_access = true", ONE_SELECT),
        ("FROM enable_logging()", "has been locked"),
    ],
}


def completions(handler):
    said = {"role": "assistant", "content": handler.server.says.pop(0)}
    handler.reply(json.dumps({"choices": [{"index": 0, "message": said}]}).encode())


@pytest.fixture(scope="module")
def transfers():
    with shared("data/amlsim/transactions.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def model(site):
    """Set up as the example's README says."""
    site.cli("dataset", "add", "ledger", shared("data/amlsim/transactions.csv"))
    # A copy, since `agent add` writes a lock beside the source.
    source = CHECKOUT / "examples/analyst", site.folder / "analyst"
    folder = shutil.copytree(*source, ignore=shutil.ignore_patterns("*.lock"))
    with index.serving(downloaded_wheels()) as wheels:
        site.env["UV_DEFAULT_INDEX"] = wheels.url
        site.cli("agent", "add", folder)
    with serving(site.folder, completions=completions) as server:
        site.cli("secret", "add", "model-key", stdin=KEY.encode())
        options = "--method", "POST", "--path", "/chat/completions", "--ca", server.ca
        header = "--header", "Authorization: Bearer {secret:model-key}"
        site.cli("destination", "add", "model", f"{server.url}/v1", *options, *header)
        site.cli("grant", "ledger", "--agent", "analyst", "--allow", "model", "--max-calls", 9)
        yield server


@pytest.fixture(scope="module")
def session(site, model):
    """On the start of the ledger. Each call loads it afresh, but imports nothing again."""
    with shared("data/amlsim/transactions.csv").open("rb") as file:
        sample = site.dataset(b"".join(islice(file, 1 + SAMPLE)))
    site.cli("grant", sample, "--agent", "analyst", "--allow", "model", "--max-calls", 9)
    with Client(home=site.home) as client:
        yield client.session("analyst", inputs={"ledger": sample})


@pytest.fixture
def ask(site, model, session):
    def ask(*says, ledger=None, **task):
        model.says, model.seen = list(says), []
        task = {"question": "Who is paid most often?", "base_url": f"{model.url}/v1"} | task
        if not ledger:
            return session.call(task).result
        with Client(home=site.home) as client:
            return client.run("analyst", inputs={"ledger": ledger}, task=task).result

    return ask


def test_model_is_shown_the_columns_and_the_caller_gets_the_rows(ask, model, transfers):
    sql = "SELECT targetNodeId, count(*) AS n FROM ledger GROUP BY 1 ORDER BY n DESC, 1 LIMIT 3"
    counts = Counter(int(it["targetNodeId"]) for it in transfers)
    assert ask(f"Here it is:\n```sql\n{sql}\n```", ledger="ledger", model="small") == {
        "sql": sql,
        "columns": ["targetNodeId", "n"],
        "rows": sorted(map(list, counts.items()), key=lambda it: (-it[1], it[0]))[:3],
        "truncated": False,
        "failed": [],
    }
    (seen,) = model.seen
    assert seen.headers["authorization"] == f"Bearer {KEY}"
    asked = json.loads(seen.body)
    instructions, question = (it["content"] for it in asked["messages"])
    assert asked["model"] == "small"
    assert question.endswith("Who is paid most often?")
    assert '"targetNodeId" BIGINT, "value" DOUBLE' in instructions


def test_model_hears_of_its_mistakes_but_no_value_that_an_error_quotes(ask, model, transfers):
    found = ask("SELECT amount FROM ledger", "SELECT error('is ' || value) FROM ledger", COUNT)
    assert found["rows"] == [[SAMPLE]]
    heard = [it["content"] for it in json.loads(model.seen[-1].body)["messages"][3::2]]
    assert '"amount" not found' in heard[0]
    assert heard[1].startswith("The query is valid, but it failed on the rows.\n")
    assert transfers[0]["value"] not in model.seen[-1].body


@pytest.mark.parametrize("attempt", REFUSED)
def test_sql_can_only_read_the_ledger(ask, attempt):
    found = ask(*(sql for sql, _ in REFUSED[attempt]), COUNT)
    assert found["rows"] == [[SAMPLE]]
    for failed, (sql, why) in zip(found["failed"], REFUSED[attempt], strict=True):
        assert failed["sql"] == sql
        assert why in failed["error"]


def test_rows_are_bounded_and_always_json(ask):
    found = ask("SELECT 1 / 0, INTERVAL 1 DAY, NULL FROM ledger a, ledger b", ledger="ledger")
    assert (found["rows"], found["truncated"]) == ([["inf", "1 day, 0:00:00", None]] * 100, True)


def test_attempts_are_bounded(ask, model):
    found = ask(None, "I cannot say.", "SELECT INTERVAL 2000000000 MONTH", COUNT)
    assert (found["sql"], len(found["failed"]), model.says) == (None, 3, [COUNT])


def test_task_cannot_choose_a_model_that_the_owner_did_not(ask, model):
    with serving() as other, fails("AGENT_FAILED", "not under any registered destination"):
        ask(COUNT, base_url=other.url)
    assert other.seen == model.seen == []


def test_ledger_from_a_spreadsheet_is_read_or_its_line_is_named_before_any_call(site, ask, model):
    rows = 'Payee ; Booked;Value\r\n"Ö ""&""\nCo";3/4/2026 9:30;1.900,25\r\n;;\r\n;5/6/2026;n/a\r\n'
    ledger = site.dataset(rows.encode("utf-16"))
    site.cli("grant", ledger, "--agent", "analyst", "--allow", "model")
    with fails("AGENT_FAILED", "line 2 has an ambiguous date"):
        ask(COUNT, ledger=ledger)
    assert model.seen == []
    assert ask("SELECT payee, booked, value FROM ledger", ledger=ledger, dates="month first")[
        "rows"
    ] == [['Ö "&"\nCo', "2026-03-04 09:30:00", 1900.25], [None, "2026-05-06 00:00:00", None]]
