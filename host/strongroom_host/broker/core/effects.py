"""The writes that a transaction asks the store to make. All of them commit, or none does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strongroom_attestation.log import merkle
from strongroom_attestation.log.authority import Key, Record
from strongroom_host.broker.core.records import Place
from strongroom_host.broker.core.records.catalog import Segment


class Changed(NamedTuple):
    kind: type[Record]
    key: Key
    record: Record | None  # None if it was dropped


class Logged(NamedTuple):
    entry: Mapping[str, Any]
    text: str
    tags: frozenset[str]
    nodes: Mapping[merkle.Range, bytes]


class Cited(NamedTuple):
    sha256: str
    text: str


class Archived(NamedTuple):
    record: Record


@dataclass(frozen=True)
class Kept:
    place: Place
    value: bytes = field(repr=False)


class Discarded(NamedTuple):
    place: Place


class KeptSegments(NamedTuple):
    dataset_id: str
    segments: Sequence[Segment]


class DiscardedSegments(NamedTuple):
    dataset_id: str
    version: int
    first_part: int
    last_part: int


class DiscardedParts(NamedTuple):
    dataset_id: str
    segments: Sequence[Segment]


OfSegments = KeptSegments | DiscardedSegments | DiscardedParts
Effect = Changed | Logged | Cited | Archived | Kept | Discarded | OfSegments
