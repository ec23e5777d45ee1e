"""What other evidence adds to a verified receipt: the code, and today's collateral."""

import hashlib
from collections.abc import Callable
from datetime import datetime

from strongroom_attestation.dcap.collateral_files import Files, collateral_for
from strongroom_attestation.dcap.errors import Check, QuoteError
from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_attestation.manifest import read_manifest, sgx_table
from strongroom_attestation.measurement import measure
from strongroom_attestation.receipt.documents import invalid
from strongroom_attestation.receipt.verify import Verified
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_path

_LOADER = "image/gramine/libpal.so"


def measure_image(manifest: bytes, read: Callable[[str, str], bytes]) -> tuple[str, set[str]]:
    """Its measurement and its paths, once `read` has given each file by its path and SHA-256."""
    try:
        listed = sgx_table(read_manifest(manifest))["trusted_files"]
        files = {check_path(file["uri"].removeprefix("file:")): file["sha256"] for file in listed}
    except (KeyError, TypeError, AttributeError):
        raise invalid("The image's manifest is not one of Strongroom's.") from None
    for path, sha256 in files.items():
        if hashlib.sha256(read(path, sha256)).hexdigest() != sha256:
            raise invalid(f"The image's {quoted(path)} is missing, or not as its manifest says.")
    loader = read(_LOADER, files[_LOADER]) if _LOADER in files else None
    return measure(manifest, loader).hex(), set(files)


def valid_now(found: Verified, files: Files, now: datetime) -> tuple[bool, str]:
    """Whether the machine is still as good as it was thought to be, and why."""
    if not (then := found.quote):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "This receipt has no quote, so there is nothing to check against the collateral.",
        )
    root, quote = bytes.fromhex(found.logged.entries[0]["root"]), found.quote_bytes
    try:
        today = verify_quote(quote, collateral_for(files, quote), [root], now)
    except QuoteError as error:
        if error.check not in (Check.REVOCATION, Check.TCB_LEVEL):  # it says nothing of the machine
            message = f"That collateral cannot be used to check the quote today: {error.problem}."
            raise StrongroomError(
                Code.INVALID_ARGUMENT,
                message,
                "Fetch current collateral with `strongroom collateral fetch`.",
            ) from None
        return False, error.problem
    new = [advisory for advisory in today.tcb.advisories if advisory not in then.tcb.advisories]
    as_good = today.tcb.status in (then.tcb.status, TcbStatus.UP_TO_DATE) and not new
    return as_good, f"the machine is {today.tcb.status}" + f", with {', '.join(new)}" * bool(new)
