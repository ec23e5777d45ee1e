"""Tells what kind of source the caller gave, and finds its files."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from strongroom._datasets.sources import commands, folders
from strongroom._datasets.sources.origins import Found
from strongroom._datasets.sources.streams import Readable, Stream, pieces_of
from strongroom._files import file_errors
from strongroom_proto.errors import Code, StrongroomError, extra
from strongroom_proto.limits import check_path

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_DESCRIPTOR = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")  # as in <(command)


def of_command(
    command: str | Sequence[str], stack: ExitStack, notice: Callable[[str], None]
) -> Found:
    warnings = list[str]()
    output = stack.enter_context(closing(commands.output_of(command, notice, warnings)))
    hint = "Make the command write to stdout. If it may find no rows, make it write a header line."
    return Found({"stream": Stream("the command", output, hint)}, unnamed=True, warnings=warnings)


def of_source(source: object, stack: ExitStack, hiding: bool) -> Found:
    """`stack` closes whatever is opened here. The caller's own stream stays open."""
    if isinstance(source, str | os.PathLike):
        if scheme := _SCHEME.match(str(source)):
            return _of_address(str(source), scheme[1].lower(), stack, hiding)
        return _of_path(os.fsdecode(source), stack, hiding)
    pandas = sys.modules.get("pandas")  # its older releases lack Arrow's interface
    is_pandas = pandas and isinstance(source, pandas.DataFrame | pandas.Series)
    if is_pandas or hasattr(type(source), "__arrow_c_stream__"):
        with extra("parquet", "Adding a DataFrame"):
            from strongroom._datasets.sources import frames
        warnings = list[str]()
        parquet = stack.enter_context(closing(frames.parquet_of(source, warnings)))
        files = {"stream.parquet": Stream("the DataFrame", parquet)}
        return Found(files, unnamed=True, warnings=warnings)
    if isinstance(source, Readable | Iterator):
        pieces = pieces_of(source) if isinstance(source, Readable) else source
        hint = "If the stream was already written or read, rewind it with seek(0)."
        return Found({"stream": Stream("the stream", pieces, hint)}, unnamed=True)
    message = f"A dataset cannot be made from a value of the type {type(source).__name__}."
    hint = "Give a path, an s3:// address, an open file, io.BytesIO(data) or a DataFrame."
    raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def named(found: Found, file_name: str) -> Found:
    if found.folder:
        if not file_name.endswith("/"):
            message = (
                "A file name was given for a folder, but a folder's files keep their own names."
            )
            hint = "Leave out the file name, or end it with / to put them in that folder."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        below = {check_path(file_name + path): file for path, file in found.files.items()}
        return replace(found, files=below)
    ((own, file),) = found.files.items()
    if found.unnamed and not file_name.endswith(suffix := Path(own).suffix):
        message = f"A DataFrame is stored as Parquet, so its file name must end in {suffix}."
        hint = "To store CSV, give a stream instead."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    files = {check_path(file_name): file}
    return replace(found, files=files, folder="/" in file_name, unnamed=False)


def _of_address(address: str, scheme: str, stack: ExitStack, hiding: bool) -> Found:
    if scheme not in ("s3", "s3a"):
        message = f"A dataset cannot be read from {scheme}://, only from s3://."
        hint = "Use --from-command, with a program that writes the data to stdout."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    with extra("s3", "Reading from S3"):
        from strongroom._datasets.sources import buckets
    is_litter = partial(folders.has_a_litter_name, hiding_columns=hiding)
    return stack.enter_context(buckets.find(address, is_litter))


def _of_path(given: str, stack: ExitStack, hiding: bool) -> Found:
    if not given:  # as an unset variable gives, and Path would take it for this folder
        message = "The path is empty."
        hint = 'For the current folder, give "." as the path.'
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    path, unnamed = Path(given), bool(_DESCRIPTOR.fullmatch(given))
    with file_errors():
        # Opening it by name fails for a socket, and reads a file from its start again.
        if given == "/dev/stdin" and (not path.is_file() or os.lseek(0, 0, os.SEEK_CUR)):
            pipe = stack.enter_context(open(0, "rb", buffering=0, closefd=False))  # noqa: SIM115
        elif path.is_dir() or path.is_file():
            return replace(folders.found_at(path, hiding), unnamed=unnamed)
        else:
            pipe = stack.enter_context(path.open("rb", buffering=0))
    return Found({check_path(path.name): Stream(given, pieces_of(pipe))}, unnamed=unnamed)
