import pytest

from tests.gateway.conftest import cage, server  # noqa: F401
from tests.lifecycle.tools import new_key
from tests.site import Site


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    """The recovery identity of the broker's backups."""
    return new_key(tmp_path_factory.mktemp("key"))


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, key):
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(template, folder, backend, backup_recipients=[key.recipient])
    site.simulated = site.vendor()
    try:
        yield site.start()
    finally:
        site.stop()


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, **{"site": site} | options)
