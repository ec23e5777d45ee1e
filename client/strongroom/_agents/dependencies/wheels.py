"""Fetching locked wheels into a cache, with the credentials of private indexes."""

import base64
import hashlib
import json
import netrc
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from strongroom._agents.dependencies.indexes import indexes_of, login_in_environment
from strongroom._agents.dependencies.lock import Lock, Wanted, wanted_by
from strongroom._agents.dependencies.requirements import (
    local_path,
    pyproject_of,
    requirements_of,
    table,
)
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE, check_path
from strongroom_proto.private import write_private, writing
from strongroom_proto.v1.agent_pb2 import Base

_URL = re.compile(r"https?://[^\s\"']+")
_VARIABLE = re.compile(r"(UV|PIP)_(DEFAULT_|EXTRA_)?INDEX(_URL)?")


def fetch_all(lock: Lock, base: Base, cache: Path) -> list[Wanted]:
    """Returns local places. A lock that was fetched before needs neither uv nor the network."""
    cache.mkdir(parents=True, exist_ok=True)
    inputs = f"{base.python} {base.machine} {base.glibc} {lock.member} {lock.text}"
    if lock.declared:  # one poetry.lock or pdm.lock gives whichever of its wheels are asked for
        inputs += f"{lock.declared} {requirements_of(lock.folder).lines}"
    memo = cache / f"{hashlib.sha256(inputs.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(memo.read_bytes())
        known = [Wanted(*wheel) for wheel in kept["wheels"]]
        are_there = all((lock.folder / wheel.place).exists() for wheel in known)
        if are_there and kept["asked"] == _asked(lock, known):
            for wheel in kept["local"]:
                _fetch(Wanted(*wheel), lock.folder, cache)
            return known
    wanted = wanted_by(lock, base)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda file: _fetch(file, lock.folder, cache), wanted))
    local = [astuple(file) for file in wanted if not _URL.fullmatch(file.place)]
    kept = {"wheels": [*map(astuple, found)], "local": local, "asked": _asked(lock, found)}
    write_private(memo, json.dumps(kept).encode())
    return found


def _asked(lock: Lock, wanted: list[Wanted]) -> str:
    """What uv read beside the lock. If that changes, the lock may no longer be complete."""
    places = [] if lock.declared else [".", *(file.place for file in wanted if not file.sha256)]
    documents = (pyproject_of(lock.folder / place) for place in places)
    keys = "dependencies", "optional-dependencies"
    return repr([table(document, "project", key) for document in documents for key in keys])


def _fetch(wanted: Wanted, project: Path, cache: Path) -> Wanted:
    if not wanted.sha256:
        return wanted
    path = cache / check_path(wanted.sha256)
    # A local wheel is read each time, as it may have been rebuilt under the same name.
    if not (path.exists() and _URL.fullmatch(wanted.place)):
        with writing(path) as file:  # which appears only if all of this succeeds
            digest = hashlib.sha256()
            try:
                for piece in _pieces(wanted.place, project):
                    digest.update(piece)
                    file.write(piece)
            except OSError as error:
                message = f"{wanted.name} cannot be fetched: {error}."
                hint = "For a private index, see docs/reference/images.md#private-indexes."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None
            if digest.hexdigest() != wanted.sha256:
                message = f"{wanted.name} does not have the SHA-256 that the lock gives it."
                hint = "The wheel or the lock was changed. Find out why before you lock again."
                raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)
    return replace(wanted, place=str(path))


def _pieces(place: str, project: Path) -> Iterator[bytes]:
    from http.client import IncompleteRead

    with _open(place, project) as source, suppress(IncompleteRead):
        while piece := source.read(PIECE):
            yield piece
        if not getattr(source, "length", 0):  # what is still due of an HTTP Content-Length
            return
    raise ConnectionError("the download was cut short")


def _open(place: str, project: Path) -> IO[bytes]:
    from urllib.request import Request, urlopen

    if not _URL.fullmatch(place):
        return local_path(project, place).open("rb")
    parts = urlsplit(place)
    request = Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())  # noqa: S310
    if login := next(_logins(place, project), None):
        # Not passed on if the index redirects to another host.
        encoded = base64.b64encode(login.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    response: IO[bytes] = urlopen(request, timeout=60)  # noqa: S310 - http or https, checked above
    return response


def _logins(url: str, project: Path) -> Iterator[str]:
    """Where uv and pip look: in an index's URL, in a named index's variables, and in .netrc."""

    def origin(of: str) -> object:
        return urlsplit(of).scheme, urlsplit(of).hostname, urlsplit(of).port

    listed = requirements_of(project)
    settings = [value for name, value in os.environ.items() if _VARIABLE.fullmatch(name)]
    settings += [*map(os.path.expandvars, listed.indexes + listed.lines), url]
    settings += [index.url for index in indexes_of(project)]
    for address in _URL.findall(" ".join(settings)):
        parts = urlsplit(address)
        if origin(address) == origin(url) and parts.username:
            yield f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    for index in table(pyproject_of(project), "tool", "uv", "index") or ():
        login = login_in_environment("UV_INDEX", index.get("name", ""))
        if any(login) and origin(index.get("url", "")) == origin(url):
            yield ":".join(login)
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(os.environ.get("NETRC"))
        if entry := logins.authenticators(urlsplit(url).hostname or ""):
            yield f"{entry[0]}:{entry[2]}"
