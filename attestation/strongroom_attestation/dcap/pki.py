"""Certificates, CRLs and signatures, in the narrow profile of Intel's SGX PKI.

A general path builder would accept chains of any shape. Here each place in a chain has one role,
and the root is the pinned one, never merely the one that came with the quote.

Only "this key signed these bytes" is remembered between calls, as that stays true for good. Dates
and revocation are left to the caller, to be checked every time.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from strongroom_attestation.dcap.errors import Check, QuoteError, require

INTEL_ROOT = bytes.fromhex("44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3")

ROOT_CA = "SGX Root CA"
PROCESSOR_CA = "SGX PCK Processor CA"
PLATFORM_CA = "SGX PCK Platform CA"
PCK = "SGX PCK Certificate"
TCB_SIGNER = "SGX TCB Signing"

Roles = tuple[tuple[str, ...], ...]

PCK_ROLES: Roles = ((PCK,), (PROCESSOR_CA, PLATFORM_CA), (ROOT_CA,))
SIGNER_ROLES: Roles = ((TCB_SIGNER,), (ROOT_CA,))

_END, _LONGEST_CHAIN = b"-----END CERTIFICATE-----", 16 << 10
_ECDSA = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True, eq=False)
class Signed:
    """Something that a pinned root vouches for, if it is unrevoked and in date."""

    name: str
    start: datetime
    end: datetime

    def require_current(self, at: datetime) -> None:
        if not self.start <= at <= self.end:
            period = f"from {iso(self.start)} to {iso(self.end)}"
            state = "has expired" if at > self.end else "is not yet valid"
            problem = f"the {self.name} {state}: it is valid {period}, and the time is {iso(at)}"
            raise QuoteError(Check.VALIDITY, problem)


@dataclass(frozen=True, eq=False)
class Certified(Signed):
    certificate: x509.Certificate
    key: ec.EllipticCurvePublicKey
    root: bytes


@dataclass(frozen=True, eq=False)
class Crl(Signed):
    crl: x509.CertificateRevocationList

    def require_unrevoked(self, certified: Certified) -> None:
        serial_number = certified.certificate.serial_number
        entry = self.crl.get_revoked_certificate_by_serial_number(serial_number)
        require(entry is None, Check.REVOCATION, f"the {certified.name} is revoked")


@contextmanager
def reading(check: Check, what: str) -> Iterator[None]:
    """`cryptography` parses lazily, so any use of outside bytes may find them malformed."""
    try:
        yield
    except InvalidSignature:
        raise QuoteError(check, f"{what} has a wrong signature") from None
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
        UnsupportedAlgorithm,
        x509.DuplicateExtension,
        x509.ExtensionNotFound,
        x509.InvalidVersion,
        x509.UnsupportedGeneralNameType,
    ):
        raise QuoteError(check, f"{what} is malformed") from None


def verified_chain(
    pem: bytes, roles: Roles, roots: Collection[bytes], check: Check
) -> list[Certified]:
    """A chain from its leaf to one of `roots`, which are given by their SHA-256."""
    with reading(check, "the certificate chain"):
        given = [block + _END for block in pem.split(_END)[:-1]]
        require(len(given) == len(roles), check, f"the chain must have {len(roles)} certificates")
        require(len(pem) <= _LONGEST_CHAIN, check, "the chain is too long")
        chain: list[Certified] = []
        for block, names in zip(given[::-1], roles[::-1], strict=True):
            certify = certified_pck if PCK in names else certified_issuer
            if not (certified := certify(block.strip(), names, chain[0] if chain else None)):
                raise QuoteError(check, f"the chain has no {names[0]} where it should")
            if certified.root not in roots:
                trusted = " or ".join(one.hex() + " (Intel)" * (one == INTEL_ROOT) for one in roots)
                problem = f"its root is {certified.root.hex()}, but only {trusted} is trusted"
                raise QuoteError(check, problem)
            chain.insert(0, certified)
        return chain


def _certified(pem: bytes, names: tuple[str, ...], issuer: Certified | None) -> Certified | None:
    """None if it has another role. A root is pinned whole, so its own signature adds nothing."""
    certificate = x509.load_pem_x509_certificate(pem)
    if issuer:
        certificate.verify_directly_issued_by(issuer.certificate)
    name = common_name(certificate.subject)
    is_ca = certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    if not name.endswith(names) or is_ca != name.endswith("CA"):
        return None
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise ValueError("not a P-256 key")
    root = issuer.root if issuer else certificate.fingerprint(hashes.SHA256())
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return Certified(name, start, end, certificate, key, root)


# Apart, so that a crowd of machines does not push out the few issuers.
certified_pck, certified_issuer = lru_cache(1024)(_certified), lru_cache(64)(_certified)


@lru_cache(64)
def verified_crl(der: bytes, issuer: Certified, name: str) -> Crl:
    with reading(Check.CRL, f"the {name}"):
        crl = x509.load_der_x509_crl(der)
        named = crl.issuer == issuer.certificate.subject
        require(named, Check.CRL, f"the {name} was not issued by the {issuer.name}")
        issuer.key.verify(crl.signature, crl.tbs_certlist_bytes, _ECDSA)
        crl.extensions.get_extension_for_oid(x509.CRLNumber.oid)
        crl.extensions.get_extension_for_oid(x509.AuthorityKeyIdentifier.oid)
        if not crl.next_update_utc:
            raise ValueError("it never expires")
        return Crl(name, crl.last_update_utc, crl.next_update_utc, crl)


def verify_raw_signature(key: ec.EllipticCurvePublicKey, signature: bytes, data: bytes) -> None:
    """ECDSA with SHA-256, as 32 bytes of r and 32 of s."""
    if len(signature) != 64:
        raise InvalidSignature
    der = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    key.verify(der, data, _ECDSA)


def common_name(name: x509.Name) -> str:
    names = name.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def ca_kind(name: str) -> str:
    """As the collateral API calls the two PCK CAs."""
    return "platform" if name.endswith(PLATFORM_CA) else "processor"


def iso(time: datetime) -> str:
    return time.isoformat(timespec="seconds").replace("+00:00", "Z")
