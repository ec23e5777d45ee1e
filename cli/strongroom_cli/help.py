"""How a command's help reads. A docstring may end with "Examples:", and an indented line each."""

import re
import textwrap
from typing import TYPE_CHECKING, Any

from typer.core import TyperCommand

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

_METAVARS = {"<str>": "TEXT", "<int>": "N", "<int range>": "N", "<file>": "FILE", "<path>": "PATH"}
_NO_REAL_BOUND = re.compile(r"(; )?(\d<=x<=2147483647|x>=0)")


class Command(TyperCommand):
    def __init__(self, name: str | None, **settings: Any) -> None:
        super().__init__(name, **settings)
        self.help, _, examples = (self.help or "").partition("\n\nExamples:\n")
        self.examples = textwrap.dedent(examples).splitlines()
        self.short_help = re.split(r"(?<=\.)\s", self.help)[0]

    def collect_usage_pieces(self, ctx: "Context") -> list[str]:
        """Options follow the command, and arguments are in capitals, as in the manual."""
        options, *arguments = super().collect_usage_pieces(ctx)
        return [*map(_argument, arguments), options]

    def sections(self, ctx: "Context") -> dict[str, list[tuple[str, str]]]:
        """Each argument and option with its help, and without Python's types."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            name, text = parameter.get_help_record(ctx) or ("", "")
            text = _NO_REAL_BOUND.sub("", text).replace("[; ", "[").removesuffix("[]").strip()
            if parameter.param_type_name == "option":
                sections["Options"] += [(_option(name), text)] * bool(name)
            elif text := text.removesuffix("[required]").strip():
                sections["Arguments"].append((_argument(name.partition(" <")[0]), text))
        return sections

    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        for title, rows in self.sections(ctx).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        write_examples(formatter, self.examples)


def write_examples(formatter: "HelpFormatter", lines: list[str]) -> None:
    """Never wrapped, so that they can be copied."""
    if lines:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in lines))


def _argument(shown: str) -> str:
    """Typer gives {name} or [name]. A metavar of ours is already as it should be."""
    name = re.sub("[{}]", "", shown)
    return name.upper() if re.fullmatch(r"\[?[a-z_]{3,}\]?(\.\.\.)?", name) else name


def _option(shown: str) -> str:
    def metavar(found: re.Match[str]) -> str:
        kind = re.sub(r"list\[(.*)\]", r"\1", found[0])
        return _METAVARS.get(kind.lower(), kind.strip("<>"))

    return re.sub("<.*>", metavar, shown)
