"""A simulated processor with its quoting enclave."""

import hashlib
import struct
from dataclasses import dataclass, replace

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom_attestation.dcap.quote import (
    BODIES,
    ECDSA_P256,
    HEADER,
    INTEL_QE_VENDOR,
    PCK_CHAIN,
    QE_REPORT_DATA,
    SGX,
    TDX,
    Report,
    TdReport,
)

PCE_SVN = 13
COMPONENTS = (2,) * 16
QUOTING_ENCLAVE = Report(
    cpu_svn=bytes(COMPONENTS),
    misc_select=0,
    attributes=b"\x15".ljust(16, b"\0"),  # initialised, 64-bit, with the provisioning key
    mrenclave=hashlib.sha256(b"simulated quoting enclave").digest(),
    mrsigner=hashlib.sha256(b"simulated quoting enclave's signer").digest(),
    product_id=1,
    svn=8,
    report_data=bytes(64),
)

_AUTH_DATA = bytes(range(32))


@dataclass(frozen=True)
class Processor:
    pck_key: ec.EllipticCurvePrivateKey
    pck_chain: bytes
    quoting_enclave: Report = QUOTING_ENCLAVE

    def quote(self, report: Report | TdReport, version: int = 3) -> bytes:
        key = ec.generate_private_key(ec.SECP256R1())
        point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        binding = hashlib.sha256(point + _AUTH_DATA).digest()
        qe_report = replace(self.quoting_enclave, report_data=binding).encode()
        tee, body = SGX if isinstance(report, Report) else TDX, report.encode()
        svns = self.quoting_enclave.svn, PCE_SVN
        signed = HEADER.pack(version, ECDSA_P256, tee, *svns, INTEL_QE_VENDOR)
        if version == 5:
            body_type = next(kind for kind in BODIES if BODIES[kind] == (tee, len(body)))
            signed += struct.pack("<HI", body_type, len(body))
        signed += body
        chain = self.pck_chain + b"\0"
        certification = qe_report + sign_raw(self.pck_key, qe_report)
        certification += struct.pack("<H", len(_AUTH_DATA)) + _AUTH_DATA
        certification += struct.pack("<HI", PCK_CHAIN, len(chain)) + chain
        if version > 3:
            certification = struct.pack("<HI", QE_REPORT_DATA, len(certification)) + certification
        proof = sign_raw(key, signed) + point + certification
        return signed + struct.pack("<I", len(proof)) + proof


def sign_raw(key: ec.EllipticCurvePrivateKey, data: bytes) -> bytes:
    r, s = utils.decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA256())))
    return r.to_bytes(32) + s.to_bytes(32)
