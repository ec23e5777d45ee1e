"""Issues certificates and invitations, under the broker's CA of the day."""

from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import identities, sso_identities
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.keys.ca import requested_key
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.keys.signing_keys import CA
from strongroom_host.broker.settings.sso import SignedToken
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import pem, sso
from strongroom_proto.errors import StrongroomError
from strongroom_proto.transport import Credentials
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_OWNER


def invite(
    tx: StoreTransaction, keys: Keys, identity: Identity, life: timedelta | None = None
) -> str:
    """The token holds a certificate of its own, so that even enrolment is by mTLS."""
    key = pem.new_key()
    certificate = _certify(tx, keys, identity.id, key.public_key(), life, invitation=True)
    invitation = pb.Invitation(
        address=tx.settings.public_address,
        name=identity.name,
        ca_certificate=keys.signing(tx).authority.certificate.public_bytes(Encoding.DER),
        certificate=certificate.public_bytes(Encoding.DER),
        private_key=pem.key_bytes(key),
        sealed=bool(tx.settings.sealed),
        needs_trust=bool(tx.settings.sealed) and ROLE_OWNER in identity.roles,
    )
    return pem.write_token(invitation)


def local_credentials(
    tx: StoreTransaction, keys: Keys, identity_id: str, alone: bool = True
) -> Credentials:
    """For a process on the broker's own machine. If `alone`, using them ends all earlier ones."""
    key = pem.new_key()
    certificate = pem.pem(_certify(tx, keys, identity_id, key.public_key(), supersedes=alone))
    return Credentials(tx.settings.local_address, ca_pem(tx, keys), certificate, pem.key_pem(key))


def for_key(tx: StoreTransaction, keys: Keys, identity_id: str, key: EllipticCurvePublicKey) -> str:
    return pem.pem(_certify(tx, keys, identity_id, key))


def create_identity(
    tx: StoreTransaction, keys: Keys, request: pb.CreateIdentityRequest
) -> pb.CreateIdentityResponse:
    identity, life = identities.create_identity(tx, request)
    return pb.CreateIdentityResponse(
        identity=identities.describe(tx, identity.id), token=invite(tx, keys, identity, life)
    )


def accept_invitation(
    tx: StoreTransaction, keys: Keys, request: pb.AcceptInvitationRequest
) -> pb.AcceptInvitationResponse:
    key = requested_key(request.csr)
    certificate = pem.pem(_certify(tx, keys, own := identities.spend_invitation(tx), key))
    return pb.AcceptInvitationResponse(
        identity=identities.describe(tx, own),
        certificate=certificate,
        ca_certificate=ca_pem(tx, keys),
    )


def renew_certificate(
    tx: StoreTransaction, keys: Keys, request: pb.RenewCertificateRequest
) -> pb.RenewCertificateResponse:
    key = requested_key(request.csr)
    life = identities.life_of_a_certificate(tx, tx.actor.id, invitation=False)
    identities.authenticate(tx, tx.actor.certificate)
    certificate = _certify(tx, keys, tx.actor.id, key, life, supersedes=not request.keep_old)
    return pb.RenewCertificateResponse(
        identity=identities.describe(tx, tx.actor.id),
        certificate=pem.pem(certificate),
        ca_certificate=ca_pem(tx, keys),
    )


def sign_in(
    tx: StoreTransaction, keys: Keys, token: SignedToken, key: EllipticCurvePublicKey
) -> pb.SignInResponse | StrongroomError:
    admitted = sso_identities.sign_in(tx, token, sso.nonce_for(key))
    if isinstance(admitted, StrongroomError):
        return admitted
    signing, own = keys.signing(tx), admitted.identity_id
    issued = signing.authority.for_client(own, key, tx.now, admitted.life)
    # Without its key's fingerprint: others name this identity by its subject.
    facts = pem.fingerprint(text := pem.pem(issued)), own, issued.not_valid_after_utc
    identities.record_certificate(tx, Certificate(*facts, len(signing.past[CA])))
    return pb.SignInResponse(
        identity=identities.describe(tx, own), certificate=text, ca_certificate=ca_pem(tx, keys)
    )


def ca_pem(tx: StoreTransaction, keys: Keys) -> str:
    return pem.pem(keys.signing(tx).authority.certificate)


def _certify(
    tx: StoreTransaction,
    keys: Keys,
    identity_id: str,
    key: EllipticCurvePublicKey,
    life: timedelta | None = None,
    *,
    invitation: bool = False,
    supersedes: bool = False,
) -> x509.Certificate:
    usual = identities.life_of_a_certificate(tx, identity_id, invitation=invitation)
    signing = keys.signing(tx)
    issued = signing.authority.for_client(identity_id, key, tx.now, life or usual)
    facts = pem.fingerprint(text := pem.pem(issued)), identity_id, issued.not_valid_after_utc
    record = Certificate(
        *facts, len(signing.past[CA]), invitation, supersedes, pem.key_fingerprint(text)
    )
    identities.record_certificate(tx, record)
    return issued
