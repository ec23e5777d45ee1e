"""Whether one company's CA vouches for a certificate, and for what subjects. It does no I/O.

1. RFC 5280's path validation leads from the certificate to one of the company's roots.
2. If the company's file has intermediates, the path passes through one of the lowest.
3. The certificate is an end entity's, for a TLS client, with a key that can sign here.
4. If it has a SPIFFE id, it is a valid X509-SVID.
5. If the company has CRLs, its issuer's is there and current, and none revokes part of the path.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, TypeVar

from cryptography import x509
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID
from cryptography.x509.verification import Criticality, ExtensionPolicy

from strongroom_host.broker.settings.company import SPIFFE_ID
from strongroom_proto.pem import CLIENT_KEYS, is_client_key

MAX_SUBJECT = 2048  # as for a SPIFFE id

_Extension = TypeVar("_Extension", bound=x509.ExtensionType)
_FOR_CLIENTS = {ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE}
# The library's defaults are the public web's, which few private CAs follow. It always checks
# signatures, dates, the CA flag, path lengths, name constraints and unknown critical extensions.
# As in RFC 5280 by default, any certificate policy will do, even if that extension is critical.
_LEAF_POLICY = ExtensionPolicy.permit_all().may_be_present(
    x509.CertificatePolicies, Criticality.AGNOSTIC, None
)
_CA_POLICY = (
    _LEAF_POLICY.require_present(x509.BasicConstraints, Criticality.AGNOSTIC, None)
    .may_be_present(x509.KeyUsage, Criticality.AGNOSTIC, None)
    .may_be_present(x509.ExtendedKeyUsage, Criticality.AGNOSTIC, None)
)


class UnfitError(Exception):
    """The company's CA issued it, and it is refused. The text follows "The certificate"."""


@dataclass(frozen=True)
class Vouched:
    subjects: dict[str, list[str]]  # by the kinds that rules have
    until: datetime  # when a certificate of the path, or a CRL, runs out
    path: tuple[x509.Certificate, ...]


class CompanyCa:
    def __init__(
        self,
        certificates: Sequence[x509.Certificate],
        crls: Sequence[x509.CertificateRevocationList],
        on_signed: Callable[[x509.Certificate, x509.CertificateRevocationList], object] = (
            lambda ca, crl: None
        ),
    ) -> None:
        """Raises ValueError. `on_signed` is told of each CRL once its CA is known."""
        self._on_signed = on_signed
        self._signed: dict[x509.Certificate, list[x509.CertificateRevocationList]] = {}
        self.certificates, self._crls = certificates, crls
        self.keys = [certificate.public_key() for certificate in certificates]
        self.roots = [*filter(_is_root, certificates)]
        # Two companies may share a root, so a CA above a listed intermediate speaks for nobody.
        below = [certificate for certificate in certificates if certificate not in self.roots]
        self.issuers = [
            ca
            for ca in certificates
            if not any(other.issuer == ca.subject for other in below if other != ca)
        ]
        if not all(map(_is_ca, certificates)):
            raise ValueError("it has a certificate that is not a CA's")
        if not self.roots:
            raise ValueError("it has no self-signed root, which TLS needs")
        if not self.issuers:
            raise ValueError("its intermediates name each other as their issuers")
        if any(extension.critical for crl in crls for extension in crl.extensions):
            raise ValueError("a CRL is a delta, or covers only some certificates")

    def vouch(
        self, leaf: x509.Certificate, sent: Sequence[x509.Certificate], now: datetime
    ) -> Vouched | None:
        """None if it is not this company's. Raises UnfitError."""
        policy = verification.PolicyBuilder().store(verification.Store(self.roots)).time(now)
        policy = policy.extension_policies(ca_policy=_CA_POLICY, ee_policy=_LEAF_POLICY)
        try:  # 1
            path = policy.build_client_verifier().verify(leaf, [*self.certificates, *sent]).chain
        except verification.VerificationError:
            return None
        if not any(issuer in self.issuers for issuer in path[1:]):  # 2
            return None
        _require_client(path)  # 3
        ends = [certificate.not_valid_after_utc for certificate in path]
        return Vouched(_subjects(leaf), min([*ends, *self._unrevoked(path, now)]), (*path,))  # 4, 5

    def crls_of(self, ca: x509.Certificate) -> list[x509.CertificateRevocationList]:
        """Of a CA in the company's file, or on a path that leads to it."""
        if ca not in self._signed:
            key: Any = ca.public_key()
            named = (crl for crl in self._crls if crl.issuer == ca.subject)
            if not (signed := [crl for crl in named if crl.is_signature_valid(key)]):
                return []
            for crl in signed:
                self._on_signed(ca, crl)
            self._signed[ca] = signed
        return self._signed[ca]

    def lists_as_revoked(self, leaf: x509.Certificate) -> bool:
        return any(
            crl.get_revoked_certificate_by_serial_number(leaf.serial_number) is not None
            for crl in self._crls
            if crl.issuer == leaf.issuer
        )

    def _unrevoked(self, path: list[x509.Certificate], now: datetime) -> list[datetime]:
        ends = []
        for subject, issuer in pairwise(path) if self._crls else ():
            if not (own := self.crls_of(issuer)):
                if subject == path[0]:
                    raise UnfitError("cannot be checked: the broker has no CRL from its issuer")
                continue
            crl = max(own, key=lambda crl: crl.last_update_utc)
            if crl.get_revoked_certificate_by_serial_number(subject.serial_number) is not None:
                raise UnfitError("has been revoked, or its CA has")
            if not crl.next_update_utc or crl.next_update_utc <= now:
                raise UnfitError("cannot be checked: the broker's CRL is out of date")
            ends.append(crl.next_update_utc)
        return ends


def _require_client(path: list[x509.Certificate]) -> None:
    leaf, usage = path[0], _extension(path[0], x509.KeyUsage)
    if _is_ca(leaf) or (usage and (usage.key_cert_sign or usage.crl_sign)):
        raise UnfitError("is a CA's")
    purposes = filter(
        None, (_extension(certificate, x509.ExtendedKeyUsage) for certificate in path)
    )
    if (usage and not usage.digital_signature) or any(map(_FOR_CLIENTS.isdisjoint, purposes)):
        raise UnfitError("is not for a TLS client")
    ca_usages = filter(None, (_extension(ca, x509.KeyUsage) for ca in path[1:]))
    if not all(ca_usage.key_cert_sign for ca_usage in ca_usages):
        raise UnfitError("is from a CA that may not sign certificates")
    if not is_client_key(leaf.public_key()):
        raise UnfitError(f"needs a key of {CLIENT_KEYS}")


def _subjects(leaf: x509.Certificate) -> dict[str, list[str]]:
    def values(kind: type[x509.GeneralName]) -> list[str]:
        names = _extension(leaf, x509.SubjectAlternativeName) or ()
        return [str(name.value) for name in names if isinstance(name, kind)]

    uris = values(x509.UniformResourceIdentifier)
    if any(uri.lower().startswith("spiffe:") for uri in uris):
        if len(uris) > 1 or not SPIFFE_ID.fullmatch(uris[0]):
            raise UnfitError("is not an X509-SVID, which has one URI: a SPIFFE id with a path")
        if not _extension(leaf, x509.KeyUsage):
            raise UnfitError("is not an X509-SVID, which states its key usage")
    subjects = {
        "uri": uris,
        "dns": [name.lower() for name in values(x509.DNSName)],
        "email": [address.lower() for address in values(x509.RFC822Name)],
        "subject": [leaf.subject.rfc4514_string()],
    }
    if any(len(value) > MAX_SUBJECT for values in subjects.values() for value in values):
        raise UnfitError(f"has a name of more than {MAX_SUBJECT} characters")
    return subjects


def _extension(certificate: x509.Certificate, kind: type[_Extension]) -> _Extension | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def _is_ca(certificate: x509.Certificate) -> bool:
    return bool((constraints := _extension(certificate, x509.BasicConstraints)) and constraints.ca)


def _is_root(certificate: x509.Certificate) -> bool:
    """Not by its signature, which proves nothing and in an old root is often by SHA-1."""
    own = _extension(certificate, x509.SubjectKeyIdentifier)
    signer = _extension(certificate, x509.AuthorityKeyIdentifier)
    by_another = own and signer and signer.key_identifier not in (None, own.digest)
    return certificate.subject == certificate.issuer and not by_another
