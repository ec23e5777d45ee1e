"""The ledger, and how much of it a model may be shown."""

import builtins
import csv
import io
import re

from reading import write_plain_copy  # type: ignore[import-not-found]

from strongroom_enclave import Context

# Only these kinds, or a memo with underscores for its spaces could pass as one.
_PSEUDONYM = re.compile(r"(party|account|name)_[a-z234679]{16}")
_ERROR = re.compile(
    rf"^({'|'.join(name for name in vars(builtins) if name.endswith('Error'))})\b", re.MULTILINE
)
_DATE = re.compile(r"\d{4}-\d\d(-\d\d(T[\d:.]{8,18})?)?")


class Ledger:
    HIDDEN = "[text]"

    def __init__(self, ctx: Context) -> None:
        dates, text_columns = ctx.task.get("dates"), ctx.task.get("text_columns", [])
        copy = io.StringIO(newline="")
        self.types = write_plain_copy(lambda: ctx.open("ledger"), copy, dates, text_columns)
        self.csv = copy.getvalue().encode()
        copy.seek(0)
        self._labels = {*self.types, "index", "count"}
        first_row = next(csv.reader(copy), [""] * len(self.types))
        self.schema = "\n".join(
            f"{name!r}: {'pseudonyms' if _PSEUDONYM.fullmatch(cell) else kind}"
            for (name, kind), cell in zip(self.types.items(), first_row, strict=True)
        )

    def table_for_the_model(self, table: list[list[object]], code: str) -> list[list[object]]:
        return [
            [cell if self._may_be_shown(cell, code) else self.HIDDEN for cell in row]
            for row in table
        ]

    def error_for_the_model(self, error: str, code: str) -> str:
        """Its type, its line, and any name that it quotes. The rest may quote a cell."""
        found = _ERROR.search(error)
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
        is_a_value = _PSEUDONYM.fullmatch(cell) or _DATE.fullmatch(cell)
        return is_a_label or cell in self._labels or bool(is_a_value)
