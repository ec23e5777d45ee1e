"""Which files a dataset's version has. A client decides by this what to append, so it is checked.

Only a digest of all a version's segments vouches for any of them. So a listing is checked whole and
then remembered, and an append has to check only what it adds.
"""

import threading
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import cachetools

from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    proposals,
    pseudonyms,
)
from strongroom_host.broker.core.records import DatasetVersion, Segment
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb


class Part(NamedTuple):
    """A segment without its key."""

    version: int
    size: int
    sha256: bytes


Listing = Mapping[str, tuple[Part, ...]]  # by path, in the order in which they are read


class Listings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_digest = cachetools.LRUCache[str, Listing](10 * limits.MAX_FILES, len)

    def of(self, tx: StoreTransaction, keys: Keys, version: DatasetVersion) -> Listing:
        if listing := self._remembered(version):
            return listing
        dataset_id, number = version.dataset_id, version.number
        before = (
            tx.recall(DatasetVersion, dataset_id, number - 1) if number > version.first else None
        )
        if before and (earlier := self._remembered(before)):
            added = keys.segments(tx, dataset_id, number, number)
            added = dataset_versions.require_whole(added, version.digest, before.digest)
            listing = _listed(added, earlier)
        else:
            listing = _listed(files.of_version(tx, keys, version))
        with self._lock:
            self._by_digest.pop(before.digest if before else "", None)
            self._by_digest[version.digest] = listing
        return listing

    def _remembered(self, version: DatasetVersion) -> Listing | None:
        with self._lock:
            return self._by_digest.get(version.digest)


def _listed(segments: Iterable[Segment], earlier: Listing | None = None) -> Listing:
    listing = dict(earlier or {})
    for segment in segments:
        part = Part(segment.version, segment.size, segment.sha256)
        listing[segment.path] = (*listing.get(segment.path, ()), part)
    return listing


def list_dataset_files(
    tx: StoreTransaction, keys: Keys, listings: Listings, request: pb.ListDatasetFilesRequest
) -> pb.ListDatasetFilesResponse:
    """A hash lets a file be guessed, so under a quorum only its uploader is given it."""
    limits.check_at_most(len(request.paths), paging.MAX_PAGE, "The number of paths", "")
    name, _, pinned = request.dataset.partition("@")
    blocks.require_intact(tx, (dataset := datasets.owned(tx, name)).id)
    blocks.require_no_other_owner_waits(tx, dataset.id)
    hashed: Container[int]
    if pinned.startswith("proposal-"):
        proposal = proposals.get(tx, pinned)
        if (proposal.dataset_id, proposal.kind) != (dataset.id, proposals.UPLOAD):
            raise StrongroomError(Code.NOT_FOUND, f"{pinned} is not an upload to '{name}'.")
        added, _ = pseudonyms.split(proposal.pseudonyms, files.waiting(tx, keys, proposal))
        listing, hashed = _listed(added), ()
    else:
        version = datasets.uploaded(
            datasets.exact(tx, datasets.look_up(tx, request.dataset)), "listed"
        )
        listing, hashed = listings.of(tx, keys, version), range(version.number + 1)
        if datasets.quorum_of(tx, dataset.id) > 1:
            # On a sealed broker, an uploader who is the operator could have sent another's file.
            hashed = () if tx.settings.sealed else files.own_uploads(tx, version)
    paths = sorted(set(request.paths) or listing)
    size, start = paging.page_bounds(request)
    end = (start or 0) + size
    response = pb.ListDatasetFilesResponse(
        next_page_token=paging.page_token(end) if paths[end:] else ""
    )
    for path in filter(listing.__contains__, paths[start:end]):
        file = response.files.add(path=path)
        for part in listing[path]:
            digest = part.sha256.hex() if part.version in hashed else ""
            file.segments.add(size_bytes=part.size, sha256=digest)
    return response
