import pytest

from tests.meddler import DATA, Meddler
from tests.site import Site


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    site = Site.copy_of(
        template, tmp_path_factory.mktemp("site"), backend, remote_simulated_workers=True
    )
    yield site.start("--no-worker")
    site.stop()


@pytest.fixture(scope="module")
def meddler(site):
    return Meddler(site)


@pytest.fixture(scope="module")
def data(site):
    return site.granted(DATA)


@pytest.fixture
def own_data(site):
    """For a test that changes its policy."""
    return site.granted(DATA)
