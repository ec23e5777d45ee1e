"""A version is made of layers of segments: its own, and one for each version that it extends.

Segments are numbered by position: oldest layer first, and within a layer by path and part. An
append replaces a file by listing the positions of that file's segments, so no earlier layer
changes.

A resumable or proposed upload is stored under a temporary version number, and stays there when it
becomes a version. So that step takes the same time for any number of files.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.records import Ranges
from strongroom_host.broker.core.records.catalog import (
    Abandoned,
    DatasetVersion,
    Replaced,
    Segment,
    Upload,
)
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction, lost
from strongroom_proto import replacing

_MAX_DELETED_AT_ONCE = 1000  # the most segments that one transaction deletes


class Part(NamedTuple):
    """A segment without its key."""

    position: int
    version: int
    uploader_id: str
    size: int
    sha256: bytes


@dataclass(frozen=True)
class Listing:
    parts: Mapping[str, tuple[Part, ...]] = field(default_factory=dict)  # in the order of reading
    paths: Sequence[str] = ()  # sorted

    def replaced_by(self, named: Iterable[str]) -> Replaced:
        files = [self.parts[path] for path in replacing.matching(named, self.paths)]
        positions = sorted(part.position for parts in files for part in parts)
        return Replaced(
            positions=_as_ranges(positions),
            files=len(files),
            appended_files=sum(len({part.version for part in parts}) for parts in files),
            segments=len(positions),
            size=sum(part.size for parts in files for part in parts),
        )

    def paths_at(self, positions: Ranges) -> set[str]:
        wanted = set(each_of(positions))
        return {path for path, parts in self.parts.items() if parts[0].position in wanted}


def digest_of(segments: Iterable[Segment], earlier: str = "") -> str:
    """A hash chain over the segments, so that an append need not read the earlier layers."""
    for segment in sorted(
        segments, key=lambda segment: (segment.version, segment.part, segment.path)
    ):
        facts = (
            earlier,
            segment.version,
            segment.part,
            segment.path,
            segment.blob,
            segment.offset,
            segment.size,
        )
        earlier = hashlib.sha256(segment.secrets + json.dumps(facts).encode()).hexdigest()
    return earlier


def digest_below(extended: DatasetVersion | None, replaced: Ranges) -> str:
    """The digest from which a new layer's hash chain starts."""
    earlier = extended.digest if extended else ""
    return sha256(json.dumps([earlier, replaced])) if replaced else earlier


def require_whole(segments: list[Segment], digest: str, earlier: str = "") -> list[Segment]:
    """Checks the segments against the digest, and returns them in reading order."""
    if digest_of(segments, earlier) != digest:
        raise lost("the keys of a dataset's files")
    return in_order(segments)


def in_order(segments: Iterable[Segment]) -> list[Segment]:
    return sorted(segments, key=lambda segment: (segment.path, segment.version, segment.part))


def in_parts(added: Iterable[Segment], version: int) -> list[Segment]:
    parts, numbered = Counter[str](), []
    for segment in added:
        numbered.append(replace(segment, version=version, part=parts[segment.path]))
        parts[segment.path] += 1
    return numbered


def of(tx: Transaction, version: DatasetVersion) -> list[DatasetVersion]:
    """The versions whose layers make up this version, oldest first."""
    keys = [(version.dataset_id, number) for number in range(version.first, version.number)]
    earlier, found = (
        {layer.number: layer for layer in tx.recall_all(DatasetVersion, keys)},
        [version],
    )
    while number := found[-1].after:
        if number not in earlier:
            raise lost("the record of a dataset's version")
        found.append(earlier[number])
    return found[::-1]


def opened(
    version: DatasetVersion, extended: DatasetVersion | None, stored: list[Segment]
) -> dict[int, Segment]:
    """Checks the version's own stored layer, and returns its segments by position."""
    own = require_whole(stored, version.digest, digest_below(extended, version.replaced))
    own = in_parts(own, version.number) if version.waiting else own
    return dict(enumerate(own, extended.segment_count if extended else 0))


def abandon(tx: Transaction, upload: Upload | Proposal) -> None:
    """Discards the segments of an upload that will not become a version."""
    if upload.segments > _MAX_DELETED_AT_ONCE:
        tx.put(Abandoned(upload.dataset_id, upload.waiting))
    else:
        tx.discard_segments(upload.dataset_id, upload.waiting)


def each_of(ranges: Ranges) -> Iterator[int]:
    return (number for first, last in ranges for number in range(first, last + 1))


def _as_ranges(ascending: Iterable[int]) -> Ranges:
    found: list[tuple[int, int]] = []
    for number in ascending:
        found.append((found.pop()[0] if found and found[-1][1] + 1 == number else number, number))
    return tuple(found)
