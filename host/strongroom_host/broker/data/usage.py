"""What each identity stores, with the image files that it pays for.

Those are too many for the authority, and are counted in a table. Whoever changes it can let an
identity store more or less, and nothing else.
"""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, func, select

from strongroom_host.broker.core.catalog import identities, quotas, resumable_uploads
from strongroom_host.broker.core.records.catalog import Charge, Dataset, Upload
from strongroom_host.broker.core.transaction import timestamp
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import batches
from strongroom_proto.v1 import dataset_pb2 as pb

_IMAGES = tables.image_charges.c
UNUSED_IMAGE_LIFE = timedelta(days=1)


def room(tx: StoreTransaction) -> int | None:
    """None if there is no quota."""
    if not (limit := tx.settings.quotas.storage_bytes):
        return None
    return limit - _usage(tx, tx.actor.id).used_bytes


def charge_image(tx: StoreTransaction, sizes: Mapping[str, int], for_good: bool) -> None:
    """An identity pays once for a file, however many of its agents have it."""
    table, own = tables.image_charges, _IMAGES.identity_id == tx.actor.id
    tx.execute(table.delete().where(own, _IMAGES.until <= tx.now))
    paid: dict[str, datetime | None] = {}
    for batch in batches(sizes):
        query = select(_IMAGES.sha256, _IMAGES.until).where(own, _IMAGES.sha256.in_(batch))
        paid |= {row.sha256: row.until for row in tx.connection.execute(query)}
    new = {digest: size for digest, size in sizes.items() if digest not in paid}
    quotas.require_within(room(tx), sum(new.values()), "The agent")
    terms = {"identity_id": tx.actor.id, "until": None if for_good else tx.now + UNUSED_IMAGE_LIFE}
    for batch in batches([*filter(paid.get, paid)]):
        tx.execute(table.update().where(own, _IMAGES.sha256.in_(batch)).values(terms))
    if rows := [terms | {"sha256": digest, "size": size} for digest, size in new.items()]:
        tx.execute(table.insert(), rows)


def get_usage(
    tx: StoreTransaction, request: pb.GetStorageUsageRequest
) -> pb.GetStorageUsageResponse:
    whose = quotas.whose_usage(tx, request.identity)
    usage = _usage(tx, whose)
    usage.identity = identities.name_of(tx, whose)

    def name(of: Charge | Upload) -> str:
        return tx.get(Dataset, of.dataset_id).name

    for charge in sorted(tx.where(Charge, identity_id=whose), key=name):
        usage.datasets.add(
            name=name(charge), uploaded_bytes=charge.uploaded, output_bytes=charge.written
        )
    for upload in sorted(tx.where(Upload, identity_id=whose), key=name):
        if not upload.version and not upload.proposal:
            usage.uploads.add(
                dataset=name(upload),
                received_bytes=upload.held,
                reserved_bytes=upload.reserved,
                expire_time=timestamp(upload.touched + resumable_uploads.LIFE),
            )
    return usage


def _usage(tx: StoreTransaction, identity_id: str) -> pb.GetStorageUsageResponse:
    def images(which: ColumnElement[bool]) -> int:
        own = _IMAGES.identity_id == identity_id
        return int(tx.connection.scalar(select(func.sum(_IMAGES.size)).where(own, which)) or 0)

    charges = tx.where(Charge, identity_id=identity_id)
    reserved = sum(upload.reserved for upload in tx.where(Upload, identity_id=identity_id))
    parts = {
        "dataset_bytes": sum(charge.uploaded for charge in charges),
        "output_bytes": sum(charge.written for charge in charges),
        "agent_bytes": images(_IMAGES.until.is_(None)),
        "unfinished_bytes": reserved + images(_IMAGES.until > tx.now),
    }
    fields: dict[str, Any] = parts | {"used_bytes": sum(parts.values())}
    return pb.GetStorageUsageResponse(**fields, quota_bytes=tx.settings.quotas.storage_bytes)


def forget_images(tx: StoreTransaction, digests: Collection[str]) -> None:
    for batch in batches(digests):
        tx.execute(tables.image_charges.delete().where(_IMAGES.sha256.in_(batch)))
