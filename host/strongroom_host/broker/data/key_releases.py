"""Seals keys to an enclave that someone else launched, once the core has permitted that."""

import json
from datetime import datetime

from strongroom_attestation import key_release as sealing
from strongroom_attestation.policy.question import Question
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.records import Secret, Segment
from strongroom_host.broker.core.runs import key_release
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import key_release_pb2 as pb

Released = tuple[sealing.Sealed, list[Segment], Question]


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
    subject, segments = permitted.subject, []
    simulated = permitted.question.enclave.simulated
    content: dict[str, object] = {
        "id": permitted.receipt,
        "version": subject.version,
        "simulated": simulated,
    }
    if secret := tx.find(Secret, subject.dataset_id):
        content["secret"] = keys.open(tx, secret.place).hex()
    else:  # File keys only. A dataset's own key would also open versions that were not permitted.
        segments = files.of_version(tx, keys, datasets.exact(tx, subject))
        content["segments"] = [
            {
                "path": each.path,
                "size": each.size,
                "key": each.file_key.hex(),
                "nonce": each.nonce.hex(),
            }
            for each in segments
        ]
    sealed = sealing.seal(
        json.dumps(content).encode(), request.public_key, permitted.report_data, keys.channel_key
    )
    return sealed, segments, permitted.question
