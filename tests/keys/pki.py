"""A company's CA."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from strongroom_proto.pem import key_pem, new_key, pem

HOUR = timedelta(hours=1)
_crl_numbers = itertools.count(1)
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)
_NAMES = {"uri": x509.UniformResourceIdentifier, "dns": x509.DNSName, "email": x509.RFC822Name}


@dataclass
class Issued:
    key: object
    certificate: x509.Certificate
    chain: str  # itself and any intermediates

    @property
    def pem(self):
        return pem(self.certificate)

    def intermediate(self, subject, **options):
        return issue(self, subject, ca=True, **{"uses": ["key_cert_sign", "crl_sign"]} | options)

    def leaf(self, *names, subject="", **options):
        usual = {"uses": ["digital_signature"], "purposes": [ExtendedKeyUsageOID.CLIENT_AUTH]}
        return issue(self, subject, names, **usual | options)

    def crl(
        self,
        *revoked,
        life=HOUR,
        encoding=Encoding.PEM,
        delta=False,
        number=None,
        age=2 * HOUR,
        more=(),
    ):
        """Each has a higher number than the last, unless it is given one. 0 is none at all."""
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, now - age, now + life
        )
        if number := next(_crl_numbers) if number is None else number:
            more = [x509.CRLNumber(number), *more]
        for extension in more:
            builder = builder.add_extension(extension, critical=False)
        if delta:
            builder = builder.add_extension(x509.DeltaCRLIndicator(1), critical=True)
        for it in revoked:
            entry = x509.RevokedCertificateBuilder(it.certificate.serial_number, now - 2 * HOUR)
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(self.key, hashes.SHA256()).public_bytes(encoding)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "cert.pem").write_text(self.chain)
        (folder / "key.pem").write_text(key_pem(self.key))
        return "--cert", folder / "cert.pem", "--key", folder / "key.pem"


def root(subject, **options):
    return issue(None, subject, ca=True, **{"uses": ["key_cert_sign", "crl_sign"]} | options)


def issue(by, subject, names=(), *, ca=False, key=None, life=HOUR, uses=(), purposes=(), more=()):
    key, now = key or new_key(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(subject)
    signer, issuer = (by.key, by.certificate.subject) if by else (key, name)
    extensions = [
        (x509.BasicConstraints(ca, None), True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
        *more,
    ]
    if uses:
        extensions.append((x509.KeyUsage(*(it in uses for it in _USES)), True))
    if purposes:
        extensions.append((x509.ExtendedKeyUsage(purposes), False))
    if names:
        typed = [
            _NAMES["uri" if ":" in it else "email" if "@" in it else "dns"](it) for it in names
        ]
        extensions.append((x509.SubjectAlternativeName(typed), not subject))
    builder = x509.CertificateBuilder(
        issuer, name, key.public_key(), x509.random_serial_number(), now - 2 * HOUR, now + life
    )
    for extension, critical in extensions:
        builder = builder.add_extension(extension, critical)
    certificate = builder.sign(signer, hashes.SHA256())
    return Issued(key, certificate, pem(certificate) + by.chain if by else "")
