"""What spreadsheets do to a CSV file, said to its owner.

A dataset is sealed byte for byte. If an agent then fails on it, the caller is not told why, since a
traceback holds data. So the upload is the one moment to tell someone who can see the file.
"""

import codecs
import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

_MOST_FILES, _SAMPLE = 20, 1 << 16
_SEPARATORS = {";": "semicolons", "\t": "tabs"}


def oddities(source: Path) -> Iterator[str]:
    """From the start of the first few files. A pipe cannot be read twice, and is left alone."""
    paths = source.rglob("*.[cC][sS][vV]") if source.is_dir() else [source]
    for path in islice(paths, _MOST_FILES):
        with suppress(OSError):
            if path.is_file() and not path.name.startswith(".") and (found := _oddity(path)):
                yield f"{path} {found}"


def _oddity(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_SAMPLE)
    if not start:
        return "is empty."
    if path.suffix.lower() != ".csv":
        return ""
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")().decode(start)
    except UnicodeDecodeError as error:
        return (
            f"is not UTF-8 (see byte {error.start}), which agents read unless they name an "
            'encoding. In Excel, save it as "CSV UTF-8".'
        )
    header = text.partition("\n")[0]
    for mark, name in _SEPARATORS.items():
        if header.count(mark) > header.count(","):
            return f"is separated by {name}. An agent that expects commas will find no columns."
    return _ragged_row(text if len(start) < _SAMPLE else text.rpartition("\n")[0])


def _ragged_row(text: str) -> str:
    """Python's DictReader would shift such a row's cells without a word."""
    rows, width = csv.reader(io.StringIO(text, newline=None), skipinitialspace=True, strict=True), 0
    with suppress(csv.Error):  # the sample may end inside a quoted cell
        for row in rows:
            if width > 1 and len(row) > width and any(row[width:]):
                return (
                    f"has {len(row)} cells on line {rows.line_num}, and {width} in its header. "
                    "Put quotes round any cell that holds a comma."
                )
            width = width if width > 1 else len(row)  # a title has one cell
    return ""
