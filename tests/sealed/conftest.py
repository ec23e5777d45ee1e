import pytest

from tests.site import Site


@pytest.fixture
def own_site(sealed_template, tmp_path, backend):
    """A sealed broker that is not yet started."""
    site = Site.copy_of(sealed_template, tmp_path, backend)
    yield site
    site.stop()
