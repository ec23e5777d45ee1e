"""Finding hidden values in the paths of an upload, which agents see."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from strongroom._datasets.pseudonyms.samples import is_telling
from strongroom._datasets.pseudonyms.tokens import tidy
from strongroom._datasets.sources.origins import File, subject
from strongroom_proto.errors import Code, StrongroomError

_WORD = re.compile(r"[^\W_]+")
_DATE = re.compile(r"(?:19|20)\d\d[-_.]?[01]\d(?:[-_.]?[0-3]\d)?")  # many files are named by one
_MOST_WORDS = 8


class Paths:
    """One word must match exactly, as `data` or `may` can be a name. Several match loosely."""

    def __init__(self, paths: Mapping[str, File]) -> None:
        self._exact, self._loose = dict[str, File](), dict[str, File]()
        for name, path in paths.items():
            inside = PurePosixPath(name)
            for part in tidy([*map(unquote, (*inside.parent.parts, inside.stem))]):
                if is_telling(whole := part.rpartition("=")[2]):
                    self._exact[whole] = path
                for phrase in _phrases(part):
                    (self._exact if phrase.isalpha() else self._loose)[_key(phrase)] = path
                    if (joined := "".join(_WORD.findall(phrase))) != phrase and joined.isalpha():
                        self._loose[joined.casefold()] = path

    def require_free_of(self, values: Sequence[str]) -> None:
        found = [self._exact[value] for value in self._exact.keys() & values]
        if self._loose:
            keys = _loosely("\n".join(values)).split("\n")
            found += [self._loose[key] for key in self._loose.keys() & keys]
        if found:
            message = (
                f"{min(map(subject, found))} is named after a value that is to be hidden, and "
                "agents see paths, so nothing was uploaded."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Rename the file.")


def _phrases(part: str) -> Iterator[str]:
    words = [*_WORD.finditer(part)]
    for place, first in enumerate(words):
        for last in words[place : place + _MOST_WORDS]:
            phrase = part[first.start() : last.end()]
            if is_telling(phrase) and not _DATE.fullmatch(phrase):
                yield phrase


def _key(phrase: str) -> str:
    return phrase if phrase.isalpha() else _loosely(phrase)


def _loosely(text: str) -> str:
    return text.casefold().replace(" ", "")
