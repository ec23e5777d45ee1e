"""Replacing the broker's keys. Each step is one transaction, with its log entry."""

import json
from base64 import b64encode
from collections.abc import Iterator

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.log.fold import Identity
from strongroom_attestation.log.replay import LOG_KEY_ROTATED
from strongroom_attestation.log.succession import MAX_SUCCESSIONS, Succession, pack
from strongroom_host.broker.core.catalog.identities import signs_in
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.core.records.installation import PrivateKey, Rotation
from strongroom_host.broker.core.transaction import Transaction, timestamp
from strongroom_host.broker.keys import tokens
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.keys.signing_keys import (
    CA,
    LOG,
    MAX_CROSS_SIGNED,
    TOKEN,
    SigningKeys,
    keep_private_key,
)
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import fingerprint, key_bytes, new_key, pem
from strongroom_proto.v1 import keys_pb2 as pb

_NAMED_IN_A_MESSAGE = 10


def rotate(tx: StoreTransaction, keys: Keys, request: pb.RotateKeyRequest) -> None:
    steps = {
        pb.KEY_KIND_LOG: _rotate_log,
        pb.KEY_KIND_CA: _rotate_ca,
        pb.KEY_KIND_TOKEN: _rotate_token,
    }
    if request.kind not in steps:
        raise StrongroomError(Code.INVALID_ARGUMENT, "Say which key: log, ca or token.")
    steps[request.kind](tx, keys.signing(tx))


def retire(
    tx: Transaction, force: bool, embedded_is_busy: bool
) -> tuple[pb.RetireAuthoritiesResponse, bool]:
    """Also says whether the embedded worker lost its certificate."""
    ca, old = tx.get(PrivateKey, CA), _of_earlier_cas(tx)
    if not (retired := [fingerprint(rotation.old) for rotation in ca.past if not rotation.retired]):
        return pb.RetireAuthoritiesResponse(), False
    if any(certificate.id == tx.actor.certificate for certificate in old):
        message = "Your own certificate is from an earlier CA."
        command = "login --sso" if signs_in(tx.get(Identity, tx.actor.id)) else "identity renew"
        raise StrongroomError(Code.CONFLICT, message, f"Run `strongroom {command}` first.")
    if (names := _on_old_ca(tx)) and not force:
        more = ", and more" * (len(names) > _NAMED_IN_A_MESSAGE)
        raise StrongroomError(
            Code.CONFLICT,
            f"That would lock out {', '.join(names[:_NAMED_IN_A_MESSAGE])}{more}.",
            _how_to_leave_the_old_ca(tx, names),
        )
    restarts = any(certificate.identity_id == tx.constants.embedded_worker for certificate in old)
    if restarts and embedded_is_busy and not force:
        message = "The embedded worker must restart for this, and it has runs in progress."
        raise StrongroomError(Code.CONFLICT, message, "Wait for the runs to end, or use --force.")
    tx.drop(*old)
    tx.update(ca, past=tuple(rotation.replace(retired=True) for rotation in ca.past))
    tx.log("ca.retired", retired=retired, locked_out=len(names))
    return pb.RetireAuthoritiesResponse(retired=retired, locked_out=names), restarts


def list_keys(tx: StoreTransaction, keys: Keys, _: object = None) -> pb.ListKeysResponse:
    own = keys.signing(tx)
    cas = [*(rotation.old for rotation in own.past[CA]), pem(own.authority.certificate)]
    jwks = [*(json.loads(rotation.old) for rotation in own.past[TOKEN]), tokens.jwk(own.token_key)]
    token_ids, lapsing = [jwk["kid"] for jwk in jwks], tokens.lapsing(own, tx.now)
    listed = [
        *_versions(pb.KEY_KIND_LOG, own.past[LOG], [*map(str, own.log_key.line)], accepted=[]),
        *_versions(pb.KEY_KIND_CA, own.past[CA], [*map(fingerprint, cas)], own.unretired),
        *_versions(pb.KEY_KIND_TOKEN, own.past[TOKEN], token_ids, lapsing),
    ]
    return pb.ListKeysResponse(keys=listed, on_old_ca=_on_old_ca(tx))


def _rotate_log(tx: Transaction, keys: SigningKeys) -> None:
    if len(keys.past[LOG]) >= MAX_SUCCESSIONS:
        message = f"The log key has been replaced {MAX_SUCCESSIONS} times, which is the limit."
        raise StrongroomError(Code.TOO_LARGE, message, "Start a new broker.")
    new, origin = Ed25519PrivateKey.generate(), keys.log_key.origin
    succession = Succession.sign(origin, keys.log_signer, new, tx.tail.size, tx.tail.root)
    _replace(tx, LOG, new, str(keys.log_key), b64encode(pack([succession])).decode())
    public = LogKey(origin, new.public_key().public_bytes_raw())
    tx.log(LOG_KEY_ROTATED, log_key=str(public), envelope=succession.envelope(origin))


def _rotate_ca(tx: Transaction, keys: SigningKeys) -> None:
    if len(keys.unretired) >= MAX_CROSS_SIGNED:
        message = f"{MAX_CROSS_SIGNED} earlier CAs are still accepted, which is the limit."
        raise StrongroomError(Code.CONFLICT, message, "Run `strongroom keys retire ca` first.")
    new, cross_signed = keys.authority.successor(len(keys.past[CA]) + 2, tx.now)
    old, proof, own = map(pem, (keys.authority.certificate, cross_signed, new.certificate))
    _replace(tx, CA, new.key, old, proof, own)
    tx.log("ca.rotated", old=fingerprint(old), new=fingerprint(own), certificate=proof)


def _rotate_token(tx: Transaction, keys: SigningKeys) -> None:
    old = tokens.jwk(keys.token_key)
    # The old key signs nothing here: a destination could take that for a token.
    _replace(tx, TOKEN, new := new_key(), json.dumps(old), tokens.jwk(new)["kid"])
    tx.log("token_key.rotated", old=old["kid"], new=tokens.jwk(new))


def _replace(
    tx: Transaction, name: str, key: PrivateKeyTypes, old: str, proof: str, certificate: str = ""
) -> None:
    past = *tx.get(PrivateKey, name).past, Rotation(old, proof, tx.now)
    keep_private_key(tx, name, key_bytes(key), certificate, past)


def _of_earlier_cas(tx: Transaction) -> list[Certificate]:
    earlier = len(tx.get(PrivateKey, CA).past)
    return [certificate for certificate in tx.every(Certificate) if certificate.ca_number < earlier]


def _on_old_ca(tx: Transaction) -> list[str]:
    """Not the embedded worker, which is given a certificate each time that it starts."""
    holders = {issued.identity_id for issued in _of_earlier_cas(tx) if issued.expires > tx.now}
    holders.discard(tx.constants.embedded_worker)
    return sorted(filter(None, (tx.get(Identity, holder).live_name for holder in holders)))


def _how_to_leave_the_old_ca(tx: Transaction, names: list[str]) -> str:
    """A new sign-in does not end an earlier certificate, and a revoked subject cannot come back."""
    ends = {
        holder.name: certificate.expires
        for certificate in sorted(_of_earlier_cas(tx), key=lambda issued: issued.expires)
        if signs_in(holder := tx.get(Identity, certificate.identity_id))
        and holder.live_name in names
    }
    renew = "run `strongroom identity renew`, or revoke them, or use --force."
    if not ends:
        return f"Have each {renew}"
    wait = (
        f"Wait until {max(ends.values()):%Y-%m-%d %H:%M:%S} UTC, when the certificates from single "
        "sign-on have ended. After --force, their holders must sign in again."
    )
    return wait + f" Have the others {renew}" * (len(ends) < len(names))


def _versions(
    kind: "pb.KeyKind.ValueType", past: tuple[Rotation, ...], ids: list[str], accepted: list[str]
) -> Iterator[pb.Key]:
    """`ids` has those of the earlier keys, and then that of the current one."""
    for version, (rotation, key_id) in enumerate(zip(past, ids[:-1], strict=True), 1):
        state = pb.KEY_STATE_ACCEPTED if rotation.old in accepted else pb.KEY_STATE_RETIRED
        ended = timestamp(rotation.time)
        yield pb.Key(kind=kind, version=version, id=key_id, state=state, end_time=ended)
    yield pb.Key(kind=kind, version=len(ids), id=ids[-1], state=pb.KEY_STATE_CURRENT)
