"""Budgets, alerts, and what stops a live run."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from strongroom_attestation.log.fold import Count
from tests.outside import script
from tests.site import eventually, fails, gone, pinned

CROWD = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: call("URL/ok", "x" * 1000)[0], range(12))).count(200)
"""


@pytest.mark.parametrize(
    ("terms", "most", "total"),
    [
        (["--max-calls", "5"], 5, 15),
        (["--max-calls", "7/month", "--max-calls", "6"], 6, 7),
        (["--max-bytes-out", "3500"], 3, 9),
        (["--max-bytes-out", "10KB/month"], 9, 9),
    ],
)
@pytest.mark.slow
def test_budget_is_exact_when_runs_and_threads_race(cage, site, server, terms, most, total):
    cage.allow(server.url, terms=terms)
    code = script(CROWD.replace("URL", server.url))
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: site.run(code, cage.data), range(3)))
    assert max(it.result for it in runs) <= most
    assert sum(it.result for it in runs) == len(server.seen) == total
    assert cage.verify(runs[0].run_id)["outcome"] == "succeeded"


def test_runs_per_period_are_exact_and_the_next_period_starts_afresh(cage, site):
    cage.grant("--max-runs", "2/month")
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(site.run, "", cage.data) for _ in range(4)]
    refusals = [str(it.exception()) for it in runs if it.exception()]
    assert ["the budget is 2 runs per month" in it for it in refusals] == [True] * 2
    ahead = datetime.now(UTC) + timedelta(hours=1)  # as by a broker that is in the next hour
    site.change(Count, hour=ahead.isoformat()[:13])
    with fails("POLICY_REFUSED", "2 runs per month"):
        cage.run("return 1")
    for other in ("2020-01-01T00", "2999-01-01T00"):
        site.change(Count, hour=other)
        assert [cage.run("return 1"), cage.run("return 2")] == [1, 2]


@pytest.mark.parametrize(
    "terms",
    [["--max-calls", "5"], ["--max-runs", "5/week"], ["--max-runs", "0"], ["--max-runs", "-1/day"]],
)
def test_budget_that_means_nothing_is_refused(cage, site, do, terms):
    do("grant", cage.data, "--agent", site.scripted().name, *terms, code=2)


def test_run_that_keeps_being_refused_raises_an_alert_and_policy_may_suspend_it(cage, do, server):
    cage.allow(f"{server.url}/ok")
    code = f'return [call("{server.url}" + it)[0] for it in ["/no"] * 5 + ["/ok"]][-1]'
    assert cage.run(code) == 200
    assert do("runs", "show", cage.last.run_id, "--json")["alerts"] == [
        "5 of its calls were refused"
    ]
    assert "were refused" in do("log", "list", "--dataset", cage.data, "--outcome", "raised").out
    do("policy", "suspend", cage.data, "--on", "refusals")
    with fails("SUSPENDED", "5 of its calls were refused") as stopped:
        cage.run(code)
    assert len(server.seen) == 1
    assert cage.verify(stopped.value.run_id)["reason"] == "SUSPENDED"


@pytest.mark.slow
def test_run_far_from_its_agents_history_is_stopped_before_the_call_leaves(cage, site, do, server):
    agent = site.agent()
    do("grant", cage.data, "--agent", agent.name, "--allow", cage.add(server.url))
    do("policy", "suspend", cage.data)

    def run(calls, size):
        code = f'for _ in range({calls}): call("{server.url}/ok", "word " * {size // 5})'
        cage.run(code, agent=agent)

    for calls in (5, 1, 1, 1):
        run(calls, 10)
    run(1, 300_000)  # with so little history, nothing is unusual
    for calls, size, kind, sent in ((30, 10, "calls", 25), (1, 1_600_000, "bytes", 0)):
        server.seen.clear()
        with fails("SUSPENDED", f"5 times the {kind}"):
            run(calls, size)
        assert len(server.seen) == sent


@pytest.mark.parametrize("how", ["cancel", "suspend", "revoke", "set"])
def test_stop_button_ends_the_run_its_enclave_and_its_call(cage, site, do, server, how):
    cage.allow(server.url)
    other = (
        site.begin("import time; time.sleep(60)", site.granted())
        if how in ("revoke", "set")
        else None
    )
    before = site.enclaves()
    run_id = site.begin(script(f'while True: call("{server.url}/hold")'), cage.data)
    eventually(lambda: server.seen)
    (enclave,), agent = set(site.enclaves()) - set(before), pinned(site.scripted())
    if how == "set":
        site.set_policy(cage.data, "// Nothing.")
    else:
        stops = {
            "cancel": ["runs", "cancel", run_id],
            "suspend": ["agent", "suspend", agent],
            "revoke": ["revoke", cage.data, "--agent", agent],
        }
        do(*stops[how])
    reasons = {"cancel": "CANCELLED", "suspend": "SUSPENDED"}
    assert site.record(run_id).error.reason == reasons.get(how, "POLICY_REFUSED")
    eventually(lambda: gone(enclave))
    assert cage.verify(run_id)["what_left"].startswith("1 call to")
    if other:
        assert not site.record(other).HasField("end_time")
        do("runs", "cancel", other)
        eventually(lambda: not site.enclaves())
    if how == "suspend":
        with fails("SUSPENDED"):
            cage.run("")
        do("agent", "suspend", agent, "--as", site.identity("author").name, code=3)
        name = site.scripted().name
        assert f"agent resume {agent[:-48]}" in do("agent", "resume", name, code=2).text
        do("agent", "suspend", name)
        assert do("agent", "resume", name, "--json")["still_suspended"] == [agent[:-48]]
        with fails("SUSPENDED"):
            cage.run("")
        do("agent", "suspend", name)
        assert f"Still suspended separately: {name}." in do("agent", "resume", agent).text
        do("agent", "resume", name)
        assert cage.run("return 1") == 1
        eventually(lambda: not site.enclaves())


@pytest.mark.slow
def test_run_has_limits_whatever_policy_says(cage, server):
    cage.allow(server.url)
    assert cage.run(f'return call("{server.url}", b"a" * (9 << 20))')[0] == 413
    assert (
        cage.run(f"""
        import http.client
        held = [{server.connection} for _ in range(65)]
        for it in held:
            it.request("GET", "/hold")
        return held[-1].getresponse().status
    """)
        == 429
    )
    with fails("CALL_LIMIT", "50 of its calls"):
        cage.run('while True: call("http://nowhere.invalid")')
    # Calls made together share commits. The last go singly, so that the end cuts none short.
    with fails("CALL_LIMIT", "2000 calls") as stopped:
        cage.run(f"""
            from concurrent.futures import ThreadPoolExecutor
            with ThreadPoolExecutor(12) as pool:
                list(pool.map(call, ["{server.url}/ok"] * 1990))
            while True: call("{server.url}/ok")
        """)
    assert sum(request.path == "/ok" for request in server.seen) == 2000
    assert cage.verify(stopped.value.run_id)["reason"] == "CALL_LIMIT"
