"""An approver's answer, as a DSSE envelope that fits one request and no other."""

from typing import Any, NamedTuple

from strongroom_attestation import dsse
from strongroom_wire.statement import canonical

PAYLOAD_TYPE = "application/vnd.strongroom.approval.v1+json"


class Answer(NamedTuple):
    approval: str
    run_id: str
    action: str
    commitment: str
    approved: bool

    def sign(self, key_pem: str) -> bytes:
        return dsse.sign(key_pem, PAYLOAD_TYPE, canonical(self._asdict()))

    def verified_envelope(self, certificate_pem: str, signature: bytes) -> dict[str, Any]:
        payload = canonical(self._asdict())
        signed = dsse.verified_signature(certificate_pem, PAYLOAD_TYPE, payload, signature)
        return dsse.envelope(PAYLOAD_TYPE, payload, signed)
