"""Turning the code's plain text into Markdown."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast


def prose(text: str) -> str:
    """On one line, with mentions of pages as links, and nothing else taken for markup."""
    pieces = " ".join(text.split()).split("`")
    for place in range(0, len(pieces), 2):
        escaped = re.sub(r"[<*]", r"\\\g<0>", pieces[place])
        pieces[place] = re.sub(
            r"docs/((?:[\w-]+/)?([\w-]+)\.md(#[\w-]+)?)", r"[\2](../\1)", escaped
        )
    return "`".join(pieces)


def paragraphs(text: str) -> list[str]:
    return [prose(it) for it in inspect.cleandoc(text).split("\n\n") if it.strip()]


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(it).replace("|", "\\|") for it in cells) + " |"

    return "\n".join([line(head), "|" + "---|" * len(head), *map(line, rows)])


def joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(it for it in blocks if it)


def codes(names: Iterable[object]) -> str:
    return ", ".join(f"`{it}`" for it in names)


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def size(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power and count % (1 << power) == 0:
            return f"{count >> power} {unit}"
    return f"{count:,} bytes"


def source_of(kind: type) -> ast.ClassDef:
    return cast(ast.ClassDef, ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0])


def attribute_docs(kind: type) -> dict[str, str]:
    """The string that follows each annotated attribute, which Python itself does not keep."""
    docs = {}
    for pair in pairwise(source_of(kind).body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docs[name] = prose(text)
    return docs
