"""The broker's CA. A certificate only points to an identity: roles are in the authority."""

import ipaddress
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from strongroom_host.broker.core.catalog.identities import CERTIFICATE_LIFE
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import BROKER_ID, broker_in, new_key

_CA_LIFE = timedelta(days=365 * 20)
_CLOCK_SKEW = timedelta(minutes=10)


@dataclass(frozen=True)
class CertificateAuthority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, now: datetime) -> "CertificateAuthority":
        key, name = new_key(), _ca_name(secrets.token_hex(10), 1)
        return cls(key, _certify_ca(name, key.public_key(), name, key, now))

    def successor(
        self, version: int, now: datetime
    ) -> tuple["CertificateAuthority", x509.Certificate]:
        """A new CA, and a certificate for it from this one, for clients that have pinned this."""
        key, own = new_key(), self.certificate.subject
        name = _ca_name(broker_in(own), version)
        new = CertificateAuthority(key, _certify_ca(name, key.public_key(), name, key, now))
        return new, _certify_ca(name, key.public_key(), own, self.key, now)

    def for_client(
        self, identity_id: str, key: ec.EllipticCurvePublicKey, now: datetime, life: timedelta
    ) -> x509.Certificate:
        # The URI also stops a TLS client from ever taking the common name for a host name.
        name = x509.UniformResourceIdentifier(f"strongroom:{identity_id}")
        builder = _builder(_name(identity_id), key, now, life)
        return self._sign(builder, ExtendedKeyUsageOID.CLIENT_AUTH, [name])

    def for_server(
        self, hosts: list[str], key: ec.EllipticCurvePublicKey, now: datetime
    ) -> x509.Certificate:
        builder = _builder(_name("Strongroom broker"), key, now, CERTIFICATE_LIFE)
        return self._sign(builder, ExtendedKeyUsageOID.SERVER_AUTH, [*map(_host, hosts)])

    def _sign(
        self,
        builder: x509.CertificateBuilder,
        use: x509.ObjectIdentifier,
        names: list[x509.GeneralName],
    ) -> x509.Certificate:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            builder.issuer_name(self.certificate.subject)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
        )


def requested_key(csr: str) -> ec.EllipticCurvePublicKey:
    """The key of a certificate request, once its sender has shown that it holds it."""
    try:
        request = x509.load_pem_x509_csr(csr.encode())
        key = request.public_key()
        signed = request.is_signature_valid
        if signed and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise StrongroomError(
        Code.INVALID_ARGUMENT,
        "The CSR is not a signed PEM request for P-256.",
        "Make the CSR with a P-256 (prime256v1) key.",
    )


def _certify_ca(
    name: x509.Name,
    key: ec.EllipticCurvePublicKey,
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    now: datetime,
) -> x509.Certificate:
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        _builder(name, key, now, _CA_LIFE)
        .issuer_name(issuer)
        .add_extension(x509.BasicConstraints(True, None), critical=True)  # successors go below it
        .add_extension(signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA256())
    )


def _ca_name(broker: str, version: int) -> x509.Name:
    return x509.Name(
        [x509.NameAttribute(BROKER_ID, broker), *_name(f"Strongroom broker CA {version}")]
    )


def _builder(
    name: x509.Name, key: ec.EllipticCurvePublicKey, now: datetime, life: timedelta
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        subject_name=name,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + life,
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
