"""Opening the files that a user names, and saying why one cannot be used."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE, check_at_most


def read_bytes(path: Path, limit: int = 64 << 20) -> bytes:
    with path.open("rb") as file, io.BytesIO() as data:
        while piece := file.read(PIECE):  # one read of `limit` bytes would allocate them all
            data.write(piece)
            check_at_most(data.tell(), limit, str(path))
        return data.getvalue()


def open_exclusively(path: Path) -> io.FileIO:
    """For appending. Until it is closed, no other command can open it this way."""
    file = io.FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
    try:
        _lock(file.fileno())
    except (BlockingIOError, PermissionError):
        file.close()
        message = f"Another command is writing {path}."
        hint = "Wait for that command to finish, or stop it."
        raise StrongroomError(Code.CONFLICT, message, hint) from None
    return file


def file_error(error: OSError) -> StrongroomError:
    wrong_path = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
    message = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    if isinstance(error, wrong_path | FileExistsError):
        return StrongroomError(Code.INVALID_ARGUMENT, message, "Check the path.")
    return StrongroomError(Code.STORAGE_FAILED, message)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(error) from error


def first_few(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if paths[5:] else "")


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 1 << 40, os.SEEK_SET)  # a lock there also keeps readers from its bytes
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
