from pathlib import Path

import pytest

from strongroom import Client
from tests.site import pinned, unique


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture(scope="module")
def other(site):
    """A second agent that runs the code in its task."""
    return site.agent()


@pytest.fixture
def target(site, do):
    """Makes an empty dataset that an agent may read and write."""

    def make(agent=None, profile="admin"):
        do("dataset", "create", name := unique("out"), "--as", profile)
        site.grant(
            name, agent or site.scripted(), profile, write=True, outputs=True, caller="admin"
        )
        return name

    return make


@pytest.fixture
def get(site, do):
    """Permits downloads on each of `granted`, and gives the bytes or the folder."""

    def run(version, *granted, agent=None, options=(), code=0):
        for it in granted:
            do("grant", it, "--agent", pinned(agent or site.scripted()), "--get", "outputs")
        said = do("dataset", "get", version, path := Path(unique("got")), *options, code=code)
        if code:
            assert not [*Path().glob(path.name), *Path().glob(".get-*")]
            return said.text
        return path.read_bytes() if path.is_file() else path

    return run


@pytest.fixture
def verify(site, do):
    def save(receipt):
        if isinstance(receipt, str):
            with Client(home=site.home) as client:
                receipt = client.receipt(receipt)
        (path := Path(unique("receipt"))).write_bytes(receipt)
        return path

    def run(receipt, *options, linked=(), code=0):
        if not Path("trust").exists():
            do("trust", "export", "trust")
        links = (part for it in linked for part in ("--linked", save(it)))
        return do(
            "verify", save(receipt), "--trust", "trust", *links, *options, "--json", code=code
        )

    return run
