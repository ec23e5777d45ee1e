import time

import pytest

from strongroom._datasets import sender
from strongroom_host.broker.app import chores
from tests.lifecycle.tools import new_key
from tests.site import Site
from tests.storage.tools import QUOTA, SEGMENT, noise


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return new_key(tmp_path_factory.mktemp("key"))


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores, key):
    settings = {"backup_recipients": [key.recipient], "quotas": {"storage_bytes": QUOTA}}
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(template, folder, backend, result_days=30, **settings).moved(*stores)
    try:
        yield site.start_behind() if stores else site.start()
    finally:
        site.stop()


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, **{"site": site} | options)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """So that a few MiB are a large upload. The broker takes segments of any size."""
    monkeypatch.setattr(sender, "SEGMENT", SEGMENT)


@pytest.fixture
def who(site):
    return site.identity("owner", "author", "caller").name


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "big").write_bytes(noise(5.5))
    return path


@pytest.fixture
def a_day_on(monkeypatch):
    """A bucket's times cannot be set back, so the chores' limit is set forward."""
    return lambda: monkeypatch.setattr(chores, "_unused_since", lambda: time.time() + 5)
