"""A name that has changed hands is not enough to say who or what is meant."""

import shlex

import pytest

from strongroom import Client
from tests import naming
from tests.site import fails, pinned, unique

READ = "return ctx.open('data').read()"


@pytest.fixture
def taken(site, people, do, known):
    """The name of a caller whom the admin has replaced, and the first holder's fingerprint."""
    genuine = known(name := site.identity("caller", "approver").name)
    do("admin", "identity", "revoke", name)
    (site.home / f"profiles/{name}.json").unlink()
    site.identity("caller", "approver", "owner", name=name)
    return name, genuine


def test_identity_needs_its_id_or_fingerprint(site, do, known, taken):
    naming.skip_if_sealed(site)
    (name, genuine), data = taken, site.dataset(profile="ann")
    agent = "--agent", pinned(site.scripted())
    for who, *arguments in (
        ("ann", "grant", data, "--get", "uploads", "--to", name),
        ("ann", "grant", data, *agent, "--require-approval", "run", "--approver", name),
        ("dev", "grant", "request", data, *agent, "--to", name),
        ("admin", "agent", "share", site.scripted().name, "--with", name),
    ):
        assert "once belonged to another identity" in do(who, *arguments, code=2)["message"]
    do("ann", "grant", data, "--get", "uploads", "--to", genuine, code=3)
    assert do("ann", "policy", "show", data)["cedar"] == ""

    new_id = do(name, "identity", "fingerprint")["id"]
    assert do("ann", "grant", data, *agent, "--to", known(name))["caller_id"] == new_id
    do("ann", "grant", data, "--get", "uploads", "--to", new_id)
    do(name, "dataset", "get", data, "got")
    do(name, "grant", site.dataset(profile=name), "--get", "uploads")
    assert do("admin", "identity", "revoke", name)["id"] == new_id
    do("ann", "grant", data, "--get", "uploads", "--to", new_id, code=2)


def test_owner_is_warned_when_another_asks_by_id(site, do, shared, taken):
    naming.skip_if_sealed(site)
    data, new_id = shared(), do(taken[0], "identity", "fingerprint")["id"]
    terms = data.name, "--get", "uploads", "--to", new_id
    request = do("dev", "grant", "request", *terms, text=True).split("request-")[1][:20]
    proposal = do("ann", "grant", *terms)["proposal"]
    for shown in (("requests", "show", f"request-{request}"), ("proposals", "show", proposal)):
        assert f"{taken[0]} (NOT THE FIRST OF THAT NAME)" in do("bob", *shown, text=True)


def test_no_name_can_pass_for_an_id(site, people, do):
    gone = site.identity("caller")
    do("admin", "identity", "revoke", gone.id)
    refusal = do("admin", "identity", "add", gone.id, "--role", "caller", "--invite", code=2)
    assert "form of an id" in refusal["message"]
    do("admin", "dataset", "create", "ds-" + "0" * 20, code=2)


@pytest.fixture
def planted(site, people, do):
    """The name and the id of a dataset that the admin made after ann destroyed hers."""
    name = site.dataset(profile="ann")
    do("ann", "dataset", "destroy", name, "--yes")
    site.dataset(b"planted", name)
    return name, do("app", "dataset", "show", name)["id"]


def test_dataset_feeds_nobody_by_its_name(site, do, known, planted):
    name, new_id = planted
    for caller in ("app", "admin"):
        site.grant(name, site.scripted(), caller=caller)
    do("admin", "grant", name, "--get", "uploads", "--to", "ann")
    do("admin", "dataset", "owners", name, "--add", known("ann"))
    for reference in (name, f"{name}@1"):
        with fails("INVALID_ARGUMENT", "once belonged to another dataset"):
            site.run(READ, reference, profile="app")
    with fails("INVALID_ARGUMENT", "once belonged"), Client("app", home=site.home) as client:
        client.session(pinned(site.scripted()), inputs={"data": name}).__enter__()
    do("dev", "grant", "request", name, "--agent", pinned(site.scripted()), "--to", "app", code=2)
    do("ann", "dataset", "get", name, "got", code=2)

    assert site.run(READ, f"{new_id}@1", profile="app").result == "planted"
    assert site.run(READ, name).result == "planted"
    do("ann", "dataset", "adopt", name, "--yes")
    do("ann", "dataset", "get", name, "got")
    do("ann", "dataset", "add", new_id, "got")
    assert do("ann", "dataset", "show", name)["version"] == 2


def test_dataset_takes_nobodys_outputs_by_its_name(site, planted):
    (name, new_id), data = planted, site.granted(caller="app", outputs=True)
    site.grant(name, site.scripted(), caller="app", write=True)
    code = "with ctx.create('out') as file: file.write('rows')"
    with fails("INVALID_ARGUMENT", "once belonged") as caught:
        site.run(code, data, profile="app", outputs={"out": name})
    assert "the dataset's id" in caught.value.hint
    written = site.run(code, data, profile="app", outputs={"out": new_id}).outputs
    assert written == {"out": f"{new_id}@2"}
    with fails("INVALID_ARGUMENT", "same dataset"):
        site.run(code, data, outputs={"out": new_id, "again": name})


def test_destination_with_another_url_needs_its_id(site, people, do):
    naming.skip_if_sealed(site)
    name = unique("model")

    def grant(destination, **expected):
        terms = "--agent", pinned(site.scripted()), "--to", "app", "--allow", destination
        return do("ann", "grant", site.dataset(profile="ann"), *terms, **expected)

    for host, code in (("first", 0), ("first", 0), ("second", 2)):
        added = do("admin", "destination", "add", name, f"https://{host}.example")
        grant(name, code=code)
        assert added["id"] in grant(added["id"])["cedar"]
        do("admin", "destination", "remove", name)


def follow(do, who, hint):
    for command in hint[hint.index("strongroom ") :].split("&&"):
        do(who, *shlex.split(command)[1:])


def test_commands_in_hints_give_ids_for_reused_names(site, do, known, taken):
    (name, _), data, model = taken, site.dataset(profile="ann"), unique("model")
    with fails("POLICY_REFUSED") as refused:
        site.run(READ, data, profile=name)
    follow(do, "ann", refused.value.hint)
    assert site.run(READ, data, profile=name).result == "data"

    do("admin", "destination", "add", model, "https://third.example")
    do("admin", "destination", "remove", model)
    added = do("admin", "destination", "add", model, "https://fourth.example")["id"]
    terms = "--agent", pinned(site.scripted()), "--to", "app", "--approver", known(name)
    granted = do("ann", "grant", data, *terms, "--allow", added, "--max-runs", "1")
    follow(do, "admin", granted["cautions"][0])
    site.run(READ, data, profile="app")
    with fails("POLICY_REFUSED") as spent:
        site.run(READ, data, profile="app")
    follow(do, "ann", spent.value.hint)
    assert site.run(READ, data, profile="app").result == "data"
