"""Reads the files of an upload from its stream."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.core.catalog import quotas
from strongroom_host.broker.data.intake import Staged
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.upload_pb2 import UploadPart

_Staged = TypeVar("_Staged", bound=Staged)
_SMALL = 16 << 10
_DISORDER = (
    Code.INVALID_ARGUMENT,
    "The upload is cut short, empty or out of order, so no version was added.",
    "Send each file's path once, then its data, and end with a commit.",
)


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
    keep: Callable[[_Staged], Awaitable[None]],
    other: Callable[[Any], None] | None = None,
) -> None:
    """Each piece is worked on while the next is read. `keep` is given each whole file."""
    paths, total, numbers = set[str](), 0, itertools.count()
    working: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
    file: _Staged | None = None
    # Small files are written when their message ends, so that all of them need one thread.
    unwritten, ended = b"", list[tuple[_Staged, bytes]]()

    async def finish_ended() -> None:
        await rpc.at_length(_finish, ended)
        for whole, _ in ended:
            await keep(whole)
        ended.clear()

    try:
        while request := await rpc.read():
            if not (parts := _parts_of(request)):
                if not other:
                    break
                other(request)
            for part in parts:
                await asyncio.shield(working)
                if (kind := part.WhichOneof("part")) in ("file", "commit") and file:
                    ended.append((file, unwritten))
                    unwritten = b""
                match kind:
                    case "file" if allowed.segmented or part.file not in paths:
                        paths.add(path := limits.check_path(part.file))
                        allowed.check_files(paths)
                        limits.check_at_most(len(paths), allowed.files, "The number of files", "")
                        file = stage(path, folder / str(next(numbers)))
                    case "data" if file:
                        total += len(data := part.data)
                        limits.check_at_most(total, allowed.size, allowed.what)
                        quotas.require_within(allowed.room, total, allowed.what)
                        if len(unwritten := unwritten + data) >= _SMALL:
                            working, unwritten = asyncio.ensure_future(_take(file, unwritten)), b""
                    case "commit" if (file or other or allowed.segmented) and part.commit:
                        await asyncio.shield(working := asyncio.ensure_future(finish_ended()))
                        return await rpc.at_length(limits.check_tree, paths)
                    case _:
                        raise StrongroomError(*_DISORDER)
            if ended:
                await asyncio.shield(working)
                await asyncio.shield(working := asyncio.ensure_future(finish_ended()))
    finally:
        await outlast(working)
    raise StrongroomError(*_DISORDER)


def _parts_of(request: Any) -> Sequence[UploadPart]:
    if request.HasField("part"):
        return [request.part]
    parts = request.several.parts if hasattr(request, "several") else ()
    limits.check_at_most(len(parts), limits.MAX_PARTS, "The number of parts in one message", "")
    return parts


async def outlast(work: "asyncio.Future[None]") -> None:
    """Work on staged files must end before their folder is removed, even if the client leaves."""
    ended = asyncio.gather(work, return_exceptions=True)
    try:
        await asyncio.shield(ended)
    finally:
        await ended


def _finish(ended: Sequence[tuple[Staged, bytes]]) -> None:
    for file, rest in ended:
        file.finish(rest)


async def _take(file: Staged, data: bytes) -> None:
    both = asyncio.to_thread(file.append, data), asyncio.to_thread(file.follow)
    for failure in filter(None, await asyncio.gather(*both, return_exceptions=True)):
        raise failure
