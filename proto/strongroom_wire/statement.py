"""What an enclave signs about a run, as a DSSE envelope.

A statement holds salted commitments only, so it can be logged and shown without showing data.
The enclave and the broker each build it from what they saw; the signature must fit both.
"""

import json
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_wire.channel import Message
from strongroom_wire.frames import ProtocolError

PAYLOAD_TYPE = "application/vnd.strongroom.statement.v1+json"
COMMITTED = ("task", "inputs", "result")


def committer(salt: bytes) -> hmac.HMAC:
    return hmac.HMAC(salt, hashes.SHA256())


def commit(salt: bytes, value: bytes) -> str:
    (mac := committer(salt)).update(value)
    return mac.finalize().hex()


def call_salt(transcript_salt: bytes, number: int, part: str) -> bytes:
    """Each part of each call has its own, so that showing one opens no other."""
    return bytes.fromhex(commit(transcript_salt, f"{part} {number}".encode()))


def output_salt(outputs_salt: bytes, name: str) -> bytes:
    return call_salt(outputs_salt, 0, name)


def transcript(calls: Sequence[Sequence[str]]) -> str:
    """Of each call's two commitments, to its request and to its reply, in order."""
    (digest := hashes.Hash(hashes.SHA256())).update(canonical(calls))
    return digest.finalize().hex()


def commit_to_batch(pieces_salt: bytes, number: int, batch: bytes) -> str:
    return commit(call_salt(pieces_salt, number, "batch"), batch)


def commit_to_pieces(salts: Mapping[str, bytes], pieces: Sequence[bytes]) -> str:
    return chain(salts["pieces"], pieces, commit(salts["end"], b""))


def chain(pieces_salt: bytes, pieces: Sequence[bytes], rest: str) -> str:
    """Commits to framed pieces, given `rest`, which commits to those after them.

    It runs backwards. So the first pieces can be opened alone, and without the salt "end",
    nobody can count or guess the others.
    """
    for piece in reversed(pieces):
        rest = commit(pieces_salt, bytes.fromhex(rest) + piece)
    return rest


def describe(
    broker_key: bytes,
    release: Message,
    status: str,
    result: bytes,
    calls: Sequence[Sequence[str]] = (),
    outputs: Mapping[str, Mapping[str, str]] = {},
    pieces: Sequence[bytes] = (),
) -> bytes:
    """The statement's payload, for a run that began with `release` and ended with `status`.

    `outputs` has, for each that was written, the SHA-256 of each of its files.
    """
    inputs = {name: [it["id"], it["version"]] for name, it in release.fields["inputs"].items()}
    values = {"task": release.data, "inputs": canonical(inputs), "result": result}
    salts = {name: bytes.fromhex(salt) for name, salt in release.fields["salts"].items()}
    written = {
        name: commit(output_salt(salts["outputs"], name), canonical(it))
        for name, it in outputs.items()
    }
    return canonical(
        {"broker_key": broker_key.hex(), "run_id": release.fields["run_id"], "status": status}
        | {name: commit(salts[name], values[name]) for name in COMMITTED}
        | {"transcript": transcript(calls), "outputs": written}
        | ({"pieces": commit_to_pieces(salts, pieces)} if pieces else {})
    )


def sign(key: Ed25519PrivateKey, payload: bytes) -> str:
    return _base64(key.sign(pae(payload)))


def verified_envelope(public_key: bytes, payload: bytes, signature: str) -> dict[str, Any]:
    try:
        raw = a2b_base64(signature, strict_mode=True)
        Ed25519PublicKey.from_public_bytes(public_key).verify(raw, pae(payload))
    except (InvalidSignature, ValueError):
        raise ProtocolError("the enclave's statement does not match this run") from None
    return {
        "payloadType": PAYLOAD_TYPE,
        "payload": _base64(payload),
        "signatures": [{"keyid": public_key.hex(), "sig": _base64(raw)}],
    }


def pae(payload: bytes, kind: str = PAYLOAD_TYPE) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind.encode(), len(payload), payload)


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()
