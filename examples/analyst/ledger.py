"""The ledger, and how much of it a model may be shown."""

import csv
import io
import re
from collections.abc import Iterable

from reading import write_plain_copy  # type: ignore[import-not-found]

from strongroom_enclave import Context

_PSEUDONYM = re.compile(r"[a-z0-9_]+_[a-z234679]{16}")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d(T[\d:.]{8,18})?)?")


class Ledger:
    HIDDEN = "[text]"

    def __init__(self, ctx: Context) -> None:
        dates, text_columns = ctx.task.get("dates"), ctx.task.get("text_columns", [])
        copy = io.StringIO(newline="")
        self.types = write_plain_copy(lambda: ctx.open("ledger"), copy, dates, text_columns)
        self.csv = copy.getvalue().encode()
        copy.seek(0)
        by_column = _pseudonyms(self.types, csv.reader(copy))
        self._known = {*self.types, "index", "count"}.union(*by_column.values())
        self.schema = "\n".join(
            f"{name!r}: {'pseudonyms' if by_column.get(name) else kind}"
            for name, kind in self.types.items()
        )

    def table_for_the_model(self, table: list[list[object]], code: str) -> list[list[object]]:
        return [
            [cell if self._may_be_shown(cell, code) else self.HIDDEN for cell in row]
            for row in table
        ]

    def error_for_the_model(self, error: str, code: str) -> str:
        """Its type, its line, and any name that it quotes. The rest may quote a cell."""
        found = re.search(r"^[\w.]*?(\w*(?:Error|Exception|Exit))\b", error, re.MULTILINE)
        lines = re.findall(r", line (\d+)", error[: found.start()] if found else "")
        quoted = [name for name in re.findall(r"'(\w+)'", error) if self._may_be_shown(name, code)]
        where = f" at line {lines[0]}" if lines else ""
        about = f", about {', '.join(dict.fromkeys(quoted))}" if quoted else ""
        return f"It failed with {found[1] if found else 'an error'}{where}{about}."

    def _may_be_shown(self, cell: object, code: str) -> bool:
        """`code` is the model's own, so a label that it wrote tells it nothing."""
        if not isinstance(cell, str):
            return True
        is_a_label = cell in re.findall(r"\w+", code) or f"'{cell}'" in code.replace('"', "'")
        return is_a_label or cell in self._known or bool(_DATE.fullmatch(cell))


def _pseudonyms(names: Iterable[str], rows: Iterable[list[str]]) -> dict[str, set[str]]:
    """Those of each column that has nothing else. A memo could be made to look like one."""
    places = {name: place for place, name in enumerate(names)}
    found: dict[str, set[str]] = {name: set() for name in places}
    for row in rows:
        for name in [*found]:
            if _PSEUDONYM.fullmatch(cell := row[places[name]]):
                found[name].add(cell)
            elif cell:
                del found[name]
    return found
