"""What spreadsheets do to a CSV file, said to its owner.

A dataset is sealed byte for byte. If an agent then fails on it, the caller is not told why, since a
traceback holds data. So the upload is the one moment to tell someone who can see the file.
"""

import codecs
import csv
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from strongroom._datasets.sources.origins import SAMPLE, File, subject
from strongroom_proto.errors import StrongroomError

_MOST_FILES = 20
_SEPARATORS = {";": "semicolons", "\t": "tabs"}


def oddities(files: Mapping[str, File]) -> Iterator[str]:
    """From the start of the only file, or of the first few that are CSV."""
    for name in islice(files if len(files) == 1 else filter(_is_csv, files), _MOST_FILES):
        with suppress(OSError, StrongroomError):
            if found := _oddity(name, _sample(files[name])):
                yield f"{subject(files[name])} {found}"


def _is_csv(name: str) -> bool:
    return name.lower().endswith(".csv") and not name.rpartition("/")[2].startswith(".")


def _sample(file: File) -> bytes:
    if not isinstance(file, Path):
        return file.sample()
    with file.open("rb") as opened:
        return opened.read(SAMPLE)


def _oddity(name: str, start: bytes) -> str:
    if not start:
        return "is empty."
    if not _is_csv(name):
        return ""
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")().decode(start)
    except UnicodeDecodeError as error:
        return (
            f"is not UTF-8 (see byte {error.start}). Agents read UTF-8 unless they name another "
            'encoding. In Excel, save it as "CSV UTF-8".'
        )
    header = text.partition("\n")[0]
    for mark, name in _SEPARATORS.items():
        if header.count(mark) > header.count(","):
            return f"is separated by {name}. An agent that expects commas will find no columns."
    return _ragged_row(text if len(start) < SAMPLE else text.rpartition("\n")[0])


def _ragged_row(text: str) -> str:
    """Python's DictReader would shift such a row's cells without a word."""
    rows, width = csv.reader(io.StringIO(text, newline=None), skipinitialspace=True, strict=True), 0
    with suppress(csv.Error):  # the sample may end inside a quoted cell
        for row in rows:
            if width > 1 and len(row) > width and any(row[width:]):
                return (
                    f"has {len(row)} cells on line {rows.line_num}, but {width} in its header. "
                    "Put quotes around any cell that contains a comma."
                )
            width = width if width > 1 else len(row)  # a title has one cell
    return ""
