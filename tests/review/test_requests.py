import hashlib
import json

import pytest

from strongroom._agents import agent_versions, source_files
from strongroom._policy import reviews
from strongroom_cli.reviewing import Reader
from strongroom_proto.v1 import policy_pb2
from strongroom_proto.v1 import review_pb2 as pb
from tests.index import pin, wheel
from tests.site import Site, fails, pinned, project, unique

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    """With a second base, which differs from the first in one byte."""
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    first, site.next_base = site.variant_base()
    site.configure(bases=[first, site.next_base])
    try:
        yield site.start()
    finally:
        site.stop()


def add(site, source, name, base="", wheels=(), **settings):
    folder = project(site.folder / unique("project"), source, name, **settings)
    selected = source_files.select(folder)
    for file, content in wheels:
        (folder / file).write_bytes(content)
        selected.files[f".wheels/{file}"] = folder / file
    with site.connect("dev") as broker:
        return agent_versions.add_agent(broker, selected, base).agent_version


@pytest.fixture(scope="module")
def aml(site, people):
    """Versions of one agent, by what differs from the first."""
    one, two = (f"def main(ctx):\n    return {n}\n" for n in (1, 2))
    return {
        "first": add(site, one, "aml"),
        "source": add(site, two, "aml"),
        "base": add(site, one, "aml", site.next_base),
        "both": add(site, two, "aml", site.next_base),
    }


@pytest.fixture
def ask(do):
    def request(datasets, agent, *terms, to="app"):
        options = ("--agent", pinned(agent), "--to", to, *terms)
        return do("dev", "grant", "request", *datasets.split(), *options)["id"]

    return request


def review(do, who, request):
    (found,) = do(who, "requests", "show", request)["reviews"]
    return found


def test_each_owner_reviews_and_decides_for_their_own(site, do, ask, aml):
    first, second = (site.dataset(profile=it) for it in ("ann", "bob"))
    do("admin", "destination", "add", "model", "https://model.example/v1")
    site.grant(first, aml["first"], "ann", caller="app")
    request = ask(f"{first} {second}", aml["source"], "--allow", "model")
    said = do("ann", "requests", "show", request, text=True)
    for it in (
        "| -    return 1\n| +    return 2",
        "dev (id-",
        "app (id-",
        "https://model.example/v1",
    ):
        assert it in said
    assert second not in said
    assert "| +def main(ctx):" in do("bob", "requests", "show", request, text=True)
    anns, bobs = (review(do, it, request) for it in ("ann", "bob"))
    assert f"Digest: {anns['digest']}" in said

    do("ann", "requests", "approve", bobs["digest"], code=1)
    with fails("ACCESS_REFUSED"), site.connect("admin") as broker:
        digests = {request: bobs["digest"]}
        broker.review.ProposeGrants(pb.ProposeGrantsRequest(dataset=second, reviews=digests))
    do("admin", "requests", "decline", request, code=2)
    do("ann", "requests", "approve", anns["digest"])
    assert do("ann", "policy", "show", first)["cedar"].endswith(f"{anns['cedar']}\n")
    with fails("POLICY_REFUSED", second):
        site.run("", {"a": first, "b": second}, aml["source"], "app")
    do("bob", "requests", "approve", bobs["digest"])
    assert site.run("", {"a": first, "b": second}, aml["source"], "app").result == 2
    do("bob", "requests", "approve", bobs["digest"], code=2)


def test_what_moved_since_it_was_shown_is_refused(site, do, ask, aml):
    data = site.dataset(profile="ann")
    do("admin", "destination", "add", "moving", "https://one.example")
    request = ask(data, aml["source"], "--allow", "moving")
    for move in (
        lambda: site.grant(data, aml["first"], "ann"),
        lambda: do("admin", "destination", "remove", "moving"),
    ):
        digest = review(do, "ann", request)["digest"]
        move()
        assert do("ann", "requests", "approve", digest, code=1)["code"] == "CONFLICT"
        with fails("CONFLICT", "changed since"), site.connect("ann") as broker:
            asked = pb.ProposeGrantsRequest(dataset=data, reviews={request: digest})
            broker.review.ProposeGrants(asked)
    do("ann", "requests", "approve", review(do, "ann", request)["digest"][:40], code=2)


def test_author_learns_the_outcome_and_nothing_of_the_policy(site, do, ask, aml):
    data = site.dataset(profile="ann")
    site.grant(data, aml["first"], "ann", caller="app")
    first, second = ask(data, aml["base"]), ask(data, aml["source"], to="dev")
    assert "diagnostics" not in review(do, "ann", second)["actions"]
    with site.connect("dev") as broker:
        assert [it.review for it in reviews.requests(broker, dataset=data)] == ["", ""]
    stranger = site.identity("author", "owner").name
    assert do(stranger, "requests", "list") == {"requests": []}
    do(stranger, "requests", "withdraw", second, code=2)
    do("ann", "requests", "decline", first, "--reason", "Not this quarter")
    do("dev", "requests", "withdraw", second)
    rows = do("dev", "requests", "list", "--all", "--dataset", data)["requests"]
    assert [(it["state"], it["reason"]) for it in rows] == [
        ("declined", "Not this quarter"),
        ("withdrawn", ""),
    ]
    options = ("--agent", pinned(aml["first"]), "--to", "app", "--require-approval", "run")
    assert "name one" in do("dev", "grant", "request", data, *options, code=2)["message"]


def test_base_only_means_the_same_upload_and_no_wider_terms(site, do, ask, aml):
    data, terms = site.dataset(profile="ann"), ("--expires", "2090-01-01", "--max-result", "1k")
    do("admin", "destination", "add", "wider", "https://wider.example")
    do("ann", "grant", data, "--agent", pinned(aml["first"]), "--to", "app", *terms)

    def labelled(version, *terms, **options):
        request = ask(data, aml[version], *terms, **options)
        rows = do("ann", "requests", "list", "--dataset", data)["requests"]
        return next(it["base_only"] for it in rows if it["id"] == request)

    assert labelled("base", *terms)
    assert labelled("base", "--expires", "2080-01-01", "--max-result", "10", "--version", 1)
    for version in ("first", "source", "both"):
        assert not labelled(version, *terms)
    for wider in (
        ("--allow", "wider"),
        ("--diagnostics",),
        ("--outputs",),
        ("--expires", "2091-01-01"),
        ("--max-result", "2k"),
    ):
        assert not labelled("base", *terms, *wider)
    assert not labelled("base", *terms[:2])
    assert not labelled("base", *terms, to="dev")

    do("admin", "agent", "suspend", pinned(aml["first"]))
    assert not labelled("base", *terms)
    do("admin", "agent", "resume", pinned(aml["first"]))
    cedar = do("ann", "policy", "show", data)["cedar"]
    old = f'context.measurement == "{aml["first"].mrenclave}"'
    site.set_policy(data, f"{cedar}forbid (principal, action, resource) when {{ {old} }};", "ann")
    assert not labelled("base", *terms)
    site.set_policy(data, "", "ann")
    site.grant(data, aml["first"], "ann", caller="app", max_runs=5)
    assert not labelled("base", "--max-runs", 5)
    site.set_policy(data, "", "ann")
    site.grant(data, aml["first"], "ann", caller="app", failures=False)  # as older grants are
    assert labelled("base")
    assert not labelled("base", "--failures")
    assert "failure" in review(do, "ann", ask(data, aml["source"]))["actions"]


def test_base_changes_are_approved_together_in_one_round(site, do, ask, aml, known):
    owners = [site.identity("owner").name for _ in range(2)]
    datasets, callers = [site.dataset(profile=owners[0]) for _ in range(2)], ("app", "admin", "dev")
    for data in datasets:
        for caller in callers:
            site.grant(data, aml["first"], owners[0], caller=caller)
        do(owners[0], "dataset", "owners", data, "--add", known(owners[1]), "--quorum", 2)
    for caller in callers[:2]:
        ask(" ".join(datasets), aml["base"], to=caller)
    other = ask(datasets[0], aml["both"])
    said = do(owners[0], "requests", "approve", "--base-only", text=True)
    assert (said.count("BASE ONLY"), said.count("NOT YET IN FORCE")) == (4, 2)
    late = ask(datasets[1], aml["base"], to=callers[2])
    done = do(owners[1], "requests", "approve", "--base-only")["proposals"]
    assert [(len(it["requests"]), it["passed"]) for it in done] == [
        (2, True),
        (2, True),
        (1, False),
    ]
    assert "BASE ONLY" in do(owners[0], "proposals", "show", done[2]["proposal"], text=True)
    assert [it["id"] for it in do(owners[0], "requests", "list")["requests"]] == [other, late]
    assert site.run("", datasets[0], "aml", "app").mrenclave == aml["base"].mrenclave
    do("dev", "requests", "withdraw", late)
    assert do(owners[0], "proposals", "list") == {"proposals": []}


def test_client_checks_the_brokers_label_and_proposal(site, ask, aml, monkeypatch):
    data = site.dataset(profile="ann")
    site.grant(data, aml["first"], "ann", caller="app")
    for version in ("both", "source"):
        ask(data, aml[version])
    with site.connect("ann") as broker:
        one, other = (reviews.Review(it.review) for it in reviews.requests(broker, dataset=data))
        with fails("PROOF_INVALID", "only the base"):
            Reader(broker).review(reviews.Review(json.dumps(one.fields | {"base_only": True})))
        digests = {other.fields["request"]: other.digest}
        swapped = broker.review.ProposeGrants(
            pb.ProposeGrantsRequest(dataset=data, reviews=digests)
        )
        monkeypatch.setattr(broker.review, "ProposeGrants", lambda _: swapped)
        with fails("PROOF_INVALID"):
            list(reviews.approve(broker, data, [one]))


def test_wheel_replaced_under_the_same_version_is_shown(site, do, ask, people):
    data, name = site.dataset(profile="ann"), unique("agent")
    wheels = [wheel("pkg", files={"pkg.py": it}) for it in ("A = 1", "A = 2")]
    files = {"requirements.lock": pin("pkg==1.0", *wheels)}
    old, new = (
        add(site, "def main(ctx): pass", name, base, [it], files=files, dependencies=["pkg"])
        for it, base in zip(wheels, ("", site.next_base), strict=True)
    )
    site.grant(data, old, "ann", caller="app")
    found = review(do, "ann", ask(data, new))
    (package,) = found["difference"]["packages"]
    assert package["after"] == f"1.0 sha256:{hashlib.sha256(wheels[1][1]).hexdigest()}"
    assert (found["base_only"], found["difference"]["source"]) == (False, [])


def test_source_cannot_steer_the_terminal_or_hide(site, do, ask, people):
    source = (
        "def main(ctx):\n    return 1  # \x1b[2J\u202e\u200b\rimport os\n#" + "x" * 300 + "END\n"
    )
    files = {
        "blob.bin": b"\0\1",
        "huge.txt": "a\n" * 600_000,
        "empty.txt": "",
        "coded.py": "# coding: utf-7\n#+AAo-import os\n",
        "\u202etxt.py": "",
    }
    request = ask(site.dataset(profile="ann"), add(site, source, None, files=files))
    said = do("ann", "requests", "show", request, text=True)
    assert said.isascii()
    assert "\x1b" not in said
    for it in (
        "<U+001B>[2J<U+202E><U+200B>\n| +import os",
        "xEND",
        "empty.txt is added, and empty",
        "Caution: 'blob.bin': not shown",
        "Caution: 'huge.txt': not shown",
        "Caution: 'coded.py': it is not UTF-8",
        "Caution: 'agent.py' gains characters outside ASCII",
    ):
        assert it in said


def test_requests_are_bounded_and_all_or_nothing(site, do, aml):
    author, data = site.identity("author").name, [site.dataset(profile="cy") for _ in range(10)]
    terms = policy_pb2.CreateGrantRequest(agent=pinned(aml["first"]))

    def ask(datasets):
        with site.connect(author) as broker:
            broker.review.RequestGrant(pb.RequestGrantRequest(datasets=datasets, terms=terms))

    with fails("NOT_FOUND"):
        ask([data[0], "absent"])
    assert do(author, "requests", "list") == {"requests": []}
    for _ in range(20):
        ask(data)
    with fails("TOO_LARGE", "200 open"):
        ask(data[:1])


def test_dataset_named_request(site, do, ask, aml):
    options = ("--agent", pinned(aml["first"]), "--to", "app")
    assert "name its datasets" in do("dev", "grant", "request", *options, code=3)["hint"]
    site.dataset(name="request", profile="ann")
    assert do("ann", "grant", "request", *options)["id"].startswith("grant-")
    assert review(do, "ann", ask("request", aml["source"]))["dataset"]["name"] == "request"
