"""Finding a result's tokens in the tables of pseudonyms. None of it is in the serial step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from strongroom_attestation.policy.question import Input
from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.catalog import blocks, datasets, layers
from strongroom_host.broker.core.catalog.pseudonyms import TABLES
from strongroom_host.broker.core.policy.reveal_counts import mark_of
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Segment, Withdrawal
from strongroom_host.broker.core.runs import reveals
from strongroom_host.broker.core.runs.release import RESULT
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import pseudonyms
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import pseudonym_pb2 as pb
from strongroom_wire.age import PayloadError
from strongroom_wire.age.keys import Identity
from strongroom_wire.age.payload import CHUNK, Payload, chunk_count, hkdf

MAX_TOKENS = 100_000  # distinct, in one result
MAX_VALUES = 12 << 20  # their bytes, so that they and the tokens fit in one response


@dataclass(frozen=True)
class Issuer:
    dataset: Input
    kinds: frozenset[str]
    segments: list[Segment]  # of its tables, in order


@dataclass(frozen=True)
class Opened:
    permitted: reveals.Permitted
    result: bytes = field(repr=False)
    issuers: list[Issuer]


@dataclass(frozen=True)
class Found:
    values: dict[str, str] = field(default_factory=dict, repr=False)
    marks: dict[str, reveals.Marks] = field(default_factory=dict, repr=False)  # by a dataset's id


def table_key(dataset_key: Identity) -> Identity:
    """Or an owner who had a stored table could upload it as a file, and download that."""
    seed = hkdf(dataset_key.seed, b"", b"strongroom table of pseudonyms")
    return Identity(seed, dataset_key.post_quantum)


def get_recipient(
    tx: StoreTransaction, keys: Keys, request: pb.GetTableRecipientRequest
) -> pb.GetTableRecipientResponse:
    blocks.require_intact(tx, (dataset := datasets.owned(tx, request.dataset)).id)
    key = table_key(Identity.parse(keys.open(tx, dataset.place).decode()))
    return pb.GetTableRecipientResponse(recipient=key.recipient().encode())


def open_for(tx: StoreTransaction, keys: Keys, run_id: str) -> Opened:
    permitted, issuers = reveals.permit(tx, run_id), []
    for dataset in permitted.issuers:
        fixed = tx.get(Dataset, dataset.dataset_id).pseudonyms
        segments = [
            segment
            for version in _versions(tx, dataset)
            for segment in _tables_of(tx, keys, version)
        ]
        issuers.append(
            Issuer(dataset, frozenset(fixed.columns.values() if fixed else ()), segments)
        )
    return Opened(permitted, keys.open(tx, (RESULT, permitted.run.id)), issuers)


def look_up(opened: Opened, blobs: Blobs) -> Found:
    try:
        text = opened.result.decode()
    except UnicodeDecodeError:
        message = "The result is bytes that are not UTF-8 text, so its tokens cannot be replaced."
        hint = "Have the agent return JSON or text."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None
    found = Found()
    for issuer in opened.issuers:
        tokens = {token for _, token in pseudonyms.tokens_in(text, issuer.kinds)}
        if len(tokens) > MAX_TOKENS:
            raise _too_many()
        try:
            values = pseudonyms.look_up(_tables(issuer.segments, blobs), tokens)
        except (ValueError, PayloadError):
            message = f"A table of the pseudonyms of '{issuer.dataset.dataset}' is damaged."
            raise StrongroomError(Code.DATA_CORRUPT, message) from None
        marks = found.marks.setdefault(issuer.dataset.dataset_id, reveals.Marks(set(), set()))
        marks.sought.update(map(mark_of, tokens))
        marks.found.update(map(mark_of, values))
        found.values.update(values | found.values)
        size = sum(len(value.encode()) for value in found.values.values())
        if len(found.values) > MAX_TOKENS or size > MAX_VALUES:
            raise _too_many()
    return found


def _versions(tx: StoreTransaction, dataset: Input) -> list[DatasetVersion]:
    """Those that bound the run. An append has the tables of all that it was appended to."""
    keys = [(dataset.dataset_id, number) for number in sorted(dataset.versions)]
    if len(found := tx.recall_all(DatasetVersion, keys)) < len(keys):
        raise lost(f"the record of a version of '{dataset.dataset}'")
    return [*{version.first: version for version in found}.values()]


def _tables_of(tx: StoreTransaction, keys: Keys, version: DatasetVersion) -> list[Segment]:
    """Without those that a withdrawn version brought."""
    span, own = (TABLES + version.first, TABLES + version.number), layers.of(tx, version)
    stored = {TABLES + layer.number for layer in own}
    found = [
        segment
        for segment in keys.segments(tx, version.dataset_id, *span)
        if segment.version in stored
    ]
    return [
        segment
        for segment in layers.require_whole(found, version.tables_digest)
        if not tx.find(Withdrawal, version.dataset_id, segment.version - TABLES)
    ]


def _tables(segments: Sequence[Segment], blobs: Blobs) -> Iterator[pseudonyms.Table]:
    for _, own in groupby(segments, attrgetter("version")):
        yield _table([*own], blobs)


def _table(segments: Sequence[Segment], blobs: Blobs) -> pseudonyms.Table:
    @lru_cache(4)
    def chunk(segment: Segment, index: int) -> bytes:
        sealed = files.read_chunks(segment, index, 1, blobs)
        is_last = index + 1 == chunk_count(segment.size)
        return Payload(segment.file_key, segment.nonce).open(index, sealed, last=is_last)

    def read(offset: int, size: int) -> bytes:
        data = b""
        for segment in segments:
            while offset < segment.size and len(data) < size:
                piece = chunk(segment, offset // CHUNK)[offset % CHUNK :][: size - len(data)]
                data, offset = data + piece, offset + len(piece)
            if len(data) == size:
                break
            offset -= segment.size
        return data

    return pseudonyms.Table(sum(segment.size for segment in segments), read)


def _too_many() -> StrongroomError:
    message = (
        f"At most {MAX_TOKENS:,} tokens, and {MAX_VALUES >> 20} MiB of values, can be revealed in "
        "one result."
    )
    return StrongroomError(Code.TOO_LARGE, message, "Have the agent return fewer tokens.")
