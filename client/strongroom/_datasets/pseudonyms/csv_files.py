"""Hiding columns in CSV. What comes out is UTF-8 with LF, and keeps its delimiter.

A cell that is misread could leave a name in the clear, so any doubt is an error.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice

from strongroom._datasets.pseudonyms.columns import Column, Job, folded
from strongroom._datasets.pseudonyms.tokens import BadValue, tidy
from strongroom_proto.errors import StrongroomError, quoted
from strongroom_proto.text import encoding_of

_DELIMITERS = ",;\t|"
_BATCH = 1024  # rows
_BLANK = re.compile(r'[\s,;|"]*')
_DECLARED = re.compile(r'"?sep=(.)"?\s*')  # Excel reads this above the header
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?:?")
_QUOTES = (
    "Put quotes around any cell that contains the delimiter, and double any quotes inside the cell."
)

Rows = list[list[str]]


def hide(job: Job, source: io.BufferedReader) -> None:
    try:
        with io.TextIOWrapper(source, encoding_of(source.peek(2))) as lines:
            _Copy(job, lines).run()
    except UnicodeError:
        hint = 'If it is CSV, save it as UTF-8: in Excel, as "CSV UTF-8".'
        raise job.refusal("is not Parquet, nor text in UTF-8 or UTF-16", hint) from None


def _as_names(cells: Sequence[str]) -> list[str]:
    """A joined file brings its byte-order mark, and quotes after that are read as text."""
    return [name.strip('"') for name in tidy([*map(str.casefold, cells)])]


class _Copy:
    def __init__(self, job: Job, lines: Iterator[str]) -> None:
        self._job, self._above, delimiters = job, 0, _DELIMITERS
        for line in lines:
            if declared := _DECLARED.fullmatch(line):
                delimiters = declared[1]
            elif not _BLANK.fullmatch(line):
                break
            self._above += 1
        else:
            raise job.refusal("is empty", "The file needs at least a header line.")
        self._lines = lines
        self._delimiter = min(
            delimiters, key=lambda mark: (self._lacking(line, mark), -line.count(mark))
        )
        self._reader = csv.reader(
            chain([line], lines), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        self._rows: Rows = []  # the batch, which follows line `_start`
        self._start = self._above

    def run(self) -> None:
        (header,) = self._read(1)
        if self._job.missing(header):
            self._refuse_a_title()
        kept, dropped, last = self._job.kept(header), self._job.dropped(header), None
        self._write([[header[column.place] for column in kept]])
        while rows := self._read(_BATCH):
            if self._reader.line_num + self._above - self._start > len(rows):
                self._refuse_swallowed_rows(len(header))
            if {*map(len, rows)} != {len(header)}:
                rows = [row for row in rows if self._is_whole(row, len(header))]
            if rows:
                cells = [*zip(*rows, strict=True)]
                self._refuse_a_second_header(header, rows, cells[0])
                for column in dropped:
                    self._note_dropped(column, cells[column.place])
                self._write(zip(*(self._hidden(column, cells) for column in kept), strict=True))
                self._job.batch_written()
            if row := next((row for row in reversed(rows) if any(row)), None):
                last = row, self._rows, self._start
        if last:
            row, self._rows, self._start = last
            self._refuse_a_total(row, kept)

    def _read(self, count: int) -> Rows:
        self._start, self._rows = self._above + self._reader.line_num, []
        try:
            self._rows.extend(islice(self._reader, count))
        except csv.Error as error:
            problem = f"has a quote that is out of place or not closed, or a huge cell ({error})"
            raise self._refusal([], problem, _QUOTES) from None
        return self._rows

    def _write(self, rows: Iterable[Iterable[str]]) -> None:
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self._delimiter, lineterminator="\n").writerows(rows)
        self._job.out.write(text.getvalue().encode())

    def _hidden(self, column: Column, cells: Sequence[Sequence[str]]) -> Iterable[str]:
        self._job.samples.add(column.name, column.kind, own := cells[column.place])
        if not column.kind:
            return own
        try:
            return self._job.tokens.replace(column.kind, own)
        except BadValue as bad:
            row = next(row for row in self._rows if row[column.place :][:1] == [bad.cell])
            raise self._refusal(
                row, f"has in {quoted(column.name)} {bad.problem}", bad.hint
            ) from None

    def _note_dropped(self, column: Column, cells: Sequence[str]) -> None:
        self._job.samples.add(column.name, column.kind, cells)
        self._job.tokens.note_dropped(cells)

    def _lacking(self, line: str, delimiter: str) -> int:
        """How many of the chosen columns it would lack as a header."""
        start = line[: csv.field_size_limit()]
        cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
        return len(self._job.missing(cells))

    def _is_whole(self, row: list[str], width: int) -> bool:
        """A blank line is not, and is left out."""
        if len(row) != width and "".join(row).strip():
            problem = f"has {len(row)} cell{'s' * (len(row) > 1)}, but its header has {width}"
            raise self._refusal(row, problem, f"Give every row the same number of cells. {_QUOTES}")
        return len(row) == width

    def _refuse_a_title(self) -> None:
        for number, line in enumerate(islice(self._lines, 20), self._reader.line_num + 1):
            if not all(self._lacking(line, mark) for mark in _DELIMITERS):
                problem = f"has text above its header, which is on line {self._above + number}"
                hint = "Remove that text: names in it could not be hidden."
                raise self._job.refusal(problem, hint)

    def _refuse_a_second_header(self, header: list[str], rows: Rows, firsts: Sequence[str]) -> None:
        names = sorted(_as_names(header))
        for row in compress(rows, map({*names}.__contains__, _as_names(firsts))):
            if len(header) > 1 and sorted(_as_names(row)) == names:
                hint = (
                    "Put the files in a folder instead of joining them: their columns may be in "
                    "a different order."
                )
                raise self._refusal(row, "has its header again", hint)

    def _refuse_swallowed_rows(self, width: int) -> None:
        """Two stray quotes make one cell of the rows between them, names and all."""
        for row in self._rows:
            lines = filter(None, self._delimiter.join(row).split("\n"))
            widths = [line.count(self._delimiter) + 1 for line in lines]
            if widths[1:] and min(widths) >= width > 1:
                hint = f"{_QUOTES} If the cell does have several lines, save the table as Parquet."
                raise self._refusal(row, "has a quoted cell that seems to hold whole rows", hint)

    def _refuse_a_total(self, last: list[str], kept: list[Column]) -> None:
        if any(column.kind and _TOTAL.fullmatch(folded(last[column.place])) for column in kept):
            hint = (
                "Remove that row: once its label is a token, agents would take it for a party. "
                "If it really is a party, move the row up."
            )
            raise self._refusal(last, "ends with a row of totals", hint)

    def _refusal(self, row: list[str], problem: str, hint: str) -> StrongroomError:
        """For a row that is not in the batch, the line is the one after it."""
        line = self._start + 1
        for earlier in self._rows:
            if earlier is row:
                break
            line += 1 + sum(cell.count("\n") for cell in earlier)
        return self._job.refusal(f"{problem}, on line {line}", hint)
