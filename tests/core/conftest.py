import pytest

from tests.core.world import Core


@pytest.fixture
def core():
    return Core()
