"""The simulated vendor: it certifies processors, and issues CRLs, TCB info and QE identity."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.dcap.pck import Platform, write_platform
from strongroom_attestation.simulation.processor import (
    COMPONENTS,
    PCE_SVN,
    QUOTING_ENCLAVE,
    Processor,
    sign_raw,
)
from strongroom_proto.pem import pem

FMSPC = b"SIMSGX"
PCE_ID = bytes(2)
COLLATERAL_LIFE = timedelta(days=30)  # as Intel's
CERTIFICATE_LIFE = timedelta(days=365)

_ROOT_LIFE = timedelta(days=365 * 50)
_BACKDATE = timedelta(hours=1)


@dataclass(frozen=True)
class Signer:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def issue(
        cls,
        role: str,
        issuer: "Signer | None",
        now: datetime,
        *extra: x509.ExtensionType,
        key: ec.EllipticCurvePrivateKey | None = None,
    ) -> "Signer":
        key = key or ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Simulated {role}")])
        issuer_key = issuer.key if issuer else key
        ca = role.endswith("CA")
        builder = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(issuer.certificate.subject if issuer else name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _BACKDATE)
            .not_valid_after(now + (CERTIFICATE_LIFE if issuer else _ROOT_LIFE))
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(_key_usage(ca), critical=True)
        )
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        for extension in (identifier, _issued_by(issuer_key), *extra):
            builder = builder.add_extension(extension, critical=False)
        return cls(key, builder.sign(issuer_key, hashes.SHA256()))

    def crl(self, now: datetime, revoked: Iterable[x509.Certificate] = ()) -> str:
        builder = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(self.certificate.subject)
            .last_update(now - _BACKDATE)
            .next_update(now + COLLATERAL_LIFE)
            .add_extension(x509.CRLNumber(int(now.timestamp())), critical=False)
            .add_extension(_issued_by(self.key), critical=False)
        )
        for certificate in revoked:
            entry = x509.RevokedCertificateBuilder(certificate.serial_number, now)
            builder = builder.add_revoked_certificate(entry.build())
        crl = builder.sign(self.key, hashes.SHA256())
        return crl.public_bytes(serialization.Encoding.DER).hex()


@dataclass(frozen=True)
class Vendor:
    root: Signer
    ca: Signer
    tcb_signer: Signer

    @classmethod
    def under(cls, root: Signer, ca_key: ec.EllipticCurvePrivateKey, now: datetime) -> "Vendor":
        """The CA keeps its key when renewed, so that its new CRL covers earlier processors."""
        ca = Signer.issue(pki.PROCESSOR_CA, root, now, key=ca_key)
        return cls(root, ca, Signer.issue(pki.TCB_SIGNER, root, now))

    def processor(
        self, ppid: bytes, now: datetime, components: tuple[int, ...] = COMPONENTS
    ) -> Processor:
        platform = write_platform(Platform(ppid, components, PCE_SVN, PCE_ID, FMSPC))
        pck = Signer.issue(pki.PCK, self.ca, now, platform)
        return Processor(pck.key, chain_of(pck, self.ca, self.root).encode())

    def collateral(self, now: datetime) -> Collateral:
        signer_chain = chain_of(self.tcb_signer, self.root)
        tcb_info, qe_identity = _compact(_tcb_info(now)), _compact(_qe_identity(now))
        return Collateral(
            root_ca_crl=self.root.crl(now),
            pck_crl=self.ca.crl(now),
            pck_crl_issuer_chain=chain_of(self.ca, self.root),
            tcb_info=tcb_info,
            tcb_info_signature=sign_raw(self.tcb_signer.key, tcb_info.encode()).hex(),
            tcb_info_issuer_chain=signer_chain,
            qe_identity=qe_identity,
            qe_identity_signature=sign_raw(self.tcb_signer.key, qe_identity.encode()).hex(),
            qe_identity_issuer_chain=signer_chain,
        )


def chain_of(*signers: Signer) -> str:
    return "".join(pem(signer.certificate) for signer in signers)


def _tcb_info(now: datetime) -> dict[str, Any]:
    def tcb(components: tuple[int, ...]) -> dict[str, Any]:
        return {"sgxtcbcomponents": [{"svn": svn} for svn in components], "pcesvn": PCE_SVN}

    return _issued("SGX", 3, now, tcb(COMPONENTS), tcb((1,) * 16)) | {
        "fmspc": FMSPC.hex().upper(),
        "pceId": PCE_ID.hex(),
        "tcbType": 0,
    }


def _qe_identity(now: datetime) -> dict[str, Any]:
    return _issued("QE", 2, now, {"isvsvn": QUOTING_ENCLAVE.svn}, {"isvsvn": 1}) | {
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": "11".ljust(32, "0"),
        "attributesMask": "FBFFFFFFFFFFFFFF".ljust(32, "0"),
        "mrsigner": QUOTING_ENCLAVE.mrsigner.hex().upper(),
        "isvprodid": QUOTING_ENCLAVE.product_id,
    }


def _issued(name: str, version: int, now: datetime, new: object, old: object) -> dict[str, Any]:
    """A document with two levels, so that an out-of-date platform can be simulated too."""
    issued = pki.iso(now - _BACKDATE)
    advisories = [f"SIMULATED-SA-{name}"]
    return {
        "id": name,
        "version": version,
        "issueDate": issued,
        "nextUpdate": pki.iso(now + COLLATERAL_LIFE),
        "tcbEvaluationDataNumber": 1,
        "tcbLevels": [
            {"tcb": new, "tcbDate": issued, "tcbStatus": "UpToDate"},
            {"tcb": old, "tcbDate": issued, "tcbStatus": "OutOfDate", "advisoryIDs": advisories},
        ],
    }


def _issued_by(key: ec.EllipticCurvePrivateKey) -> x509.AuthorityKeyIdentifier:
    return x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())


def _key_usage(ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        content_commitment=not ca,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )


def _compact(document: dict[str, Any]) -> str:
    return json.dumps(document, separators=(",", ":"))
