"""Reads the files of an upload from its stream."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.core.catalog import quotas
from strongroom_host.broker.data.intake import Staged
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError

_Staged = TypeVar("_Staged", bound=Staged)
_SMALL = 16 << 10


@dataclass(frozen=True)
class Allowed:
    what: str
    size: int
    room: int | None  # in the quota. It only refuses early: the transaction's check is the guard
    segmented: bool = False  # so a path may come again, and there may be nothing left to send
    check_files: Callable[[Set[str]], None] = lambda paths: None
    files: int = limits.MAX_FILES + 1  # with a table of pseudonyms


async def receive(
    rpc: Rpc,
    stage: Callable[[str, Path], _Staged],
    folder: Path,
    allowed: Allowed,
    keep: Callable[[_Staged], Awaitable[None]] | None = None,
    other: Callable[[Any], None] | None = None,
) -> list[_Staged]:
    """Each piece is worked on while the next is read. `keep` is given each whole file."""
    staged, paths, total = list[_Staged](), set[str](), 0
    working: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    numbers = itertools.count()
    unwritten = b""  # so that a small file needs a thread only once

    async def finish(file: _Staged, rest: bytes) -> None:
        await rpc.at_length(_finish, file, rest)
        if keep:
            await keep(file)

    try:
        while request := await rpc.read():
            await asyncio.shield(working)
            if (part := request.part.WhichOneof("part")) in ("file", "commit") and staged:
                working, unwritten = asyncio.ensure_future(finish(staged[-1], unwritten)), b""
                await asyncio.shield(working)
            match part:
                case "file" if allowed.segmented or request.part.file not in paths:
                    paths.add(path := limits.check_path(request.part.file))
                    allowed.check_files(paths)
                    limits.check_at_most(len(paths), allowed.files, "The number of files", "")
                    if allowed.segmented:  # `keep` has had them
                        staged.clear()
                    staged.append(stage(path, folder / str(next(numbers))))
                case "data" if staged:
                    data = request.part.data
                    limits.check_at_most(total := total + len(data), allowed.size, allowed.what)
                    quotas.require_within(allowed.room, total, allowed.what)
                    if len(unwritten := unwritten + data) >= _SMALL:
                        working, unwritten = (
                            asyncio.ensure_future(_take(staged[-1], unwritten)),
                            b"",
                        )
                case None if other and not request.HasField("part"):
                    other(request)
                case "commit" if (staged or other or allowed.segmented) and request.part.commit:
                    limits.check_tree(paths)
                    return staged
                case _:
                    break
    finally:
        await outlast(working)
    raise StrongroomError(
        Code.INVALID_ARGUMENT,
        "The upload is cut short, empty or out of order, so no version was added.",
        "Send each file's path once, then its data, and end with a commit.",
    )


async def outlast(work: "asyncio.Future[None]") -> None:
    """Work on staged files must end before their folder is removed, even if the client leaves."""
    ended = asyncio.gather(work, return_exceptions=True)
    try:
        await asyncio.shield(ended)
    finally:
        await ended


def _finish(file: Staged, rest: bytes) -> None:
    if rest:
        file.append(rest)
    file.finish()


async def _take(file: Staged, data: bytes) -> None:
    both = asyncio.to_thread(file.append, data), asyncio.to_thread(file.follow)
    for failure in filter(None, await asyncio.gather(*both, return_exceptions=True)):
        raise failure
