"""A small job, with short ways to grant it, run it and download its output."""

from pathlib import Path

from strongroom import Client
from tests import naming
from tests.site import fails, pinned, unique

COPY = 'ctx.create("out", "wb").write(ctx.open("data", "rb").read())'
BOTH = 'ctx.create("detail", "wb").write(b"raw rows"); ctx.create("out", "wb").write(b"total")'


class Job:
    """A ledger of ann's that the script agent copies to a report, for app."""

    def __init__(self, site, do, ledger=None):
        self.site, self._do = site, do
        self.ledger, self.report = ledger or site.dataset(b"rows", profile="ann"), unique("report")
        self.agent, self.app = pinned(site.scripted()), naming.identity(site, "app")
        self.whose = "--agent", self.agent, "--to", self.app

    def words(self, download=True):
        downloads = ("--download", self.report) * download
        return self.ledger, "--output", f"out={self.report}", *downloads, *self.whose

    def grant(self, *more, by="ann", **options):
        return self._do(by, "grant", *self.words(), *more, **options)

    def run(self, source=None, target=None, **options):
        options = {"profile": "app", "outputs": {"out": target or self.report}} | options
        return self.site.run(COPY, source or self.ledger, **options)

    def get(self, dataset=None, by="app"):
        with Client(by, home=self.site.home) as client:
            client.download(dataset or self.report, path := Path(unique("got")))
        return path.read_bytes()

    def grants(self, dataset, owner="ann"):
        with Client(owner, home=self.site.home) as client:
            return client.list_grants(dataset)

    def approve(self, owner, request, *more, **options):
        digests = [
            shown["digest"] for shown in self._do(owner, "requests", "show", request)["reviews"]
        ]
        return self._do(
            owner, "requests", "approve", *digests, "--identity", self.app, *more, **options
        )


def refused(dataset, what):
    return fails("POLICY_REFUSED", f"dataset '{dataset}' refuses {what}")
