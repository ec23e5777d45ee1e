import pytest

from tests import outside
from tests.gateway.conftest import cage, server  # noqa: F401
from tests.site import Site
from tests.warm.conftest import client, do  # noqa: F401


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores):
    """Two runs fill a caller's queue, and four sessions their share."""
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(template, folder, backend, max_runs=4, sessions_per_caller=4)
    site.moved(*stores)
    try:
        with outside.reachable_by(site):
            yield (site.start_behind if stores else site.start)("--slots", "4")
    finally:
        site.stop()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
