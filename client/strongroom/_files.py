"""Reading the files that a user names, each up to a limit, and saying why one cannot be used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most


def read_bytes(path: Path, limit: int = 64 << 20) -> bytes:
    with path.open("rb") as file:
        check_at_most(len(data := file.read(limit + 1)), limit, str(path))
    return data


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
