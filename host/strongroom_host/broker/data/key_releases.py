"""Seals keys to an enclave that someone else launched, once the core has permitted that."""

import json
from collections.abc import Iterator
from datetime import datetime

from strongroom_attestation import key_release as sealing
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.records.catalog import Secret, Segment
from strongroom_host.broker.core.runs import key_release
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import StrongroomError
from strongroom_proto.limits import MAX_RESPONSE
from strongroom_proto.v1 import key_release_pb2 as pb

_MOST_KEYS = MAX_RESPONSE - 1024  # bytes, in one message

Released = tuple[key_release.Permitted, sealing.Sealed | None]  # a dataset's keys are sealed later


def answer(
    tx: StoreTransaction, keys: Keys, request: pb.ReleaseKeyRequest
) -> tuple[datetime, Released | StrongroomError]:
    """With when the nonce was issued. A failure is returned, so that it spends the nonce too."""
    issued = key_release.spend_nonce(tx, request.nonce)
    try:
        with tx.attempt():
            return issued, release(tx, keys, request, issued)
    except StrongroomError as error:
        return issued, error


def release(
    tx: StoreTransaction, keys: Keys, request: pb.ReleaseKeyRequest, issued: datetime
) -> Released | StrongroomError:
    if isinstance(permitted := key_release.decide(tx, request, issued), StrongroomError):
        return permitted
    if secret := tx.find(Secret, permitted.subject.dataset_id):
        return permitted, _seal(keys, request, permitted, secret=keys.open(tx, secret.place).hex())
    tx.require_master_key()
    return permitted, None


def of_a_dataset(
    tx: StoreTransaction,
    keys: Keys,
    request: pb.ReleaseKeyRequest,
    permitted: key_release.Permitted,
) -> tuple[sealing.Sealed, list[Segment]]:
    """Outside the serial step, as there may be many.

    File keys only. A dataset's own key would also open versions that were not permitted.
    """
    segments = files.of_version(tx, keys, datasets.exact(tx, permitted.subject))
    described = [
        {
            "path": segment.path,
            "size": segment.size,
            "key": segment.file_key.hex(),
            "nonce": segment.nonce.hex(),
        }
        for segment in segments
    ]
    return _seal(keys, request, permitted, segments=described), segments


def in_replies(sealed: sealing.Sealed) -> Iterator[pb.ReleaseKeyResponse]:
    while len(rest := sealed.sealed) > _MOST_KEYS:
        yield pb.ReleaseKeyResponse(start_of_keys=rest[:_MOST_KEYS])
        sealed = sealed._replace(sealed=rest[_MOST_KEYS:])
    yield pb.ReleaseKeyResponse(keys=pb.ReleaseKeyResponse.Keys(**sealed._asdict()))


def _seal(
    keys: Keys, request: pb.ReleaseKeyRequest, permitted: key_release.Permitted, **released: object
) -> sealing.Sealed:
    content = {
        "id": permitted.receipt,
        "version": permitted.subject.version,
        "simulated": permitted.question.enclave.simulated,
        **released,
    }
    return sealing.seal(
        json.dumps(content).encode(), request.public_key, permitted.report_data, keys.channel_key
    )
