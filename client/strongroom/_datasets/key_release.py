"""An enclave's end of a key release: prove, open the keys, and decrypt what follows them."""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from strongroom._broker.connection import Connection
from strongroom_attestation import key_release
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import key_release_pb2 as pb
from strongroom_wire import hybrid
from strongroom_wire.age import PayloadError
from strongroom_wire.age.payload import SEALED_CHUNK, Payload, chunk_count

ATTESTATION = "/dev/attestation"


def obtain(
    broker: Connection,
    resource: str,
    broker_key: str | None,
    quote: Callable[[bytes], bytes] | None,
    timeout: float | None,
) -> tuple[dict[str, Any], Iterator[tuple[str, bytes]]]:
    key, public_key = hybrid.derive(os.urandom(32))
    with broker.errors():
        nonce = broker.key_release.CreateChallenge(pb.CreateChallengeRequest(), timeout).nonce
        bound = key_release.report_data(nonce, public_key, resource)
        request = pb.ReleaseKeyRequest(
            resource=resource, nonce=nonce, public_key=public_key, quote=(quote or _gramines)(bound)
        )
        replies = broker.key_release.ReleaseKey(request, timeout)
        sealed = keys_in(replies)
    if broker_key is not None and sealed.broker_key.hex() != broker_key.strip().lower():
        message = f"The reply is signed by {sealed.broker_key.hex()}, not by the expected broker."
        raise StrongroomError(Code.UNAUTHENTICATED, message, "Check the profile and broker_key.")
    content = json.loads(key_release.unseal(sealed, key, bound))
    return content, _pieces(broker, content.get("segments", []), replies)


def keys_in(replies: Iterator[pb.ReleaseKeyResponse]) -> key_release.Sealed:
    start = b""
    while (reply := next(replies, pb.ReleaseKeyResponse())).start_of_keys:
        start += reply.start_of_keys
    return key_release.Sealed(
        start + reply.keys.sealed, reply.keys.broker_key, reply.keys.signature
    )


def _pieces(
    broker: Connection, segments: list[dict[str, Any]], replies: Iterator[pb.ReleaseKeyResponse]
) -> Iterator[tuple[str, bytes]]:
    chunks = (
        reply.chunks[at : at + SEALED_CHUNK]
        for reply in replies
        for at in range(0, len(reply.chunks), SEALED_CHUNK)
    )
    with broker.errors():
        for segment in segments:
            payload = Payload(bytes.fromhex(segment["key"]), bytes.fromhex(segment["nonce"]))
            count = chunk_count(segment["size"])
            for index in range(count):
                try:
                    piece = payload.open(index, next(chunks, b""), last=index == count - 1)
                except PayloadError:
                    message = f"The ciphertext of {segment['path']!r} is changed or cut short."
                    raise StrongroomError(Code.DATA_CORRUPT, message) from None
                yield segment["path"], piece


def _gramines(report_data: bytes) -> bytes:
    try:
        with open(f"{ATTESTATION}/user_report_data", "r+b", buffering=0) as file:
            file.write(report_data)
        with open(f"{ATTESTATION}/quote", "rb") as file:
            return file.read()
    except OSError as error:
        message = f"This process cannot get a quote from {ATTESTATION}: {error.strerror}."
        hint = 'Run it under gramine-sgx with sgx.remote_attestation = "dcap", or pass `quote`.'
        raise StrongroomError(Code.UNSUPPORTED, message, hint) from None
