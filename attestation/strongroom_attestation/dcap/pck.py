"""The SGX extension of a PCK certificate, in which Intel says what the platform is."""

from dataclasses import dataclass
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat import asn1

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.errors import Check
from strongroom_attestation.dcap.quote import Quote

SGX_EXTENSION = x509.ObjectIdentifier("1.2.840.113741.1.13.1")

_PREFIX = SGX_EXTENSION.dotted_string
_ARCS = ["1", "2", "3", "4", *(f"2.{number}" for number in range(1, 18))]
_OIDS = [x509.ObjectIdentifier(f"{_PREFIX}.{arc}") for arc in _ARCS]
_STANDARD_SGX = b"\x0a\x01\x00"  # ENUMERATED 0


@dataclass(frozen=True)
class Platform:
    ppid: bytes
    components: tuple[int, ...]  # sixteen SVNs
    pce_svn: int
    pce_id: bytes
    fmspc: bytes
    ca: str = "processor"  # or "platform"


@asn1.sequence
class _Svn:
    oid: x509.ObjectIdentifier
    value: int | bytes


@asn1.sequence
class _Tcb:
    oid: x509.ObjectIdentifier
    svns: list[_Svn]


@asn1.sequence
class _Octets:
    oid: x509.ObjectIdentifier
    value: bytes


@lru_cache(1024)
def read_platform(certificate: x509.Certificate, ca_name: str) -> Platform:
    """Intel's profile fixes the order of the entries. What follows the FMSPC is not needed."""
    with pki.reading(Check.CHAIN, "the PCK certificate's SGX extension"):
        extension = certificate.extensions.get_extension_for_oid(SGX_EXTENSION).value
        entries = asn1.decode_der(list[asn1.TLV], extension.public_bytes())
        ppid, pce_id, fmspc = (entries[place].parse(_Octets) for place in (0, 2, 3))
        listed = (tcb := entries[1].parse(_Tcb)).svns[:17]
        svns = [svn.value for svn in listed if isinstance(svn.value, int)]
        if [ppid.oid, tcb.oid, pce_id.oid, fmspc.oid, *(svn.oid for svn in listed)] != _OIDS:
            raise ValueError("an entry is out of place")
        ca = pki.ca_kind(ca_name)
        return Platform(ppid.value, tuple(svns[:16]), svns[16], pce_id.value, fmspc.value, ca)


def claimed_platform(quote: Quote) -> Platform:
    """From a certificate that nobody has verified."""
    with pki.reading(Check.CHAIN, "the certificate chain"):
        leaf = x509.load_pem_x509_certificate(quote.pck_chain())
        return read_platform(leaf, pki.common_name(leaf.issuer))


def write_platform(platform: Platform) -> x509.UnrecognizedExtension:
    svns: list[int | bytes] = [*platform.components, platform.pce_svn, bytes(platform.components)]
    tcb = (_entry(f"2.{arc}", asn1.encode_der(svn)) for arc, svn in enumerate(svns, 1))
    entries = (
        _entry("1", asn1.encode_der(platform.ppid)),
        _entry("2", der_sequence(b"".join(tcb))),
        _entry("3", asn1.encode_der(platform.pce_id)),
        _entry("4", asn1.encode_der(platform.fmspc)),
        _entry("5", _STANDARD_SGX),
    )
    return x509.UnrecognizedExtension(SGX_EXTENSION, der_sequence(b"".join(entries)))


def _entry(arc: str, value: bytes) -> bytes:
    return der_sequence(asn1.encode_der(x509.ObjectIdentifier(f"{_PREFIX}.{arc}")) + value)


def der_sequence(contents: bytes) -> bytes:
    """A SEQUENCE is framed as an OCTET STRING is, under another tag."""
    return b"\x30" + asn1.encode_der(contents)[1:]
