import pytest

from strongroom import Client
from tests.gateway.conftest import cage, server  # noqa: F401


@pytest.fixture
def client(site):
    with Client(home=site.home) as client:
        yield client


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, **{"site": site} | options)
