"""The `sealed` section of a receipt: the broker's own quote, and its stewards' cosignatures.

1. The broker's key signed the claims, the quote and the collateral. A quote's certificates and
   collateral can be spelt in many ways, so without this they could be edited and still verify.
2. The quote leads to the receipt's root, as of the time that it claims. It is not of a debug
   enclave, and is bound to the claims.
3. The claims name this log, this broker's key and these settings, which trust the same root.
4. The cosigned checkpoint is the receipt's, or extends it.
5. At least the threshold of the settings' stewards cosigned that checkpoint.
6. By their time, no entry is dated over a minute ahead, and the quote is at most a day old. So an
   enclave cannot pick a time at which its machine was not yet revoked.

Anyone can build an enclave and name stewards. Whether these are the right ones is for the reader.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_attestation.receipt.documents import Trust, from_base64, invalid, shaped, to_base64
from strongroom_attestation.receipt.logged import Logged
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.council import Council
from strongroom_attestation.sealing.rounds import MOST_SKEW, Cosignatures
from strongroom_attestation.sealing.statement import Statement
from strongroom_proto.errors import StrongroomError, quoted

MOST_QUOTE_AGE = timedelta(days=1)

_SIGNED = "claims", "quote", "collateral"
_TEXTS = "settings", *_SIGNED, "signature", "checkpoint"
_SHAPE = {**dict.fromkeys(_TEXTS, str), "proof": list, "cosignatures": dict}
_CLAIMS = dict.fromkeys(("log_key", "broker_key", "settings", "time"), str)


@dataclass(frozen=True)
class SealedBroker:
    """Made by `verify_section` alone."""

    quote: VerifiedQuote
    settings: str  # their SHA-256
    council: Council
    checkpoint: Checkpoint
    cosigned: Mapping[str, datetime]  # when, by each steward's name

    @property
    def measurement(self) -> str:
        return getattr(self.quote.report, "mrenclave", b"").hex()

    @property
    def time(self) -> datetime:
        """The earliest, so that no one steward can make it later."""
        return min(self.cosigned.values())


def claims(log_key: LogKey, broker_key: bytes, settings: bytes, time: datetime) -> str:
    """What a broker asks its quote to be bound to."""
    keys = {"log_key": str(log_key.line[0]), "broker_key": broker_key.hex()}
    return json.dumps(keys | {"settings": hashlib.sha256(settings).hexdigest(), "time": iso(time)})


def quote_fields(statement: Statement, settings: bytes, key: Ed25519PrivateKey) -> dict[str, str]:
    """The half of the section that many receipts share."""
    fields = {
        "settings": settings.decode(),
        "claims": statement.claims,
        "quote": to_base64(statement.quote),
        "collateral": statement.collateral.to_json(),
    }
    return fields | {"signature": to_base64(key.sign(_signed_text(fields)))}


def cosignature_fields(
    cosignatures: Cosignatures, threshold: int, proof: Sequence[bytes]
) -> dict[str, object]:
    """The other half. It has no cosignature to spare, so that none can be removed."""
    return {
        "checkpoint": cosignatures.checkpoint.note,
        "proof": [*map(to_base64, proof)],
        "cosignatures": dict(sorted(cosignatures.lines.items())[:threshold]),
    }


def verify_section(logged: Logged, trust: Trust) -> SealedBroker:
    """The caller has checked that the receipt's root is trusted."""
    given = shaped(logged.sealed, _SHAPE, "The receipt's `sealed`")
    try:
        quote, council = _enclave(given, trust, logged.entries[0]["root"])
        checkpoint = _cosigned_checkpoint(given, trust.log_key, logged.checkpoint)
        cosigned = _cosigned(given["cosignatures"], council, checkpoint)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise invalid(f"The receipt's `sealed` is malformed: {error}.") from None
    settings = hashlib.sha256(given["settings"].encode()).hexdigest()
    broker = SealedBroker(quote, settings, council, checkpoint, cosigned)

    # 6
    for entry in logged.entries:
        if datetime.fromisoformat(entry["time"]) - broker.time > MOST_SKEW:
            when = iso(broker.time)
            raise invalid(f"Entry {entry['index']} is dated after it was cosigned, at {when}.")
    if broker.time - quote.at > MOST_QUOTE_AGE:
        raise invalid(
            "The broker's quote is more than a day older than its stewards' cosignatures."
        )
    return broker


def _enclave(given: Mapping[str, Any], trust: Trust, root: str) -> tuple[VerifiedQuote, Council]:
    # 1
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(trust.broker_key))
        key.verify(from_base64(given["signature"]), _signed_text(given))
    except InvalidSignature:
        raise invalid("The broker's quote was edited, or is under another broker key.") from None

    # 2
    said = shaped(json.loads(given["claims"]), _CLAIMS, "The broker's claims")
    collateral = Collateral(**json.loads(given["collateral"]))
    statement = Statement(given["claims"], from_base64(given["quote"]), collateral)
    _, quote = statement.verify([bytes.fromhex(root)], datetime.fromisoformat(said["time"]))

    # 3
    if (said["log_key"], said["broker_key"]) != (str(trust.log_key.line[0]), trust.broker_key):
        raise invalid("The broker's quote is for another log, or another broker key.")
    if said["settings"] != hashlib.sha256(given["settings"].encode()).hexdigest():
        raise invalid("The broker's quote is for other settings than the receipt has.")
    measured = json.loads(given["settings"])["settings"]["sealed"]
    if measured["root"] != root:
        raise invalid("The broker's settings trust another root than the receipt names.")
    try:
        stewards = tuple(map(StewardKey.parse, measured["stewards"]))
        return quote, Council(stewards, measured["threshold"])
    except StrongroomError as error:
        raise invalid(f"No broker can have these settings. {error.message}") from None


def _cosigned_checkpoint(given: Mapping[str, Any], key: LogKey, own: Checkpoint) -> Checkpoint:
    # 4
    if (later := key.open(given["checkpoint"])).note != given["checkpoint"]:
        raise invalid("The cosigned checkpoint has extra text added to it.")
    if later.size < own.size:
        raise invalid("The stewards cosigned only an earlier checkpoint than the receipt's.")
    proof = [*map(from_base64, given["proof"])]
    merkle.verify_consistency(own.size, own.root, later.size, later.root, proof)
    return later


def _cosigned(
    lines: Mapping[str, str], council: Council, checkpoint: Checkpoint
) -> dict[str, datetime]:
    # 5. Nobody counts twice: a file repeats no field, and a council no name or key.
    keys = {steward.name: steward for steward in council.stewards}
    if strangers := lines.keys() - keys:
        raise invalid(f"{quoted(min(strangers))} is not one of the broker's stewards.")
    if len(lines) < council.threshold:
        needed = f"the {council.threshold} that are needed"
        raise invalid(f"The receipt has the cosignatures of {len(lines)} of {needed}.")
    return {name: keys[name].verify(lines[name], checkpoint) for name in sorted(lines)}


def _signed_text(fields: Mapping[str, str]) -> bytes:
    digests = (hashlib.sha256(fields[name].encode()).hexdigest() for name in _SIGNED)
    return "".join(f"{line}\n" for line in ("strongroom sealed receipt 1", *digests)).encode()
