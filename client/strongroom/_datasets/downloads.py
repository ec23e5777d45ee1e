"""Saving a version of a dataset: all of it, or nothing."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from strongroom._broker.connection import Connection
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_path
from strongroom_proto.v1 import dataset_pb2 as pb


def download(
    broker: Connection, dataset: str, place: Path, progress: Callable[[int], None] = lambda _: None
) -> pb.ReadDatasetResponse.Header:
    if place.exists() or place.is_symlink():
        message = f"{place} exists, and nothing is overwritten."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Name a new file or folder.")
    if not place.parent.is_dir():
        raise StrongroomError(Code.INVALID_ARGUMENT, f"There is no folder {place.parent}.")
    with broker.errors(), tempfile.TemporaryDirectory(dir=place.parent, prefix=".get-") as staging:
        request = pb.ReadDatasetRequest(dataset=dataset, takes_several=True)
        replies: Iterator[Any] = broker.datasets.ReadDataset(request)
        header: pb.ReadDatasetResponse.Header = next(replies).header
        top = Path(staging, "all")
        if header.folder:
            top.mkdir(mode=0o700)
        done = 0
        with ExitStack() as closing:
            for step in chain.from_iterable(reply.several.parts or [reply] for reply in replies):
                if step.HasField("file"):
                    closing.close()
                    file = closing.enter_context(_create(top, step.file if header.folder else ""))
                else:
                    progress(done := done + file.write(step.data))
        top.rename(place)
    return header


def _create(top: Path, path: str) -> IO[bytes]:
    """An agent may have chosen the path. Some systems take C:x for a drive, or A for a."""
    if (file := top / check_path(path) if path else top).is_relative_to(top):
        if not file.parent.is_dir():
            file.parent.mkdir(parents=True)
        with suppress(FileExistsError):
            return open(file, "xb", opener=partial(os.open, mode=0o600))
    message = (
        f"This file system cannot store a file named {quoted(path)} next to the dataset's other "
        "files."
    )
    raise StrongroomError(Code.UNSUPPORTED, message, "Download the dataset on Linux.")
