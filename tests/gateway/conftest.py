import json
from pathlib import Path

import pytest

from strongroom import Client
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from tests.mcp_servers import serving_a_bank
from tests.outside import script, serving
from tests.site import pinned, unique


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def server():
    with serving() as it:
        yield it


@pytest.fixture
def bank(site):
    with serving_a_bank() as bank:
        yield bank


class Cage:
    """A new dataset, and ways to let the script agent call out with it."""

    def __init__(self, site, do):
        self.site, self.do, self.data = site, do, site.dataset()

    def secret(self, value, name=None):
        with self.site.connect() as broker:
            request = CreateSecretRequest(name=name or unique("key"), value=value, replace=True)
            return broker.secrets.CreateSecret(request).secret.name

    def add(self, url, *options):
        self.do("destination", "add", name := unique("api"), url, *options)
        self.added.append(name)
        return name

    def grant(self, *options, data=None):
        agent = pinned(self.site.scripted())
        return self.do("grant", data or self.data, "--agent", agent, *options, "--json")

    def allow(self, url, *options, terms=()):
        self.grant("--allow", name := self.add(url, *options), *terms)
        return name

    def forbid(self, statements):
        self.site.set_policy(self.data, self.do("policy", "show", self.data).out + statements)

    def run(self, code, data=None, **options):
        self.last = self.site.run(script(code), data or self.data, **options)
        return self.last.result

    def verify(self, run_id=None, *options, code=0):
        with Client(home=self.site.home) as client:
            Path("receipt").write_bytes(client.receipt(run_id or self.last.run_id))
        self.do("trust", "export", "trust")
        return self.do("verify", "receipt", "--trust", "trust", *options, "--json", code=code)

    def open_transcript(self, run_id=None):
        self.grant("--transcripts")
        opened = self.do("transcript", "open", run_id or self.last.run_id, "--out", "t", "--json")
        assert json.loads(Path("t").read_text())["calls"]
        return opened["calls"]


@pytest.fixture
def cage(site, do):
    (made := Cage(site, do)).added = []
    yield made
    for name in made.added:  # the next test's server may be given the same port
        if any(it["name"] == name for it in do("destination", "list", "--json")["destinations"]):
            do("destination", "remove", name)
