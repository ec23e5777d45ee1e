"""Commands for owners, requests and proposals."""

import typer


def register(app: typer.Typer) -> None:
    """Adds them to `strongroom`."""
