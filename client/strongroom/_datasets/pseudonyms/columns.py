"""Finding the chosen columns among a file's own, and hiding them in a batch of rows."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from strongroom._datasets.pseudonyms.samples import Samples
from strongroom._datasets.pseudonyms.spool import SpooledFile
from strongroom._datasets.pseudonyms.table import TableWriter
from strongroom._datasets.pseudonyms.tokens import DROPPED, Tokens, tidy
from strongroom._datasets.sources.origins import File, subject
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1.dataset_pb2 import Pseudonyms


def folded(name: str) -> str:
    """Names of columns match whatever their case and spacing."""
    return tidy([unicodedata.normalize("NFKC", name).casefold()])[0]


def parse(pseudonymise: Iterable[str], drop: Iterable[str]) -> Pseudonyms:
    """Each is a list with commas, of COLUMN or COLUMN=KIND. A name with a comma takes quotes."""

    def words(options: Iterable[str]) -> list[str]:
        lines = (" ".join(option.split()) for option in options)
        return [
            word
            for line in lines
            for word in next(csv.reader([line or " "], skipinitialspace=True))
        ]

    chosen = Pseudonyms(dropped=sorted({*map(folded, words(drop))}))
    for word in words(pseudonymise):
        name, _, kind = map(folded, word.rpartition("=") if "=" in word else (word, "", ""))
        kind = kind or re.sub(r"\W+", "_", name).strip("_")
        if chosen.columns.setdefault(name, kind) != kind:
            message = f"The column {quoted(name)} is given two kinds."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Name each column once.")
    return chosen


@dataclass(frozen=True)
class Column:
    place: int
    name: str
    kind: str  # empty if it stays as it is


@dataclass(frozen=True)
class Job:
    """One file to hide columns in."""

    path: File
    chosen: Pseudonyms
    tokens: Tokens
    table: TableWriter
    samples: Samples
    out: SpooledFile
    held: int  # so many bytes of the outcome are in the version that is appended to
    progress: Callable[[int], None]  # is told the size of the outcome so far

    def missing(self, header: Iterable[str]) -> list[str]:
        return sorted({*self.chosen.columns, *self.chosen.dropped} - {*map(folded, header)})

    def kept(self, header: Sequence[str]) -> list[Column]:
        """Raises unless each chosen column is there exactly once."""
        names = [*map(folded, header)]
        for name in self.missing(header):
            close = "".join(
                f"Did you mean {quoted(close)}? "
                for close in difflib.get_close_matches(name, names, 1)
            )
            raise self.refusal(
                f"has no column {quoted(name)}",
                f"{close}Each file must be Parquet, or CSV with a header, and must have every "
                "column that you named. Put other files in another dataset.",
            )
        for name in (*self.chosen.columns, *self.chosen.dropped):
            if names.count(name) > 1:
                problem = f"has {names.count(name)} columns named {quoted(name)}"
                hint = "Give each of those columns its own name, and list them all."
                raise self.refusal(problem, hint)
        kept = [
            Column(place, header[place], self.chosen.columns.get(name, ""))
            for place, name in enumerate(names)
            if name not in self.chosen.dropped
        ]
        if not kept:
            raise self.refusal("would have no column left", "Drop fewer columns.")
        return kept

    def dropped(self, header: Sequence[str]) -> list[Column]:
        return [
            Column(place, name, DROPPED)
            for place, name in enumerate(header)
            if folded(name) in self.chosen.dropped
        ]

    def batch_written(self) -> None:
        """The values of rows that the dataset has already are in one of its tables already."""
        lines = self.tokens.take_lines()
        if not self.held or self.out.tell() > self.held:
            self.table.add(lines)
        self.progress(self.out.tell())

    def refusal(self, problem: str, hint: str) -> StrongroomError:
        message = f"{subject(self.path)} {problem}, so nothing was uploaded."
        return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
