from types import SimpleNamespace

import pytest

from strongroom._broker.profiles import Profiles
from strongroom_proto.pem import fingerprint, key_fingerprint
from tests.review.jobs import Job
from tests.site import pinned


@pytest.fixture
def do(site, command):
    """`do(who, ...)` runs a command as that profile, and gives its JSON."""

    def run(who, *arguments, code=0, text=False):
        options = ("--as", who, *["--json"] * (not text))
        answer = command(*arguments, *options, site=site, code=code)
        return answer.text if text else answer["error"] if code else answer

    return run


@pytest.fixture(scope="module")
def people(site):
    """Three owners, an author and a caller."""
    for name in ("ann", "bob", "cy"):
        site.identity("owner", name=name)
    site.identity("author", name="dev")
    site.identity("caller", name="app")


@pytest.fixture
def known(site):
    """What `identity fingerprint` prints for a profile."""
    digest = key_fingerprint if site.stewards else fingerprint
    return lambda name: f"{name}@{digest(Profiles(site.home).load(name).certificate)}"


@pytest.fixture
def shared(site, people, do, known):
    """Makes a dataset of ann's and others', with short ways to work on it."""

    def make(quorum=2, others=("bob", "cy"), granted=False):
        name = site.dataset(profile="ann")
        terms = ("--agent", pinned(site.scripted()), "--to", "app")
        if granted:
            do("ann", "grant", name, *terms)
        adding = [it for other in others for it in ("--add", known(other))]
        assert do("ann", "dataset", "owners", name, *adding, "--quorum", quorum)["passed"]

        def sign(who, proposal, **options):
            digest = do(who, "proposals", "show", proposal)["digest"]
            return do(who, "proposals", "sign", digest, **options)

        return SimpleNamespace(
            name=name,
            sign=sign,
            grant=lambda *more, by="ann": do(by, "grant", name, *terms, *more),
            policy=lambda: do("ann", "policy", "show", name),
            run=lambda: site.run("return 1", name, profile="app"),
        )

    return make


@pytest.fixture
def job(site, do):
    return Job(site, do)
