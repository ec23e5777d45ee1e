"""A token or a PIN, from a file or the environment."""

import os

from strongroom_host.custody.interface import unavailable
from strongroom_proto.text import decode

_MAX = 16 << 10
_taken: dict[str, str] = {}


class Credential:
    def __init__(self, what: str, file: str, variable: str) -> None:
        self._what, self._file, self._variable = what, file, variable
        if variable in os.environ:  # or the embedded worker would inherit it
            _taken[variable] = os.environ.pop(variable)

    def read(self) -> str:
        """Each time afresh, as an agent may have renewed the file."""
        where = self._file or f"${self._variable}"
        hint = f"Put the {self._what} in {where}, alone on one line."
        try:
            text = self._from_file() if self._file else _taken.get(self._variable, "")
        except OSError as error:
            raise unavailable(f"{where} cannot be read: {error.strerror}.", hint) from None
        if not (text := text.strip()) or not text.isprintable():
            raise unavailable(f"{where} does not hold a {self._what}.", hint)
        return text

    def _from_file(self) -> str:
        with open(self._file, "rb") as file:
            return decode(file.read(_MAX), self._file)
