"""What tells an identity from any other of its name. Its own client computes it."""

from strongroom_proto.pem import fingerprint, key_fingerprint, subject_fingerprint
from strongroom_proto.transport import Credentials
from strongroom_proto.v1.identity_pb2 import Identity


def own_fingerprint(identity: Identity, credentials: Credentials, sealed: bool) -> str:
    """An ordinary broker may have a certificate from before it recorded their keys."""
    if identity.company:
        return subject_fingerprint(identity.company, identity.subject)
    return (key_fingerprint if sealed else fingerprint)(credentials.certificate)
