"""Makes a broker's state folder: all of it, or none."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap import pki
from strongroom_attestation.policy.grants import FIRST_OPERATOR_POLICY
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.simulation.vendor import Signer
from strongroom_host.blobs import Blobs, sync
from strongroom_host.broker.app import default_base
from strongroom_host.broker.app.installation import Installation, open_installation
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records import Constants
from strongroom_host.broker.core.transaction import BROKER, Process, Transaction, new_id
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.broker.keys.keyring import first_keyring
from strongroom_host.broker.keys.private_keys import first_batch
from strongroom_host.broker.keys.signing_keys import keep_private_key
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.documents import validate
from strongroom_host.image.base import Base
from strongroom_host.image.store import copy_base
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import key_bytes, new_key, pem
from strongroom_proto.private import write_private
from strongroom_proto.transport import Credentials
from strongroom_proto.v1.access_pb2 import ROLE_WORKER


def initialise(
    folder: Path,
    make_base: Callable[[Path], str],
    *,
    simulation: bool,
    first_identity: str,
    **options: object,
) -> Credentials:
    """Returns the credentials of a first identity that has every human role.

    `make_base` is given the folder for images, puts a base there and returns its digest. `options`
    are its settings.
    """
    chosen = validate(Settings, options, "the options")
    if folder.exists():
        raise StrongroomError(
            Code.ALREADY_EXISTS,
            f"There is already a broker in {folder}.",
            "Start it with `strongroom serve`, or set STRONGROOM_HOME to another folder.",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".init-") as temporary:
        draft = Path(temporary, "broker")
        draft.mkdir(mode=0o700)
        with ThreadPoolExecutor(1) as meanwhile:
            making = meanwhile.submit(_create_keys, draft, simulation, chosen)
            base = make_base(draft / stores.IMAGES)
            making.result()
        document = chosen.model_dump() | {"bases": [base]}
        write_private(draft / NAME, tomli_w.dumps(document).encode())
        with open_installation(draft) as opened:
            credentials = opened.run(_begin_the_log, opened, base, first_identity)
        sync(draft)
        draft.rename(folder)
    sync(folder.parent)
    return credentials


def list_base(folder: Path, digest: str, source: Blobs) -> None:
    """Makes a base the default, and keeps it so. This takes the broker's files, as no RPC may."""
    chosen = Settings.load(folder)
    shared = chosen.database and chosen.s3 and stores.open_shared(chosen.database, chosen.s3)
    images, _ = stores.blobs_in(folder, shared[1] if shared else None)
    with images.locked():
        copy_base(digest, source.read, images)
        images.share({digest, *Base.load(images, digest).layer.files.values()})
        images.pin(digest)
    bases = list(dict.fromkeys([digest, *default_base.listed_in(folder)]))
    _change_settings(folder, bases=bases, follow_upgrades=False)


def follow_upgrades(folder: Path) -> None:
    """Undoes `list_base`'s choice of a default. The bases stay listed."""
    _change_settings(folder, follow_upgrades=True)


def _change_settings(folder: Path, **changes: object) -> None:
    document = Settings.load(folder).model_dump() | changes
    write_private(folder / NAME, tomli_w.dumps(document).encode())


def _create_keys(folder: Path, simulation: bool, settings: Settings) -> None:
    now, image_key = datetime.now(UTC), sigstruct.generate_key()
    authority = CertificateAuthority.create(now)
    keys = {
        "ca": (key_bytes(authority.key), pem(authority.certificate)),
        "channel": (key_bytes(Ed25519PrivateKey.generate()), ""),
        "log": (key_bytes(Ed25519PrivateKey.generate()), ""),
        "image": (key_bytes(image_key), ""),
        "token": (key_bytes(new_key()), ""),
        "commitment": (os.urandom(32), ""),
    }
    root = pki.INTEL_ROOT
    if simulation:
        signer = Signer.issue(pki.ROOT_CA, None, now)
        root = signer.certificate.fingerprint(hashes.SHA256())
        keys["simulated root"] = key_bytes(signer.key), pem(signer.certificate)
        keys["simulated ca"] = key_bytes(new_key()), ""

    def keep(tx: Transaction) -> None:
        own_signer = sigstruct.signer_of(image_key).hex()
        tx.put(Constants(root, new_id("strongroom/log"), new_id("id"), own_signer))
        for name, (secret, certificate) in keys.items():
            keep_private_key(tx, name, secret, certificate)

    with closing(Sqlite(folder / stores.DATABASE)) as database, database.begin() as link:
        schema.create(link.connection)
        keyring = first_keyring(folder, settings.custody, link.connection)
        (batch := first_batch(link, keyring, Process(settings))).run(BROKER, keep)
        batch.close()


def _begin_the_log(
    tx: StoreTransaction, opened: Installation, base: str, first_identity: str
) -> Credentials:
    keys = opened.keys
    public = {"log_key": str(keys.committed.log_key), "broker_key": keys.broker_key.hex()}
    tx.log("broker.created", root=tx.constants.root.hex(), base=base, **public)
    default_base.record_first(tx, base, opened.bases[base])
    policies.store(tx, OPERATOR, FIRST_OPERATOR_POLICY)
    identities.create(tx, "embedded-worker", [ROLE_WORKER], tx.constants.embedded_worker)
    first = identities.create(tx, first_identity, identities.HUMAN_ROLES, new_id("id"))
    return certificates.local_credentials(tx, keys, first.id)
