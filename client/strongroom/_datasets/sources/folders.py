"""The files at a path on this machine, without those that other programs leave beside them."""

import os
import re
from pathlib import Path

from strongroom._datasets.sources.origins import Found
from strongroom._files import first_few
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError

# What file managers and spreadsheets leave beside the data.
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.git|__MACOSX|\.~lock\..*#")
# Spark's and Dask's. The summaries hold each column's least and greatest value.
_BESIDE_PARQUET = re.compile(r"_SUCCESS|_metadata|_common_metadata|\..+\.crc")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"  # how a ._NAME that macOS writes begins (RFC 1740)
_OFFICE_SUFFIX = re.compile(r"\.(doc|dot|xl|pp|pot)\w{0,2}", re.IGNORECASE)
_LARGEST_OFFICE_LOCK = 256  # it holds a user's name, twice


def found_at(source: Path, hiding_columns: bool) -> Found:
    def fail(error: OSError) -> None:
        raise error

    found = {} if source.is_dir() else {source.name: source}
    left_out = []
    for folder, folders, names in os.walk(source, onerror=fail) if not found else ():
        litter = {name for name in (*folders, *names) if _is_litter(Path(folder, name))}
        litter.update(filter(_BESIDE_PARQUET.fullmatch, names) if hiding_columns else ())
        left_out += [Path(folder, name).relative_to(source).as_posix() for name in litter]
        folders[:] = [name for name in folders if name not in litter]
        links = [below for below in folders if Path(folder, below).is_symlink()]
        for path in (Path(folder, name) for name in (*names, *links) if name not in litter):
            if not path.is_file():
                message = f"{path} is not a plain file, so it would be missing from the dataset."
                hint = "Replace it with a copy of the real file, or move it out of the folder."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
            found[path.relative_to(source).as_posix()] = path
            limits.check_at_most(len(found), limits.MAX_FILES, "The number of files", "")
    if not found:
        but = f" except {first_few(sorted(left_out))}, which would be left out" if left_out else ""
        raise StrongroomError(Code.INVALID_ARGUMENT, f"The folder {source} has no files{but}.")
    size = sum(file.stat().st_size for file in found.values())
    limits.check_at_most(size, limits.MAX_DATASET, "The dataset")
    files = {limits.check_path(name): found[name] for name in sorted(found)}
    return Found(files, source.is_dir(), sorted(left_out))


def has_a_litter_name(name: str, hiding_columns: bool) -> bool:
    return bool(_LITTER.fullmatch(name) or (hiding_columns and _BESIDE_PARQUET.fullmatch(name)))


def _is_litter(path: Path) -> bool:
    """A name that begins with ._ or ~$ could also be that of data, so it does not decide alone."""
    if path.name.startswith("._") and path.is_file():
        with path.open("rb") as file:
            return file.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE
    if path.name.startswith("~$") and path.is_file():  # Windows lets nobody read one that is in use
        locks = _OFFICE_SUFFIX.fullmatch(path.suffix) or (path.parent / path.name[2:]).is_file()
        return bool(locks) and path.stat().st_size <= _LARGEST_OFFICE_LOCK
    return bool(_LITTER.fullmatch(path.name))
