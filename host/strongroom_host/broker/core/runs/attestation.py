"""Checks an enclave's evidence: genuine, fresh, bound to its keys, and of the expected image."""

import hmac
import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap.quote import MAX_QUOTE, Report
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_attestation.receipt.documents import to_base64
from strongroom_host.broker.core.catalog import collateral
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire import handshake
from strongroom_wire.handshake import Evidence

_BULK = "kem_key", "quote"


@dataclass(frozen=True)
class Challenge:
    nonce: bytes
    issued: datetime
    worker_id: str


@dataclass(frozen=True)
class _Appraised:
    quote: VerifiedQuote
    report: Report
    sigstruct: bytes
    editions: object  # of the collateral that it was verified with


@dataclass(frozen=True)
class Attested:
    """Evidence that has been verified. Only `attest` creates one."""

    challenge: Challenge
    evidence: Evidence
    appraised: "_Appraised" = field(compare=False)

    @cached_property
    def bulk(self) -> str:
        """The large fields.

        Log entries cite them by hash, so a session's calls do not repeat them.
        """
        shown = _evidence_fields(self.challenge, self.evidence)
        return json.dumps({name: shown[name] for name in _BULK})

    @property
    def worker_id(self) -> str:
        return self.challenge.worker_id


def attest(
    tx: Transaction, version: AgentVersion, challenge: Challenge, evidence: Evidence
) -> Attested:
    """Verifies the evidence.

    It is logged later, with each run that is given to the enclave, because a run may try several
    enclaves.
    """
    require_younger(tx, challenge.issued, tx.settings.nonce_seconds, "nonce")
    quote, report = _appraise(tx, version, challenge, evidence)
    appraised = _Appraised(quote, report, version.sigstruct, collateral.editions(tx, quote))
    return Attested(challenge, evidence, appraised)


def log(tx: Transaction, run_id: str, attested: Attested, quote: VerifiedQuote) -> None:
    challenge, cited = attested.challenge, tx.cite(quote.collateral.to_json())
    tx.log(
        "enclave.attested",
        run=run_id,
        collateral=cited,
        evidence=tx.cite(attested.bulk),
        signing_key=to_base64(attested.evidence.signing_key),
        **_challenge_fields(challenge),
    )


def reject(
    tx: Transaction,
    run_id: str,
    version: AgentVersion,
    challenge: Challenge,
    evidence: Evidence,
    error: StrongroomError,
) -> None:
    which = {"run": run_id} if run_id else {"mrenclave": version.mrenclave}
    tx.log(
        "enclave.rejected", problem=error.message, **which, **_evidence_fields(challenge, evidence)
    )


def _evidence_fields(challenge: Challenge, evidence: Evidence) -> dict[str, object]:
    shown = {name: to_base64(value[:MAX_QUOTE]) for name, value in evidence._asdict().items()}
    return _challenge_fields(challenge) | shown


def _challenge_fields(challenge: Challenge) -> dict[str, object]:
    return {
        "worker": challenge.worker_id,
        "nonce": challenge.nonce.hex(),
        "challenged": challenge.issued,
    }


def appraise_again(
    tx: Transaction, version: AgentVersion, attested: Attested
) -> tuple[VerifiedQuote, Report]:
    """Checks the evidence again at the release.

    The earlier result is reused unless the SIGSTRUCT or the collateral has changed, or something
    has expired.
    """
    limit = tx.settings.attestation_seconds
    require_younger(tx, attested.challenge.issued, limit, "quote")
    appraised = attested.appraised
    unchanged = (version.sigstruct, collateral.editions(tx, appraised.quote)) == (
        appraised.sigstruct,
        appraised.editions,
    )
    if unchanged and appraised.quote.at <= tx.now < appraised.quote.valid_until:
        return appraised.quote, appraised.report
    return _appraise(tx, version, attested.challenge, attested.evidence)


def require_younger(tx: Transaction, issued: datetime, limit: float, what: str) -> None:
    if (age := (tx.now - issued).total_seconds()) > limit:
        message = f"The enclave's {what} is {age:.1f} s old, and the limit is {limit:g} s."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message)


def verify_bound(tx: Transaction, data: bytes, bound: bytes) -> tuple[VerifiedQuote, Report]:
    """Raises unless this is a genuine quote of an SGX enclave whose report data is `bound`."""
    quote = collateral.verify(tx, data)
    if not isinstance(quote.report, Report):
        message = "This is the quote of a TD, and keys go only to SGX enclaves."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, "Use an SGX enclave.")
    if not hmac.compare_digest(quote.report.report_data, bound):
        message = "The quote is not bound to this nonce and these keys."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message)
    return quote, quote.report


def _appraise(
    tx: Transaction, version: AgentVersion, challenge: Challenge, evidence: Evidence
) -> tuple[VerifiedQuote, Report]:
    bound = handshake.report_data(challenge.nonce, evidence.kem_key, evidence.signing_key)
    quote, report = verify_bound(tx, evidence.quote, bound)
    signed = sigstruct.read(version.sigstruct)
    for what, wanted, actual in (
        ("measurement", version.mrenclave, report.mrenclave.hex()),
        ("signer", signed.mrsigner.hex(), report.mrsigner.hex()),
        ("product id", signed.product_id, report.product_id),
        ("SVN", signed.svn, report.svn),
        ("debug flag", signed.debug, report.debug),
        ("attributes", signed.reported_flags, int.from_bytes(report.attributes[:8], "little")),
        ("MISCSELECT", signed.misc_select, report.misc_select),
    ):
        if wanted != actual:
            message = f"The enclave's {what} should be {wanted}, but its quote says {actual}."
            raise StrongroomError(Code.ATTESTATION_REFUSED, message)
    return quote, report
