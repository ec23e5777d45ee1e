"""Sends a dataset's files, and carries on from what the broker has if that is cut.

A large file goes as segments, each an age file with a key of its own. So nothing secret is kept
here between attempts, and no key ever seals two plaintexts. What the broker holds is used only
where its SHA-256 is that of the file as it is now.
"""

import hashlib
import io
import queue
import secrets
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from strongroom._broker.connection import Connection, stream
from strongroom._datasets.pseudonyms.spool import Spool, SpooledFile
from strongroom._datasets.sources.origins import File, changed, empty
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import stamp
from strongroom_proto.pseudonyms import as_options
from strongroom_proto.text import format_size
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart
from strongroom_wire.age import files as age
from strongroom_wire.age.keys import Recipient
from strongroom_wire.age.payload import CHUNK, SEALED_CHUNK, chunk_count

SEGMENT = 64 << 20
PATIENCE = 60.0  # seconds

_FEW_FILES = 100
_TOGETHER, _SMALL = 256, 16 << 10  # so many parts share a message, if none has more bytes
_PASSING = (
    Code.BROKER_UNREACHABLE,
    Code.STORAGE_FAILED,
    Code.STEWARDS_MISSING,
    Code.CANCELLED,
    Code.BUSY,
)
_TAG = SEALED_CHUNK - CHUNK

Request = pb.CreateDatasetVersionRequest
Segment = pb.GetUploadResponse.Segment
Progress = Callable[[int, int], None]  # the bytes so far, of how many, or of 0 if that is unknown


class Span(NamedTuple):
    size: int
    sha256: str


class LocalFile:
    def __init__(self, path: File) -> None:
        self.path, self.is_pipe = path, not path.is_file()
        self.spans: list[Span] = []  # from its start, all that the broker has been given
        self.in_version = 0  # how many of those are in the version that is appended to
        self._stamp = self.stamp()

    def open(self) -> io.BufferedReader:
        return self.path.open("rb")

    def size(self) -> int:
        return self.path.stat().st_size if isinstance(self.path, Path) else self.path.size

    def stamp(self) -> object:
        """An origin that is no local file checks for changes by itself."""
        return stamp(self.path) if isinstance(self.path, Path) else None

    def rereadable(self, stack: ExitStack) -> "LocalFile":
        """A pipe is read to its end, into a sealed spool that lasts as long as `stack`."""
        if not self.is_pipe:
            return self
        content = SpooledFile(Spool(stack.enter_context(tempfile.TemporaryFile())))  # noqa: SIM115
        with self.open() as pipe:
            shutil.copyfileobj(pipe, content, limits.PIECE)
        content.finish()
        return HiddenFile(self.path, content)

    @property
    def left(self) -> int:
        return max(self.size() - sum(span.size for span in self.spans), 0)

    @property
    def is_sent(self) -> bool:
        return bool(self.spans) and not self.left

    def match(self, held: Sequence[Span]) -> int:
        """How many of them it starts with. What is known and unchanged is not read again."""
        now = self.stamp()
        known = self.spans if self._stamp == now else []
        self.spans, self._stamp = [], now
        if not held:
            return 0
        with self.open() as file:
            for number, span in enumerate(held):
                if known[number : number + 1] == [span]:
                    file.seek(span.size, io.SEEK_CUR)
                    self.spans.append(span)
                    continue
                known, reader = [], _Reader(file, span.size)
                while reader.read(limits.PIECE):
                    pass
                if reader.span != span:
                    break
                self.spans.append(span)
        return len(self.spans)

    def sealed(self, name: str, to: Sequence[Recipient], most: int) -> Iterator[UploadPart]:
        """The rest of it, in segments of at most `most` bytes."""
        with self.open() as file:
            if not self.is_pipe:
                file.seek(sum(span.size for span in self.spans))
            elif not file.peek(1):
                raise empty(self.path)
            while True:
                yield UploadPart(file=name)
                yield from _in_pieces(age.seal((reader := _Reader(file, most)).read, *to))
                self.spans.append(reader.span)
                if reader.span.size < most or not file.peek(1):
                    return

    def require_unchanged(self, spans: Sequence[Span]) -> None:
        """It may have grown, as a log does."""
        if not self.is_pipe and self._stamp != self.stamp() and self.match(spans) < len(spans):
            raise changed(self.path)


class HiddenFile(LocalFile):
    """What was made from `path`, with columns hidden, or read from a pipe. It cannot change."""

    def __init__(
        self, path: File, content: SpooledFile, recipient: Recipient | None = None
    ) -> None:
        """`recipient` stands in place of the dataset's own."""
        super().__init__(path)
        self.is_pipe, self._content, self._recipient = False, content, recipient

    def open(self) -> io.BufferedReader:
        return self._content.open()

    def size(self) -> int:
        return self._content.tell()

    def stamp(self) -> object:
        return None

    def sealed(self, name: str, to: Sequence[Recipient], most: int) -> Iterator[UploadPart]:
        return super().sealed(name, [self._recipient or to[0], *to[1:]], most)


class _Reader:
    def __init__(self, file: io.BufferedReader, most: int) -> None:
        self._file, self._most, self._size, self._digest = file, most, 0, hashlib.sha256()

    def read(self, size: int) -> bytes:
        self._digest.update(data := self._file.read(min(size, self._most - self._size)))
        self._size += len(data)
        return data

    @property
    def span(self) -> Span:
        return Span(self._size, self._digest.hexdigest())


class Sender:
    def __init__(
        self,
        broker: Connection,
        header: Request.Header,
        files: Mapping[str, LocalFile],
        recipients: Sequence[Recipient],
        notice: Callable[[str], None],
        progress: Progress,
    ) -> None:
        self._broker, self._header, self._files = broker, header, files
        self._recipients, self._notice, self._progress = recipients, notice, progress
        # Segments that were sealed to other recovery keys, or hid other columns, are of no use.
        sealed_to = " ".join(sorted(recipient.encode() for recipient in recipients))
        sealed_to += as_options(header.pseudonyms) + header.pseudonyms.key_id
        self._label = hashlib.sha256(sealed_to.encode()).hexdigest()
        self._attempts: list[str] = []
        self.resumed_bytes = 0
        self.proposal = ""  # that the upload became, if other owners must sign for it
        self.before_commit: Callable[[], None] = lambda: None  # raises to add no version

    def send(self, patience: float) -> pb.Dataset:
        """It gives up after `patience` seconds of failing with nothing more sent or kept."""
        files = self._files.values()
        small = len(files) <= _FEW_FILES and sum(file.left for file in files) <= SEGMENT
        if small or any(file.is_pipe for file in files):
            return self._stream(self._header, limits.MAX_SEALED)
        give_up, pause, furthest = 0.0, 0.0, -1
        while True:
            try:
                with self._broker.errors():
                    return self._attempt()
            except StrongroomError as error:
                if error.code not in _PASSING:
                    raise
                # Only the next attempt learns what the broker kept of this one.
                sent = sum(span.size for file in files for span in file.spans)
                if (reached := self.resumed_bytes + sent) > furthest:
                    give_up, pause, furthest = time.monotonic() + patience, 0.1, reached
                    if patience:
                        self._notice(f"{error.message} Trying again for {patience:g} s.")
                if time.monotonic() >= give_up:
                    error.hint = f"{error.hint} Repeat the same command, and it resumes the upload."
                    raise
            time.sleep(pause := min(2 * pause, 2))

    def _attempt(self) -> pb.Dataset:
        name, datasets = self._header.dataset, self._broker.datasets
        upload = datasets.GetUpload(pb.GetUploadRequest(dataset=name))
        if (upload.version or upload.proposal) and upload.attempt in self._attempts:
            self.proposal = upload.proposal  # only the answer was lost
            return datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
        self._attempts.append(secrets.token_hex(16))
        kept = self._usable(upload.segments if upload.label == self._label else ())
        resumable = Request.Resumable(
            attempt=self._attempts[-1],
            label=self._label,
            continues=upload.attempt,
            keep=[segment.number for segment in kept],
        )
        header = Request.Header(resumable=resumable)
        header.MergeFrom(self._header)
        if (resumed := sum(segment.size_bytes for segment in kept)) > self.resumed_bytes:
            self._notice(f"Resuming after the {format_size(resumed)} that the broker already has.")
        self.resumed_bytes = resumed
        return self._stream(header, SEGMENT, together=True)

    def _usable(self, held: Iterable[Segment]) -> list[Segment]:
        by_path, kept = defaultdict(list), []
        for segment in held:
            by_path[segment.path].append(segment)
        for path, file in self._files.items():
            arrived = [Span(segment.size_bytes, segment.sha256) for segment in by_path[path]]
            if (count := file.match(file.spans[: file.in_version] + arrived)) < file.in_version:
                raise changed(file.path)
            kept += by_path[path][: count - file.in_version]
        return kept

    def _stream(self, header: Request.Header, most: int, together: bool = False) -> pb.Dataset:
        unsent = {name: file for name, file in self._files.items() if not file.is_sent}
        overhead = len(next(age.seal(io.BytesIO().read, *self._recipients)))
        header.size_bytes = sum(
            size + _TAG * chunk_count(size) + overhead * max(-(-size // most), 1)
            for size in (file.left for file in unsent.values())
        )
        is_piped = any(file.is_pipe for file in unsent.values())
        total = 0 if is_piped else self.resumed_bytes + header.size_bytes

        def parts() -> Generator[UploadPart, None, None]:
            done = self.resumed_bytes
            for name, file in unsent.items():
                for part in file.sealed(name, self._recipients, most):
                    self._progress(done := done + len(part.data), total)
                    yield part

        def requests() -> Generator[Request, None, None]:
            yield Request(header=header)
            with closing(parts()) as unsent:
                yield from (
                    _together(unsent) if together else (Request(part=part) for part in unsent)
                )
            for file in self._files.values():
                file.require_unchanged(file.spans)
            self.before_commit()
            yield Request(part=UploadPart(commit=True))

        def step() -> Request | None:
            with turn:
                return next(steps, None)

        steps, turn = requests(), threading.Lock()
        try:
            send = _stream_from_this_thread if is_piped else stream
            response = send(self._broker.datasets.CreateDatasetVersion, iter(step, None))
            self.proposal = response.proposal
            return response.dataset
        finally:
            if header.HasField("resumable"):  # gRPC's thread may still be at work on the files
                with turn:
                    steps.close()


def _stream_from_this_thread(
    method: Any, requests: Iterable[Request]
) -> pb.CreateDatasetVersionResponse:
    """gRPC would read a pipe on a thread of its own, which Ctrl-C does not reach.

    That thread could take the end of an interrupted producer for the end of the data, and commit.
    """
    waiting, room = queue.SimpleQueue[Request | None](), threading.Semaphore(2)

    def taken() -> Iterator[Request]:
        for request in iter(waiting.get, None):
            room.release()
            yield request

    call = method.future(taken())
    try:
        call.add_done_callback(lambda _: room.release())
        for request in requests:
            room.acquire()
            if call.done():
                break
            waiting.put(request)
        waiting.put(None)
        response: pb.CreateDatasetVersionResponse = call.result()
        return response
    finally:
        call.cancel()
        waiting.put(None)


def _together(parts: Iterable[UploadPart]) -> Iterator[Request]:
    """A message costs more than sealing a small file does.

    A large part goes at once, and so does the one after it, which may tell that its file is whole.
    """
    waiting, follows_a_large_one, size = list[UploadPart](), False, 0
    for part in parts:
        is_large = (length := len(part.data)) > _SMALL
        waiting.append(part)
        size += length
        if is_large or follows_a_large_one or len(waiting) == _TOGETHER or size > limits.PIECE:
            yield (
                Request(several=Request.Parts(parts=waiting)) if waiting[1:] else Request(part=part)
            )
            waiting, size = [], 0
        follows_a_large_one = is_large
    if waiting:
        yield Request(several=Request.Parts(parts=waiting))


def _in_pieces(chunks: Iterable[bytes]) -> Iterator[UploadPart]:
    batch = []
    for chunk in chunks:
        batch.append(chunk)
        if len(batch) == limits.PIECE // CHUNK:
            yield UploadPart(data=b"".join(batch))
            batch.clear()
    yield UploadPart(data=b"".join(batch))
