"""Finding things: the broker's filters, and the pages and the command that use them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from strongroom import Client, StrongroomError
from strongroom_proto.v1 import dataset_pb2, run_pb2
from tests.site import fails
from tests.tower.conftest import opened
from tests.tower.test_pages import SLEEP, text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(site):
    """`dev` wrote the agent, and is a caller too. Ann owns `loans`."""
    roles = {"app": ["caller"], "ann": ["owner"], "dev": ["author", "caller"]}
    for name, own in roles.items():
        site.identity(*own, name=name)
    agent = site.script_agent = site.agent(profile="dev")
    site.dataset(name="ledger"), site.dataset(name="loans", profile="ann")
    site.grant("ledger", agent), site.grant("ledger", agent, caller="app")
    site.grant("loans", agent, "ann", caller="app")
    return SimpleNamespace(
        admins=site.run("", "ledger").run_id,
        apps=site.run("", "ledger", profile="app").run_id,
        on_loans=site.run("", "loans", profile="app").run_id,
    )


def listed(site, profile=None, **filters):
    """One at a time, so that a token cannot give away a run that is not shown."""
    with site.connect(profile) as broker:
        request, found = run_pb2.ListRunsRequest(page_size=1, **filters), []
        while True:
            page = broker.runs.ListRuns(request)
            found += [run.id for run in page.runs]
            if not page.next_page_token:
                return found
            assert page.runs
            request.page_token = page.next_page_token


def test_runs_are_filtered_within_what_each_may_see(site, runs, do):
    assert listed(site, dataset="ledger") == [runs.apps, runs.admins]
    assert listed(site, caller="app") == [runs.on_loans, runs.apps]
    assert listed(site, "app", dataset="ledger") == [runs.apps]
    assert listed(site, "ann", caller="app") == [runs.on_loans]
    assert listed(site, "ann", dataset="ledger") == listed(site, "app", caller="admin") == []
    assert listed(site, "ann", ids=[*vars(runs).values(), "'; --"]) == [runs.on_loans]
    with fails("TOO_LARGE"):
        listed(site, ids=["run"] * 501)
    for field in ("dataset", "caller"):
        with fails("NOT_FOUND"):
            listed(site, **{field: "' OR 1=1 --"})
    assert listed(site, "app", caller="nobody") == []  # who may not learn which names exist

    asked = "runs", "list", "--dataset", "ledger", "--caller", "app", "--json"
    assert [run["run_id"] for run in do(*asked, "--from", "1d")["runs"]] == [runs.apps]
    assert do(*asked, "--to", "2020-01-01")["runs"] == []


def test_filters_tell_an_author_no_data_no_caller_and_no_exact_time(site, runs):
    assert listed(site, "dev") == [runs.on_loans, runs.apps, runs.admins]
    assert listed(site, "dev", dataset="ledger") == listed(site, "dev", caller="app") == []
    exact = site.record(runs.apps).create_time.ToDatetime(UTC).replace(microsecond=0)
    minute, second = exact.replace(second=0), timedelta(seconds=1)
    for profile, shown in ((None, exact), ("dev", minute)):
        assert runs.apps in listed(site, profile, start_time=shown, end_time=shown + second)
        assert runs.apps not in listed(site, profile, start_time=shown + second)
        assert runs.apps not in listed(site, profile, end_time=shown)


@pytest.mark.ordinary("It changes a table from outside.")
def test_period_is_paged_whole_though_runs_share_a_time_or_the_clock_went_back(site, runs):
    change, times = (
        "UPDATE runs SET created = ? WHERE id = ?",
        site.sql("SELECT created, id FROM runs"),
    )
    for run_id, day in ((runs.admins, 3), (runs.apps, 2), (runs.on_loans, 2)):
        site.sql(change, f"2020-01-0{day} 00:00:00.000000", run_id)
    try:
        found = listed(site, end_time=datetime(2021, 1, 1, tzinfo=UTC))
    finally:
        for row in times:
            site.sql(change, *row)
    assert found == [runs.admins, runs.on_loans, runs.apps]


@pytest.mark.ordinary("It changes a table from outside.")
def test_index_that_lies_shows_an_author_no_more(site, runs, do):
    ids = {each["name"]: each["id"] for each in do("identity", "list", "--json")["identities"]}
    change = "UPDATE runs SET caller_id = ? WHERE id = ?"
    site.sql(change, ids["dev"], runs.apps)
    try:
        assert listed(site, "dev", dataset="ledger") == []
    finally:
        site.sql(change, ids["app"], runs.apps)


def test_form_outlives_a_typo_and_filters_outlive_paging(tab, site, runs):
    spec = site.spec("", site.dataset(name="closed"))
    for _ in range(51):
        with suppress(StrongroomError), site.connect() as broker:
            broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec))
    text(tab, "runs")
    tab.get_by_label("Dataset").fill("closet"), tab.get_by_label("Caller").fill("admin")
    tab.get_by_label("State").select_option("refused")
    tab.get_by_role("button", name="Filter").click()
    expect(tab.get_by_role("alert")).to_contain_text("Did you mean 'closed'?")
    expect(tab.get_by_label("Dataset")).to_have_value("closet")
    tab.get_by_label("Dataset").fill("closed"), tab.keyboard.press("Enter")
    expect(tab.locator("tbody tr")).to_have_count(50)
    first = tab.locator("tbody").inner_html()
    tab.get_by_role("link", name="Older").click()
    expect(tab.locator("tbody tr")).to_have_count(1)
    expect(tab.get_by_label("Caller")).to_have_value("admin")
    tab.get_by_role("link", name="Newer").click()
    assert tab.locator("tbody").inner_html() == first

    tab.get_by_role("link", name="Today").click()
    today = tab.locator("#as-of time").inner_text()[:10]
    for label, value in {"From (UTC)": today, "To (UTC)": today, "State": "refused"}.items():
        expect(tab.get_by_label(label)).to_have_value(value)
    day = site.record(runs.apps).create_time.ToDatetime(UTC).date()
    for asked, count in (
        (f"from={day}&to={day}", 1),
        (f"to={day - timedelta(1)}", 0),
        (f"from={day + timedelta(1)}", 0),
    ):
        text(tab, f"runs?dataset=ledger&caller=app&{asked}")
        assert tab.locator("tbody tr").count() == count
    text(tab, "agents?package=six%3E%3E")
    expect(tab.get_by_label("Only versions")).to_have_value("six>>")


def test_today_begins_at_midnight_in_utc(tab, site, runs):
    said = text(tab, "?period=today")
    today = tab.locator("#as-of time").inner_text()[:10]
    assert f"Counted since {today} 00:00 UTC" in said
    ended = [entry["time"][:10] for entry in site.log() if entry["kind"] == "run.succeeded"]
    assert f"Succeeded {ended.count(today)}\n" in said


def test_datasets_are_searched_and_every_list_pages_both_ways(tab, site, runs):
    def names():
        return [cell.split()[0] for cell in tab.locator("td:first-child").all_inner_texts()]

    def go(label):
        with tab.expect_navigation():
            tab.get_by_role("link", name=label, exact=True).click()
        return names()

    made = [f"branch_{number:03}" for number in range(101)]
    with site.connect() as broker:
        for name in made:
            request = dataset_pb2.CreateDatasetRequest(name=name, key_type="KEY_TYPE_X25519")
            broker.datasets.CreateDataset(request)
    for search, found in {
        "LOAN": ["loans"],
        "ann": ["loans"],
        "l_": [],
        "%25": [],
        "%00": [],
    }.items():
        text(tab, f"datasets?search={search}")
        assert names() == found
    tab.get_by_role("searchbox").fill("ranch")
    tab.get_by_role("button", name="Search").click()
    expect(tab.locator("tbody tr")).to_have_count(50)
    pages = [go(label) for label in ("Next", "Next", "Previous", "Next", "First")]
    assert pages == [made[50:100], made[100:], made[50:100], made[100:], made[:50]]

    for _ in range(11):
        site.dataset(name="daily")
    text(tab, "datasets/daily")
    assert (go("Older"), go("Newer")[0]) == (["daily@1"], "daily@11")
    text(tab, "log?caller=admin")
    first = tab.locator("summary").all_inner_texts()
    go("Older"), go("Newer")
    assert tab.locator("summary").all_inner_texts() == first


def test_stopping_is_confirmed_without_scripts_and_lists_only_what_will_stop(browser, site, runs):
    site.identity("auditor", "caller", name="risk")
    site.grant("ledger", site.scripted(), caller="risk")
    with (
        Client(home=site.home) as client,
        client.session(site.scripted().name, inputs={"data": "ledger"}),
        opened(browser, site, "--as", "risk", java_script_enabled=False) as tab,
    ):
        spec = site.spec(SLEEP, "ledger")
        with site.connect("risk") as own, site.connect("app") as other:
            mine, theirs = (
                broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run.id
                for broker in (own, other)
            )
        text(tab, "stop")
        for answer in ("No, go back", "Yes, stop every run"):
            tab.get_by_role("button", name="Stop every run").click()
            assert "This stops 1 run and closes 0 sessions" in text(tab)
            assert (mine in tab.content(), theirs in tab.content()) == (True, False)
            assert not site.record(mine).HasField("end_time")
            tab.get_by_text(answer).click()
        assert tab.get_by_role("status").inner_text() == "Runs stopped: 1. Sessions closed: 0."
    assert [site.record(run).HasField("end_time") for run in (mine, theirs)] == [True, False]
    site.cli("runs", "cancel", theirs)
