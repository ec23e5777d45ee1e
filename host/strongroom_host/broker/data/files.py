"""The files of datasets: their keys and their chunks."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy.question import Input
from strongroom_host.blobs import Blobs, at_once
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, datasets, layers
from strongroom_host.broker.core.records.catalog import (
    Abandoned,
    DatasetVersion,
    Segment,
    StoredAs,
    Upload,
)
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age import AgeError, PayloadError
from strongroom_wire.age.header import read_header
from strongroom_wire.age.payload import SEALED_CHUNK, Payload, chunk_count
from strongroom_wire.channel import MAX_CHUNKS, MAX_FROM_BROKER

MAX_DESCRIBED = MAX_FROM_BROKER - (3 << 20)  # the task and the tools share its message
_LEAST_PIECE = 4 << 10  # that a small file counts as, so that a batch has few


def read_chunks(segment: Segment, first: int, count: int, blobs: Blobs) -> bytes:
    try:
        return blobs.piece(
            segment.blob, segment.offset + first * SEALED_CHUNK, count * SEALED_CHUNK
        )
    except OSError as error:
        message = f"The broker cannot read a dataset's file {segment.blob}: {error.strerror}."
        raise StrongroomError(Code.DATA_CORRUPT, message) from None


def read_together(segments: Sequence[Segment], blobs: Blobs) -> bytes:
    """Each is one chunk."""

    def read(segment: Segment) -> bytes:
        return read_chunks(segment, 0, 1, blobs)

    return b"".join(at_once(read, segments) if blobs.in_a_bucket else map(read, segments))


def plaintext_of(segment: Segment, blobs: Blobs) -> Iterator[bytes]:
    payload, total = Payload(segment.file_key, segment.nonce), chunk_count(segment.size)
    for first in range(0, total, MAX_CHUNKS):
        sealed = memoryview(read_chunks(segment, first, MAX_CHUNKS, blobs))
        try:
            yield b"".join(
                payload.open(
                    n, sealed[(n - first) * SEALED_CHUNK :][:SEALED_CHUNK], last=n + 1 == total
                )
                for n in range(first, min(first + MAX_CHUNKS, total))
            )
        except PayloadError:
            raise StrongroomError(
                Code.DATA_CORRUPT, "The dataset's ciphertext is damaged."
            ) from None


def in_batches(segments: Iterable[Segment], blobs: Blobs) -> Iterator[list[str | bytes]]:
    """Each file's path and then its plaintext, with up to a MiB in a batch."""
    batch, size = list[str | bytes](), 0
    for path, own in groupby(segments, attrgetter("path")):
        batch.append(path)
        for piece in chain.from_iterable(plaintext_of(segment, blobs) for segment in own):
            if size and size + len(piece) > limits.PIECE:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            if (size := size + max(len(piece), _LEAST_PIECE)) >= limits.PIECE:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class InputFiles:
    """File keys only. A dataset's own key would also open versions that were not permitted."""

    described: dict[str, dict[str, object]] = field(repr=False)  # as an enclave is told, by input
    segments: list[Segment]  # all that it may read, by number


def of_inputs(tx: StoreTransaction, keys: Keys, inputs: Mapping[str, Input]) -> InputFiles:
    """Loaded before the release is decided, so that a large dataset holds up nobody else."""
    found, size = InputFiles({}, []), 0
    for name, which in inputs.items():
        version = datasets.readable(tx, which) if which.version else None
        paths: dict[str, list[object]] = {}
        for segment in of_version(tx, keys, version) if version else ():
            secrets = {"key": segment.file_key.hex(), "nonce": segment.nonce.hex()}
            paths.setdefault(segment.path, []).append(
                {"number": len(found.segments), "size": segment.size, **secrets}
            )
            found.segments.append(segment)
        folder = bool(version and version.folder)
        found.described[name] = {"folder": folder, "files": paths}
        if (size := size + len(json.dumps(paths))) > MAX_DESCRIBED:
            raise StrongroomError(
                Code.TOO_LARGE,
                f"The paths and keys of the inputs' files take over {MAX_DESCRIBED >> 20} MiB, "
                "which is all that an enclave can be sent.",
                "Give the run fewer inputs, or use fewer files or shorter paths.",
            )
    return found


def of_version(tx: StoreTransaction, keys: Keys, version: DatasetVersion) -> list[Segment]:
    """In the order in which they are read."""
    blocks.require_intact(tx, version.dataset_id)
    blocks.require_open(tx, version)
    return layers.in_order(by_position(tx, keys, layers.of(tx, version)).values())


def by_position(
    tx: StoreTransaction,
    keys: Keys,
    versions: list[DatasetVersion],
    below: DatasetVersion | None = None,
) -> dict[int, Segment]:
    """What is left of the layers of these versions, of which the first extends `below`."""
    dataset_id, stored, found = versions[0].dataset_id, defaultdict(list), dict[int, Segment]()
    for segment in keys.segments(tx, dataset_id, versions[0].number, versions[-1].number):
        stored[segment.version].append(segment)
    for version in versions:
        own = stored[version.number]
        if version.waiting:
            own = keys.segments(tx, dataset_id, version.waiting, version.waiting)
        for position in layers.each_of(version.replaced):
            found.pop(position, None)
        found |= layers.opened(version, below, own)
        below = version
    return found


def unfinished(authority: Authority) -> set[int]:
    """The versions under which segments are stored that no backup holds."""
    uploads: list[Upload | Abandoned] = [*authority.every(Upload), *authority.every(Abandoned)]
    return {upload.waiting for upload in uploads}


def numbers_of(
    tx: StoreTransaction, stored: Iterable[tuple[str, int]]
) -> dict[tuple[str, int], int]:
    """For each dataset and version under which segments waited, the version that they became."""
    found = tx.recall_all(StoredAs, [*{place for place in stored if place[1] < 0}])
    return {(stored_as.dataset_id, stored_as.waiting): stored_as.number for stored_as in found}


def waiting(tx: StoreTransaction, keys: Keys, upload: Upload | Proposal) -> list[Segment]:
    """Those of what is not yet a version, in the order in which they came."""
    segments = keys.segments(tx, upload.dataset_id, upload.waiting, upload.waiting)
    return sorted(layers.require_whole(segments, upload.digest), key=attrgetter("part"))


def own_uploads(tx: StoreTransaction, version: DatasetVersion) -> set[int]:
    """Of that version and those that it was appended to, the ones that the actor uploaded."""
    return {layer.number for layer in layers.of(tx, version) if layer.uploader_id == tx.actor.id}


def list_dataset_versions(
    tx: StoreTransaction, request: pb.ListDatasetVersionsRequest
) -> pb.ListDatasetVersionsResponse:
    dataset, (size, after) = datasets.named(tx, request.dataset), paging.page_bounds(request)
    newest = min(datasets.latest_number(dataset), (after or 2**62) - 1)
    numbers, token = paging.page(
        range(max(newest - size, 1), newest + 1), request, int, newest_first=True
    )
    found = tx.recall_all(DatasetVersion, [(dataset.id, number) for number in numbers])
    if len(found) < len(numbers):
        raise lost(f"the record of a version of '{dataset.name}'")
    versions = [datasets.describe_version(tx, version) for version in found]
    return pb.ListDatasetVersionsResponse(versions=versions, next_page_token=token)


def has_a_second_recipient(segment: Segment, blobs: Blobs) -> bool:
    """Some tools add a stanza of noise, which they name so."""
    try:
        with blobs.open(segment.blob) as file:
            (header := read_header(file)).authenticate(segment.file_key)
    except (AgeError, FileNotFoundError):
        message = f"The broker's file {segment.blob} is missing or damaged."
        raise StrongroomError(Code.DATA_CORRUPT, message) from None
    return sum(not stanza.arguments[0].endswith(b"-grease") for stanza in header.stanzas) > 1


def checked(blob: str, blobs: Blobs) -> Iterator[bytes]:
    """For a file that leaves as it is stored. Anyone can seal another to an owner's recipient.

    It is read twice, and each piece must be the same both times.
    """
    whole, digests = hashlib.sha256(), []
    with blobs.open(blob) as file:
        while piece := file.read(limits.PIECE):
            whole.update(piece)
            digests.append(hashlib.sha256(piece).digest())
        if whole.hexdigest() != blob:
            raise lost(f"the file {blob}")
        file.seek(0)
        for digest in digests:
            if hashlib.sha256(piece := file.read(limits.PIECE)).digest() != digest:
                raise lost(f"the file {blob}")
            yield piece
