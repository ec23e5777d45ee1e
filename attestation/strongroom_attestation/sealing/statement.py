"""What a sealed broker says of itself to those who have no connection of their own to attest."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.dcap.verify import VerifiedQuote, verify_quote
from strongroom_proto.errors import Code, StrongroomError


class Statement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Not verified."""

    claims: str  # a JSON object
    quote: bytes
    collateral: Collateral

    def verify(self, roots: Sequence[bytes], at: datetime) -> tuple[dict[str, Any], VerifiedQuote]:
        """Some enclave said this. The caller must decide whether it trusts that measurement."""
        quote = verify_quote(self.quote, self.collateral, roots, at)
        report = quote.report
        if not isinstance(report, Report) or report.report_data != report_data(self.claims):
            raise StrongroomError(
                Code.PROOF_INVALID,
                "The broker's quote is not bound to the claims that came with it.",
            )
        if report.debug:
            raise StrongroomError(Code.PROOF_INVALID, "The broker is in a debug enclave.")
        return dict(json.loads(self.claims)), quote


def report_data(claims: str) -> bytes:
    return hashlib.sha512(f"strongroom sealed broker's statement 1\n{claims}".encode()).digest()
