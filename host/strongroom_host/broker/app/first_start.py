"""What a new broker begins with: its keys, and the first entries of its log."""

import os

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap import pki
from strongroom_attestation.log.fold import Identity
from strongroom_attestation.policy.grants import FIRST_OPERATOR_POLICY
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker import clock
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.installation import Constants
from strongroom_host.broker.core.transaction import BROKER, Process, Transaction, new_id
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.broker.keys.keyring import Custodies, first_keyring
from strongroom_host.broker.keys.private_keys import Keys, first_batch
from strongroom_host.broker.keys.signing_keys import keep_private_key
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store.database import Link
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_proto.pem import key_bytes, new_key, pem
from strongroom_proto.v1.access_pb2 import ROLE_WORKER


def create_keys(
    link: Link, custodies: Custodies, settings: Settings, simulation: Simulation | None
) -> None:
    """In a database whose tables are empty."""
    image_key, authority = sigstruct.generate_key(), CertificateAuthority.create(clock.now())
    keys = {
        "ca": (key_bytes(authority.key), pem(authority.certificate)),
        "channel": (key_bytes(Ed25519PrivateKey.generate()), ""),
        "log": (key_bytes(Ed25519PrivateKey.generate()), ""),
        "image": (key_bytes(image_key), ""),
        "token": (key_bytes(new_key()), ""),
        "commitment": (os.urandom(32), ""),
    }
    if simulation:
        keys["simulated root"] = key_bytes(simulation.root.key), pem(simulation.root.certificate)
        keys["simulated ca"] = key_bytes(simulation.ca_key), ""

    def keep(tx: Transaction) -> None:
        root = simulation.fingerprint if simulation else pki.INTEL_ROOT
        own_signer = sigstruct.signer_of(image_key).hex()
        tx.put(Constants(root, new_id("strongroom/log"), new_id("id"), own_signer))
        for name, (secret, certificate) in keys.items():
            keep_private_key(tx, name, secret, certificate)

    keyring = first_keyring(custodies, link.connection)
    (batch := first_batch(link, keyring, Process(settings))).run(BROKER, keep)
    batch.close()


def begin_the_log(tx: Transaction, keys: Keys, first_identity: str) -> Identity:
    """Gives the first identity, which has every human role."""
    public = {"log_key": str(keys.committed.log_key), "broker_key": keys.broker_key.hex()}
    tx.log("broker.created", root=tx.constants.root.hex(), base=tx.settings.bases[0], **public)
    policies.store(tx, OPERATOR, FIRST_OPERATOR_POLICY)
    identities.create(tx, "embedded-worker", [ROLE_WORKER], tx.constants.embedded_worker)
    return identities.create(tx, first_identity, identities.HUMAN_ROLES, new_id("id"))
