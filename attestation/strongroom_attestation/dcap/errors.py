from enum import StrEnum

from strongroom_proto.errors import Code, StrongroomError


class Check(StrEnum):
    """The verifier's steps, in order."""

    FORMAT = "quote format"
    CHAIN = "PCK chain"
    CRL = "CRL signature"
    TCB_INFO = "TCB info"
    QE_IDENTITY = "QE identity"
    REVOCATION = "revocation"
    VALIDITY = "validity period"
    PLATFORM = "platform match"
    TDX_MODULE = "TDX module"
    QE_SIGNATURE = "QE report signature"
    ATTESTATION_KEY = "attestation key binding"
    QE_MATCH = "QE match"
    SIGNATURE = "quote signature"
    TCB_LEVEL = "TCB level"


_UNTRUSTWORTHY = "Do not trust this quote. If you expected it to pass, have its machine checked."
_FETCH_AGAIN = "Fetch this platform's collateral again, and do not edit it."
_HINTS = {
    Check.FORMAT: "Get a complete DCAP quote, from a machine that has its PCK certificate.",
    Check.CRL: _FETCH_AGAIN,
    Check.TCB_INFO: _FETCH_AGAIN,
    Check.QE_IDENTITY: _FETCH_AGAIN,
    Check.PLATFORM: _FETCH_AGAIN,
    Check.VALIDITY: "Use collateral that is current. To verify as of another time, give --at.",
    Check.TCB_LEVEL: "Update the machine's firmware and SGX software, and register it again.",
}


class QuoteError(StrongroomError):
    def __init__(self, check: Check, problem: str) -> None:
        message = f"The quote fails the {check} check: {problem}."
        super().__init__(Code.ATTESTATION_REFUSED, message, _HINTS.get(check, _UNTRUSTWORTHY))
        self.check, self.problem = check, problem
        self.details["check"] = check


def require(condition: object, check: Check, problem: str) -> None:
    if not condition:
        raise QuoteError(check, problem)
