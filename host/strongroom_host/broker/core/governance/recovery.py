"""Returns stored age files to an owner who also sealed them to a recovery recipient."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from strongroom_attestation.policy.question import OPERATOR, Input
from strongroom_host.broker.core.catalog import blocks, dataset_versions, datasets, identities
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


class Part(NamedTuple):
    path: str
    version: int
    segment: int  # counts from 1; 0 if the version added only one segment to this file
    blob: str
    own: bool  # the caller uploaded it


def require_entitled(tx: Transaction, which: Input) -> None:
    """Also called before each piece of a download, so that losing access stops a long download."""
    identities.require_live(tx, tx.actor.id)
    blocks.require_confirmed(tx, [which.dataset_id, OPERATOR])
    blocks.require_intact(tx, which.dataset_id)
    datasets.owned(tx, which.dataset_id)
    datasets.readable(tx, which)


def permit(tx: Transaction, which: Input, parts: list[Part]) -> None:
    require_entitled(tx, which)
    if not parts:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"No file of {which.dataset}@{which.version} was sealed by this identity to a "
            "recovery recipient.",
            "Recovery must be chosen when uploading, with `strongroom dataset add --recovery`.",
        )
    blobs = dataset_versions.blobs_for_the_log([part.blob for part in parts])
    tx.log("dataset.recovered", dataset=which.dataset_id, version=which.version, **blobs)


def begin(tx: Transaction, reference: str) -> Input:
    dataset = datasets.owned(tx, reference.partition("@")[0])
    blocks.require_no_other_owner_waits(tx, dataset.id)
    return datasets.resolve(tx, reference)


def parts_of(segments: Sequence[Segment], own_versions: Container[int]) -> list[Part]:
    split = {(segment.path, segment.version) for segment in segments if segment.part}
    return sorted(
        Part(
            segment.alias or segment.path,
            segment.version,
            segment.part + ((segment.path, segment.version) in split),
            segment.blob,
            segment.version in own_versions,
        )
        for segment in segments
    )
