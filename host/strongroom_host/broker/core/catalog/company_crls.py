"""Certificates that companies' CRLs have revoked.

The list is in the authority, so an older CRL file cannot undo a revocation. For each CA, identified
by name and key, the broker remembers the latest date and the highest number of its CRLs. It
compares each CRL from that CA with those two values:

1. Behind in one and ahead in neither: the CRL is older, and changes nothing.
2. Ahead in one and behind in neither: the CRL is newer, and replaces the list.
3. Any other CRL only adds to the list. So does a CRL that has a future date or may be partial.

So a CA that resets its numbers or misdates a CRL neither revives a certificate nor locks anyone
out.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker.core.records.catalog import HeldCrl, RevokedSerials
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.broker.settings.company import NAME_HINT, Member, SignedCrl
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import pem

_SKEW = timedelta(minutes=5)  # how far ahead a CA's clock may be
_PARTIAL = x509.DeltaCRLIndicator, x509.IssuingDistributionPoint


@dataclass(frozen=True)
class Crl:
    company: str
    ca: x509.Certificate
    issued: datetime
    expires: datetime
    number: int  # 0 if it has none
    revoked: frozenset[str]
    is_partial: bool
    sha256: str

    @classmethod
    def of(cls, signed: SignedCrl) -> "Crl":
        """Slow for a long list, so call it outside any transaction."""
        company, ca, crl = signed
        stated = [extension.value for extension in crl.extensions]
        return cls(
            company,
            ca,
            crl.last_update_utc,
            crl.next_update_utc or crl.last_update_utc,
            next(
                (
                    extension.crl_number
                    for extension in stated
                    if isinstance(extension, x509.CRLNumber)
                ),
                0,
            ),
            frozenset(f"{entry.serial_number:x}" for entry in crl),
            any(isinstance(extension, _PARTIAL) for extension in stated),
            hashlib.sha256(crl.public_bytes(Encoding.DER)).hexdigest(),
        )


def admit_all(tx: Transaction, crls: Sequence[Crl]) -> list[Crl]:
    """Records the CRLs. Returns those that are older than one the broker has already seen."""
    in_order = sorted(crls, key=lambda crl: (crl.issued, crl.number))
    older = [crl for crl in in_order if _is_older(tx, crl)]
    for crl in in_order:
        if not _is_older(tx, crl):
            _admit(tx, crl)
    return older


def require_unrevoked(authority: Authority, member: Member, now: datetime) -> None:
    """Checks a certificate against the recorded CRLs.

    The CRL file has been checked already, but some broker may have seen a newer one.
    """
    for subject, issuer in pairwise(member.path):
        if not (newest := authority.find(HeldCrl, member.company, _id_of(issuer))):
            continue
        if _is_listed(authority, newest, subject):
            message = "The certificate has been revoked, or its CA has."
            raise StrongroomError(Code.UNAUTHENTICATED, message, NAME_HINT)
        if subject == member.path[0] and newest.expires <= now:
            message = "The certificate cannot be checked: the broker's newest CRL is out of date."
            hint = "Ask the operator to supply a current CRL."
            raise StrongroomError(Code.UNAUTHENTICATED, message, hint)


def has_revoked(authority: Authority, company: str, leaf_pem: bytes) -> bool:
    """Whether a certificate that was accepted earlier is now revoked. Its chain is not needed."""
    leaf = x509.load_pem_x509_certificate(leaf_pem)
    return any(
        _is_listed(authority, newest, leaf) and _has_issued(newest, leaf)
        for newest in authority.where(HeldCrl, company=company)
    )


def _is_older(tx: Transaction, crl: Crl) -> bool:
    newest = tx.find(HeldCrl, crl.company, _id_of(crl.ca))
    if not newest or crl.is_partial:
        return False
    is_behind, is_ahead = _compared(crl, newest, tx.now)
    return is_behind and not is_ahead


def _compared(crl: Crl, newest: HeldCrl, now: datetime) -> tuple[bool, bool]:
    """Whether the CRL is behind, and whether it is ahead, in date or number.

    A future date is ignored.
    """
    issued = newest.issued if crl.issued > now + _SKEW else crl.issued
    number = int(newest.number, 16)
    return (
        issued < newest.issued or crl.number < number,
        issued > newest.issued or crl.number > number,
    )


def _admit(tx: Transaction, crl: Crl) -> None:
    key, is_early = (crl.company, _id_of(crl.ca)), crl.issued > tx.now + _SKEW
    newest, listed = tx.find(HeldCrl, *key), tx.find(RevokedSerials, *key)
    issued = tx.now if is_early else crl.issued
    number, expires, revoked = crl.number, crl.expires, crl.revoked
    if newest and listed:
        is_behind, is_ahead = _compared(crl, newest, tx.now)
        if is_behind or not is_ahead or is_early or crl.is_partial:
            revoked, expires = revoked | listed.serials, max(expires, newest.expires)
            is_news = not is_early or revoked != listed.serials
            issued = max(issued, newest.issued) if is_news else newest.issued
            number = max(number, int(newest.number, 16))
    new = HeldCrl(
        *key, newest.certificate if newest else pem(crl.ca), issued, f"{number:x}", expires
    )
    if (new, new_list := RevokedSerials(*key, revoked)) != (newest, listed):
        tx.put(new)
        tx.put(new_list)
        tx.log("crl.stored", company=crl.company, ca=new.ca, sha256=crl.sha256)


def _is_listed(authority: Authority, newest: HeldCrl, certificate: x509.Certificate) -> bool:
    return f"{certificate.serial_number:x}" in authority.get(RevokedSerials, *newest.key).serials


def _has_issued(newest: HeldCrl, leaf: x509.Certificate) -> bool:
    """Whether this CA issued the certificate.

    The serial number alone does not tell, because a CA with a new key may reuse one.
    """
    try:
        leaf.verify_directly_issued_by(x509.load_pem_x509_certificate(newest.certificate.encode()))
    except (ValueError, InvalidSignature):
        return False
    return True


@lru_cache(256)
def _id_of(ca: x509.Certificate) -> str:
    key = ca.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(ca.subject.public_bytes() + key).hexdigest()
