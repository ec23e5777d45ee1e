"""Commands for the broker's own keys."""

import typer


def register(app: typer.Typer) -> None:
    """Adds them to `strongroom`."""
