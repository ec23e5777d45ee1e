"""What a dataset's owners sign, and when their signatures are enough. It does no I/O.

1. A motion names one broker, one dataset, the charter that it replaces and the one that results.
2. Each signature is DSSE over the motion's exact bytes.
3. Signers are owners under the charter that is replaced, and no two share an identity or a key.
4. There are as many as that charter's quorum.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom_attestation import dsse
from strongroom_attestation.receipt.documents import from_base64, invalid, to_base64
from strongroom_proto.errors import StrongroomError
from strongroom_proto.pem import fingerprint
from strongroom_wire.statement import canonical

PAYLOAD_TYPE = "application/vnd.strongroom.motion.v1+json"


def sha256(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


@dataclass(frozen=True)
class Charter:
    """All that governs a dataset. Any change of it is a new version of the policy."""

    version: int
    policy: str  # its SHA-256
    owners: list[str]
    quorum: int


@dataclass(frozen=True)
class Motion:
    """A proposal, as it stands against one version."""

    broker: str  # the origin of its log
    dataset: str
    dataset_name: str
    proposal: str
    kind: str
    summary: str
    detail: dict[str, Any]
    replaces: Charter
    result: Charter

    @classmethod
    def read(cls, payload: bytes) -> "Motion":
        """Only in its one spelling, so that no two readers can differ."""
        try:
            fields = json.loads(payload)
            charters = {side: Charter(**fields[side]) for side in ("replaces", "result")}
            motion = cls(**fields | charters)
            if motion.payload != payload:
                raise ValueError
        except (ValueError, TypeError, LookupError):
            raise invalid(
                "The change that the owners signed (the motion) cannot be read.",
                "Upgrade Strongroom.",
            ) from None
        return motion

    @property
    def payload(self) -> bytes:
        return canonical(asdict(self))

    @property
    def digest(self) -> str:
        return sha256(self.payload)

    def sign(self, key_pem: str) -> bytes:
        return dsse.sign(key_pem, PAYLOAD_TYPE, self.payload)


class Signature(NamedTuple):
    identity: str
    name: str
    certificate: str
    value: bytes

    @property
    def key(self) -> bytes:
        key = x509.load_pem_x509_certificate(self.certificate.encode()).public_key()
        return bytes(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))

    def verify(self, motion: Motion) -> None:
        try:
            dsse.verified_signature(self.certificate, PAYLOAD_TYPE, motion.payload, self.value)
        except StrongroomError:
            message = f"The signature of {self.name} is not for this change of this version."
            raise invalid(message) from None


@dataclass(frozen=True)
class Mandate:
    """A motion that has passed. There is no way to make one that has not."""

    motion: Motion
    signatures: Sequence[Signature]

    def __post_init__(self) -> None:
        before = self.motion.replaces
        signers = [signature.identity for signature in self.signatures]
        for signature in self.signatures:
            signature.verify(self.motion)
        if not set(signers) <= set(before.owners):
            raise invalid("A change was signed by someone who was not an owner.")
        keys = {signature.key for signature in self.signatures}
        if len(set(signers)) < len(signers) or len(keys) < len(signers):
            raise invalid("One owner, or one key, is counted twice.")
        if len(signers) < max(before.quorum, 1):
            raise invalid(f"A change has {len(signers)} of the {before.quorum} signatures needed.")
        if self.motion.result.version != before.version + 1:
            raise invalid("A change does not follow the version that it replaces.")

    @classmethod
    def read(cls, text: str) -> tuple["Mandate", str | None]:
        """With the policy that was signed, if it is there. Raises as for any damaged JSON."""
        given = json.loads(text)
        envelope = given["envelope"]
        signatures = [
            Signature(**signer, value=from_base64(signature["sig"]))
            for signer, signature in zip(given["signers"], envelope["signatures"], strict=True)
        ]
        mandate = cls(Motion.read(from_base64(envelope["payload"])), signatures)
        if mandate.write(policy := given["policy"]) != text:
            raise invalid("The owners' signatures are not in the expected envelope.")
        if policy is not None and sha256(policy) != mandate.motion.result.policy:
            raise invalid("The policy beside the owners' signatures is not the one they signed.")
        return mandate, policy

    def write(self, policy: str | None = None) -> str:
        """`policy` is the one that was signed, for when a narrower one has taken its place."""
        signed = (
            {"keyid": fingerprint(signature.certificate), "sig": to_base64(signature.value)}
            for signature in self.signatures
        )
        envelope = dsse.envelope(PAYLOAD_TYPE, self.motion.payload, *signed)
        signers = [
            {"identity": identity, "name": name, "certificate": certificate}
            for identity, name, certificate, _ in self.signatures
        ]
        document = {"format": 1, "envelope": envelope, "signers": signers, "policy": policy}
        return canonical(document).decode()
