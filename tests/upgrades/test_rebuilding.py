"""`agent rebuild` moves versions to the default base, and asks for no more than they had."""

import json
from importlib.metadata import version

import pytest

from strongroom._agents import agent_versions, source_files
from tests.index import pin, wheel
from tests.site import Site, fails, pinned, project, unique

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    """`old_base` and `older_base` are listed after the default. The first has another cffi."""
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    packages = {"cffi": "0.9", "cryptography": version("cryptography")}
    default, site.old_base = site.variant_base(packages=packages)
    _, site.older_base = site.variant_base()
    site.configure(bases=[default, site.old_base, site.older_base])
    try:
        site.start()
        for role, name in (("owner", "ann"), ("author", "dev"), ("caller", "app")):
            site.identity(role, name=name)
        yield site
    finally:
        site.stop()


@pytest.fixture
def do(site, command):
    def run(who, *arguments, code=0):
        return command(*arguments, "--as", who, "--json", site=site, code=code)

    return run


def add(site, result=1, name=None, base=None, profile="dev", wheels=(), **settings):
    source = f"def main(ctx):\n    return {result}\n"
    folder = project(site.folder / unique("project"), source, name, **settings)
    selected = source_files.select(folder)
    for filename, content in wheels:
        (folder / filename).write_bytes(content)
        selected.files[f".wheels/{filename}"] = folder / filename
    with site.connect(profile) as broker:
        chosen = site.old_base if base is None else base
        return agent_versions.add_agent(broker, selected, chosen).agent_version


def test_owners_are_asked_for_exactly_the_old_terms_and_the_author_sees_no_policy(site, do):
    old, data = add(site), site.dataset(profile="ann")
    do("admin", "destination", "add", "model", "https://model.example/v1")
    grant = "ann", "grant", data, "--agent", pinned(old), "--to", "app"
    do(*grant, "--expires", "2090-01-01", "--max-result", "1k", "--allow", "model")
    do(*grant, "--outputs")
    before = do("ann", "policy", "show", data)["grants"]

    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    new = rebuild["new_version"]["mrenclave"]
    assert (rebuild["built"], rebuild["grants_requested"], rebuild["grants_left"]) == (True, 2, 0)
    assert data not in str(rebuild)
    assert do("dev", "requests", "list", "--all") == {"requests": []}
    assert do("ann", "policy", "show", data)["grants"] == before
    (again,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    assert (again["built"], again["grants_requested"]) == (False, 0)

    do("ann", "requests", "approve", "--base-only", "--dataset", data)
    copies = do("ann", "policy", "show", data)["grants"][2:]
    for original, copy in zip(before, copies, strict=True):
        expected = original["cedar"].replace(old.mrenclave, new)
        assert copy["cedar"] == expected.replace(original["id"], copy["id"])
    assert site.run("", data, old.name, "app").mrenclave == new


def test_grants_that_would_widen_or_are_void_are_not_requested(site, do):
    old = add(site)
    counted, forbidden, by_hand, expired, tightened = (site.dataset() for _ in range(5))
    for data in (counted, forbidden, by_hand, expired, tightened):
        site.grant(data, old, caller="app", expire_time={"seconds": 4102444800})

    def rewrite(data, change):
        site.set_policy(data, change(do("admin", "policy", "show", data)["cedar"]))

    when = f'when {{ context.measurement == "{old.mrenclave}" }};'
    rewrite(forbidden, lambda cedar: f"{cedar}forbid (principal, action, resource) {when}")
    # As the first release wrote --max-runs, with a count for each measurement.
    rewrite(counted, lambda cedar: cedar.replace("when {", "when { context.run_number <= 5 &&"))
    rewrite(by_hand, lambda cedar: cedar.replace('@id("grant-', '@id("mine-'))
    rewrite(expired, lambda cedar: cedar.replace("2100-", "2001-"))
    site.grant(tightened, add(site, name=old.name, base=""), caller="app", max_result_bytes=10)
    gone = site.identity("caller").name
    site.grant(tightened, old, caller=gone)
    do("admin", "identity", "revoke", gone)

    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    assert (rebuild["grants_requested"], rebuild["grants_left"]) == (0, 3)


def test_download_is_requested_though_another_output_is_granted_already(site, do):
    old, data = add(site), site.dataset()
    site.grant(data, old, caller="app", get="outputs", output_name="summary")
    new = add(site, name=old.name, base="")
    site.grant(data, new, caller="app", get="outputs", output_name="chart")
    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    assert rebuild["grants_requested"] == 1


def test_copy_of_a_grant_shares_its_count_of_runs(site, do):
    old, data = add(site), site.dataset()
    site.grant(data, old, caller="app", max_runs=2)
    site.run("", data, old.name, "app")
    do("dev", "agent", "rebuild", old.name)
    do("admin", "requests", "approve", "--base-only", "--dataset", data)
    assert site.run("", data, old.name, "app").mrenclave != old.mrenclave
    for reference in (old, old.name):
        with fails("POLICY_REFUSED", "up to number 2"):
            site.run("", data, reference, "app")


def test_version_that_the_operator_stopped_does_not_come_back(site, do):
    old, data = add(site), site.dataset()
    site.grant(data, old)
    do("admin", "agent", "suspend", pinned(old))
    (rebuild,) = do("dev", "agent", "rebuild", old.name, code=1)["rebuilds"]
    assert (rebuild["new_version"], "suspended" in rebuild["problem"]) == (None, True)
    do("admin", "agent", "resume", pinned(old))
    when = f'when {{ context.measurement == "{old.mrenclave}" }};'
    forbid = f"forbid (principal, action, resource) {when}"
    site.set_policy("", do("admin", "policy", "show")["cedar"] + forbid)
    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    assert (rebuild["grants_requested"], rebuild["grants_left"]) == (0, 1)


def test_granted_versions_are_rebuilt_and_keep_their_order(site, do):
    name, data = unique("agent"), site.dataset(profile="ann")
    first, _unused, third = (add(site, number, name) for number in (1, 2, 3))
    for granted in (first, third, add(site, 4, name, base="")):
        site.grant(data, granted, "ann", caller="app")
    rebuilds = do("dev", "agent", "rebuild", name)["rebuilds"]
    assert [(each["old_version"]["mrenclave"], each["grants_requested"]) for each in rebuilds] == [
        (first.mrenclave, 1),
        (third.mrenclave, 1),
    ]
    do("ann", "requests", "approve", "--base-only", "--dataset", data)
    assert site.run("", data, name, "app").result == 4


def test_only_an_admin_copies_the_operators_grants_and_only_once(site, do):
    old, data = add(site), site.dataset()
    do("admin", "destination", "add", "search", "https://search.example")
    site.grant(data, old, caller="app", destinations=["search"])
    alone = site.grant("", old, caller="app")
    stranger = site.identity("author").name
    assert do(stranger, "agent", "rebuild", old.name, code=3)["error"]["code"] == "ACCESS_REFUSED"
    assert do(stranger, "agent", "rebuild", "--stale") == {"rebuilds": []}

    def rebuild(who):
        (outcome,) = do(who, "agent", "rebuild", old.name)["rebuilds"]
        return outcome["operator_grants_copied"], outcome["operator_grants_left"]

    assert rebuild("dev") == (0, 2)
    new = f"{old.name}@{do('dev', 'agent', 'show', old.name)['mrenclave']}"
    with fails("POLICY_REFUSED"):
        site.run("", {}, new, "app")
    assert rebuild("admin") == (2, 0)
    assert site.run("", {}, new, "app").result == 1

    do("admin", "requests", "approve", "--base-only", "--dataset", data)
    do("admin", "revoke", data, "--agent", new)  # which finds the operator's copy by its id
    ours = do("admin", "policy", "show")["grants"]
    (copy,) = (grant for grant in ours if new == f"{grant['agent']}@{grant['mrenclave']}")
    assert copy["id"] != alone.id
    do("admin", "revoke", "--grant", copy["id"])
    assert rebuild("admin") == (0, 0)


def test_stale_goes_on_past_a_lock_that_pins_the_old_base_and_names_what_to_sign(site, do, command):
    author = site.identity("author").name
    cffi = wheel("cffi", "0.9")
    locked = {"files": {"requirements.lock": pin("cffi==0.9", cffi)}, "dependencies": ["cffi"]}
    add(site, name="a-locked", profile=author, wheels=[cffi], **locked)
    add(site, name="b-signed", profile=author)
    do(author, "agent", "export", "b-signed", "image", "--image")
    command("image", "key", "release.pem")
    command("image", "sign", "image", "--key", "release.pem")
    do(author, "agent", "sign", "b-signed", "image/agent.sig")

    said = command("agent", "rebuild", "--stale", "--as", author, site=site, code=1).text
    refusal, rebuilt, signing = said.splitlines()
    assert all(words in refusal for words in ("a-locked", "NOT rebuilt", "cffi", "agent add"))
    assert rebuilt.startswith("Rebuilt b-signed@")
    assert "image sign" in signing
    (stale,) = do(author, "status")["stale_bases"]
    assert ("a-locked" in stale["agents"], "b-signed" in stale["agents"]) == (True, False)


@pytest.mark.parametrize("was_on_the_default", [False, True])
def test_rebuild_comes_after_every_build_of_the_same_source(site, do, was_on_the_default):
    """As after a second upgrade, or a return to an earlier base, with the old grants in force."""
    name, data = unique("agent"), site.dataset(profile="ann")
    for base in ("" if was_on_the_default else site.older_base, site.old_base):
        site.grant(data, add(site, name=name, base=base), "ann", caller="app")
    later = add(site, 2, name, base="")

    (new,) = {
        rebuild["new_version"]["mrenclave"]
        for rebuild in do("dev", "agent", "rebuild", name)["rebuilds"]
    }
    if not was_on_the_default:
        do("ann", "requests", "approve", "--base-only", "--dataset", data)
    assert site.run("", data, name, "app").mrenclave == new
    assert do("dev", "agent", "show", name)["mrenclave"] == later.mrenclave


def test_caller_keeps_the_old_version_until_all_that_its_run_may_need_is_approved(site, do):
    child = add(site, base="")
    old = add(site, f"ctx.call_agent({child.name!r}, None, inputs=ctx.task['inputs'])")
    ledger, watchlist = site.dataset(profile="ann"), site.dataset()
    site.grant(ledger, old, "ann", caller="app", delegate=True)
    site.grant(ledger, child, "ann", caller="app", derived=True)
    site.grant(watchlist, child, caller="app")
    site.grant(watchlist, old, caller="app", derived=True)
    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]

    def run():
        task = json.dumps({"inputs": {"list": watchlist}})
        return do("app", "run", old.name, "--input", ledger, "--task", task)["mrenclave"]

    do("ann", "requests", "approve", "--base-only", "--dataset", ledger)
    assert run() == old.mrenclave
    do("admin", "requests", "approve", "--base-only", "--dataset", watchlist)
    assert run() == rebuild["new_version"]["mrenclave"]


def test_request_that_a_run_cannot_need_does_not_hold_it_back(site, do):
    old, approved, undecided = add(site), site.dataset(), site.dataset()
    for data in (approved, undecided):
        site.grant(data, old, caller="app")
    (rebuild,) = do("dev", "agent", "rebuild", old.name)["rebuilds"]
    do("admin", "requests", "approve", "--base-only", "--dataset", approved)
    assert site.run("", approved, old.name, "app").mrenclave == rebuild["new_version"]["mrenclave"]
