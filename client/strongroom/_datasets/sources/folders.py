"""The files at a path on this machine, without those that other programs leave beside them."""

import os
import re
from pathlib import Path

from strongroom._datasets.pseudonyms import hidden_files
from strongroom._datasets.sources.origins import Found
from strongroom._files import first_few
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError

# What file managers and spreadsheets leave beside the data.
LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.git|__MACOSX|\.~lock\..*#")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"  # how a ._NAME that macOS writes begins (RFC 1740)
_OFFICE_SUFFIX = re.compile(r"\.(doc|dot|xl|pp|pot)\w{0,2}", re.IGNORECASE)
_LARGEST_OFFICE_LOCK = 256  # it holds a user's name, twice


def found_at(path: Path, hiding_columns: bool) -> Found:
    files, left_out = _dataset_files(path, hidden_files.BESIDE_PARQUET if hiding_columns else None)
    return Found(files, path.is_dir(), left_out)


def _dataset_files(
    source: Path, more_litter: re.Pattern[str] | None = None
) -> tuple[dict[str, Path], list[str]]:
    """With the paths that are left out."""

    def fail(error: OSError) -> None:
        raise error

    found = {} if source.is_dir() else {source.name: source}
    left_out = []
    for folder, folders, names in os.walk(source, onerror=fail) if not found else ():
        litter = {name for name in (*folders, *names) if _is_litter(Path(folder, name))}
        litter.update(filter(more_litter.fullmatch, names) if more_litter else ())
        left_out += [Path(folder, name).relative_to(source).as_posix() for name in litter]
        folders[:] = [name for name in folders if name not in litter]
        links = [below for below in folders if Path(folder, below).is_symlink()]
        for path in (Path(folder, name) for name in (*names, *links) if name not in litter):
            if not path.is_file():
                message = f"{path} is not a plain file, so it would be missing from the dataset."
                raise StrongroomError(
                    Code.INVALID_ARGUMENT,
                    message,
                    "Replace it with a copy of the real file, or move it out of the folder.",
                )
            found[path.relative_to(source).as_posix()] = path
            limits.check_at_most(len(found), limits.MAX_FILES, "The number of files", "")
    if not found:
        but = f" except {first_few(sorted(left_out))}, which would be left out" if left_out else ""
        raise StrongroomError(Code.INVALID_ARGUMENT, f"The folder {source} has no files{but}.")
    size = sum(file.stat().st_size for file in found.values())
    limits.check_at_most(size, limits.MAX_DATASET, "The dataset")
    return {limits.check_path(name): found[name] for name in sorted(found)}, sorted(left_out)


def _is_litter(path: Path) -> bool:
    """A name that begins with ._ or ~$ could also be that of data, so it does not decide alone."""
    if path.name.startswith("._") and path.is_file():
        with path.open("rb") as file:
            return file.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE
    if path.name.startswith("~$") and path.is_file():  # Windows lets nobody read one that is in use
        locks = _OFFICE_SUFFIX.fullmatch(path.suffix) or (path.parent / path.name[2:]).is_file()
        return bool(locks) and path.stat().st_size <= _LARGEST_OFFICE_LOCK
    return bool(LITTER.fullmatch(path.name))
