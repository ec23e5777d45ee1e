"""Which files a dataset's version has. A client decides by this what to append, so it is checked.

Only a digest of all a version's segments vouches for any of them. So a listing is checked whole and
then remembered, and an append has to check only what it adds.
"""

import threading
from collections.abc import Mapping

import cachetools

from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, datasets, layers, proposals, pseudonyms
from strongroom_host.broker.core.catalog.layers import Listing, Part
from strongroom_host.broker.core.governance import proposed_versions
from strongroom_host.broker.core.records.catalog import DatasetVersion, Segment
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

_Key = tuple[str, int, str]  # a dataset, the version that it is stored under, and its digest
_REPLACED = "\0"  # ends the path of a file that a proposal takes away, so that it sorts beside it
_PLACES = 1 << 24  # a page's token is its version's number times this, plus its place in the list


class Listings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known = cachetools.LRUCache[_Key, Listing](
            3 * limits.MAX_FILES, lambda listing: len(listing.paths)
        )

    def of(self, tx: StoreTransaction, keys: Keys, version: DatasetVersion) -> Listing:
        """Even of one that is withdrawn, whose owner may need to see what to replace."""
        if listing := self._remembered(_key(version)):
            return listing
        below = (
            tx.recall(DatasetVersion, version.dataset_id, version.after) if version.after else None
        )
        if below and (earlier := self._remembered(_key(below))):
            gone = earlier.paths_at(version.replaced)
            kept = {path: parts for path, parts in earlier.parts.items() if path not in gone}
            versions, added = [version], files.by_position(tx, keys, [version], below)
        else:
            versions, kept = layers.of(tx, version), {}
            added = files.by_position(tx, keys, versions)
        listing = _listed(added, {layer.number: layer.uploader_id for layer in versions}, kept)
        with self._lock:
            if below:
                self._known.pop(_key(below), None)
            self._known[_key(version)] = listing
        return listing

    def of_proposal(self, tx: StoreTransaction, keys: Keys, proposal: Proposal) -> Listing:
        """What it adds, and what it replaces."""
        key, gone = (proposal.dataset_id, proposal.waiting, proposal.digest), {}
        if listing := self._remembered(key):
            return listing
        if proposal.replaced.files and (extended := proposed_versions.extended_by(tx, proposal)):
            earlier = self.of(tx, keys, extended)
            paths = earlier.paths_at(proposal.replaced.positions)
            gone = {path + _REPLACED: earlier.parts[path] for path in paths}
        added, _ = pseudonyms.split(proposal.pseudonyms, files.waiting(tx, keys, proposal))
        listing = _listed(dict(enumerate(added)), {proposal.waiting: ""}, gone)
        with self._lock:
            self._known[key] = listing
        return listing

    def _remembered(self, key: _Key) -> Listing | None:
        with self._lock:
            return self._known.get(key)


def _key(version: DatasetVersion) -> _Key:
    return version.dataset_id, version.number, version.digest


def _listed(
    added: Mapping[int, Segment], uploaders: Mapping[int, str], kept: Mapping[str, tuple[Part, ...]]
) -> Listing:
    grown: dict[str, list[Part]] = {}
    for position, segment in added.items():
        part = Part(
            position, segment.version, uploaders[segment.version], segment.size, segment.sha256
        )
        grown.setdefault(segment.path, []).append(part)
    parts = {**kept, **{path: (*kept.get(path, ()), *more) for path, more in grown.items()}}
    return Listing(parts, sorted(parts))


def list_dataset_files(
    tx: StoreTransaction, keys: Keys, listings: Listings, request: pb.ListDatasetFilesRequest
) -> pb.ListDatasetFilesResponse:
    """A hash lets a file be guessed, so under a quorum only its uploader is given it."""
    limits.check_at_most(len(request.paths), paging.MAX_PAGE, "The number of paths", "")
    name, _, pinned = request.dataset.partition("@")
    blocks.require_intact(tx, (dataset := datasets.owned(tx, name)).id)
    blocks.require_no_other_owner_waits(tx, dataset.id)
    size, token = paging.page_bounds(request)
    number, start = divmod(token or 0, _PLACES)
    hashes_all = hashes_own = False
    if pinned.startswith("proposal-"):
        proposal = proposals.get(tx, pinned)
        if (proposal.dataset_id, proposal.kind) != (dataset.id, proposals.UPLOAD):
            raise StrongroomError(Code.NOT_FOUND, f"{pinned} is not an upload to '{name}'.")
        listing = listings.of_proposal(tx, keys, proposal)
    else:
        # Later pages stay with the first one's version, although a newer one may have come.
        which = datasets.look_up(tx, f"{name}@{pinned or number}" if number else request.dataset)
        version, number = datasets.uploaded(datasets.exact(tx, which), "listed"), which.version
        listing, hashes_all = (
            listings.of(tx, keys, version),
            datasets.quorum_of(tx, dataset.id) == 1,
        )
        # On a sealed broker, an uploader who is the operator could have sent another's file.
        hashes_own = not tx.settings.sealed
    paths = sorted(set(request.paths)) or listing.paths
    end = start + size
    response = pb.ListDatasetFilesResponse(
        next_page_token=paging.page_token(number * _PLACES + end) if end < len(paths) else ""
    )
    for path in filter(listing.parts.__contains__, paths[start:end]):
        file = response.files.add(
            path=path.removesuffix(_REPLACED), replaced=path.endswith(_REPLACED)
        )
        for part in listing.parts[path]:
            is_hashed = hashes_all or (hashes_own and part.uploader_id == tx.actor.id)
            file.segments.add(size_bytes=part.size, sha256=part.sha256.hex() if is_hashed else "")
    return response
