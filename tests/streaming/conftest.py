from tests.warm.conftest import cage, client, do, server  # noqa: F401
