import os

import pytest


@pytest.fixture
def do(site, command, monkeypatch):
    """Runs a command in this process, with the site's environment, where uv finds its index."""

    def run(*arguments, **options):
        for name in os.environ.keys() - site.env.keys():
            monkeypatch.delenv(name)
        for name, value in site.env.items() - os.environ.items():
            monkeypatch.setenv(name, value)
        return command(*arguments, site=site, **options)

    return run
