"""Commands for the master key."""

import typer


def register(app: typer.Typer) -> None:
    """Adds them to `strongroom`."""
