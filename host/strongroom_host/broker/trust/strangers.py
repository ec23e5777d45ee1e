"""Telling a certificate that some CA of ours once issued from one that anyone could have made.

TLS lets in the guest's certificate, and gRPC's also lets in whatever the guest's key has
signed. Such a caller is refused like any unknown one, but must not be able to fill the log.
"""

from contextlib import suppress

from cryptography import x509

from strongroom_proto.sso import GUEST_CERTIFICATE

_MAX_SENT = 8


def is_a_stranger(leaf_pem: bytes, sent_pem: bytes, roots_pem: str) -> bool:
    """By signatures alone. Whether the certificate is good has been decided already."""
    with suppress(Exception):  # a stranger chooses what the parser is given
        roots = x509.load_pem_x509_certificates(roots_pem.replace(GUEST_CERTIFICATE, "").encode())
        sent = x509.load_pem_x509_certificates(sent_pem)[:_MAX_SENT] if sent_pem else []
        path, cas = [x509.load_pem_x509_certificate(leaf_pem)], [*filter(_is_a_ca, sent)]
        for link in path:  # which grows
            if any(_has_issued(root, link) for root in roots):
                return False
            path += [ca for ca in cas if ca not in path and _has_issued(ca, link)]
    return True


def _is_a_ca(certificate: x509.Certificate) -> bool:
    with suppress(x509.ExtensionNotFound):
        return certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    return False


def _has_issued(ca: x509.Certificate, certificate: x509.Certificate) -> bool:
    with suppress(Exception):
        certificate.verify_directly_issued_by(ca)
        return True
    return False
