"""Keeps a second process out of a folder that only one may use."""

import fcntl
from typing import IO

from strongroom_proto.errors import Code, StrongroomError


def lock_or_refuse(file: int | IO[str], message: str, hint: str) -> None:
    """Takes an exclusive lock, which lasts until the file is closed. It does not wait."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StrongroomError(Code.CONFLICT, message, hint) from None
