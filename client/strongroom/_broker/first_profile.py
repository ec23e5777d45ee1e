"""A sealed broker's first profile, which `init` makes before the broker has any key."""

from datetime import UTC, datetime

import msgspec

from strongroom_attestation.sealing.statement import Statement
from strongroom_proto import sealed
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import Credentials


def complete(address: str, key: str, measurement: str, root: str) -> Credentials:
    """Fetches its certificate and the broker's CA, and believes them only from that enclave."""
    try:
        statement = msgspec.json.decode(sealed.get(address, sealed.FIRST_PROFILE), type=Statement)
    except StrongroomError as error:
        raise sealed.waiting_for(address) or error from None
    claims, quote = statement.verify([bytes.fromhex(root)], datetime.now(UTC))
    if getattr(quote.report, "mrenclave", b"").hex() != measurement:
        message = f"The broker at {address} is not the release that this profile was made for."
        hint = "Check the address, or put the new release's `measurement` in the profile's file."
        raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)
    return Credentials(address, claims["ca"], claims["certificate"], key, sealed=True)
