"""Where each generated part goes: between two comments in a page that is otherwise prose."""

import re
from collections.abc import Callable
from pathlib import Path

from scripts.manual import cedar, commands, errors, limits, rpcs, sdk, settings

PARTS: dict[str, dict[str, Callable[[], str]]] = {
    "cedar.md": {
        "actions": cedar.actions,
        "facts": cedar.facts,
        "call facts": cedar.call_facts,
        "reveal facts": cedar.reveal_facts,
    },
    "cli.md": {"commands": commands.reference},
    "grpc.md": {"services": rpcs.reference},
    "limits-and-errors.md": {"limits": limits.reference, "errors": errors.reference},
    "sdk.md": {"classes": sdk.reference},
    "settings.md": {"tables": settings.reference},
}
END = "<!-- End of what is generated. -->"


def start(part: str) -> str:
    return f"<!-- Generated from the code by scripts/generate-docs: {part} -->"


def stale(docs: Path) -> dict[Path, str]:
    """The pages that differ from the code, each with the text that it should have."""
    found = {}
    for name, parts in PARTS.items():
        text = old = (docs / name).read_text(encoding="utf-8")
        for part, make in parts.items():
            place = re.search(f"{re.escape(start(part))}(.*?){re.escape(END)}", text, re.DOTALL)
            if not place:
                raise LookupError(f"{name} needs the lines {start(part)} and {END}")
            text = f"{text[: place.start(1)]}\n\n{make()}\n\n{text[place.end(1) :]}"
        if text != old:
            found[docs / name] = text
    return found
