"""Commands for retention, destruction, backup and restoring."""

import typer


def register(app: typer.Typer) -> None:
    """Adds them to `strongroom`."""
