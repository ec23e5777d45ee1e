"""Records of the broker itself: its keys, its log, its cluster and its restores."""

from datetime import datetime

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.log import merkle
from strongroom_attestation.log.authority import Record, Value
from strongroom_host.broker.core.records import Place


class Constants(Record, frozen=True):
    """Fixed at `init`."""

    KEY = ()

    root: bytes  # the only attestation root that the broker trusts
    origin: str  # the name of the log
    embedded_worker: str
    image_signer: str  # the MRSIGNER of the broker's own image key

    @property
    def simulated(self) -> bool:
        return self.root != INTEL_ROOT


class Tail(Record, frozen=True):
    """The part of the log's Merkle tree that is needed to append to it and compute its root."""

    KEY = ()

    size: int = 0
    leaf: bytes = b""
    subtrees: tuple[bytes, ...] = ()  # hashes of the complete subtrees, from left to right

    @property
    def root(self) -> bytes:
        return merkle.joined(self.subtrees)


class Writer(Record, frozen=True):
    """One opening of the store.

    Its batches up to `last_batch` have committed, and no later ones.
    """

    id: str
    last_batch: int


class Serial(Record, frozen=True):
    """A named counter, with the last number that it gave out."""

    id: str
    last: int


class Rotation(Value, frozen=True):
    old: str  # a verifier key, a CA's certificate or a JWK
    proof: str  # the old key's endorsement of the new: a succession in base64, or a certificate
    time: datetime
    retired: bool = False  # only for a CA


class PrivateKey(Record, frozen=True):
    id: str
    nonce: str
    certificate: str = ""
    past: tuple[Rotation, ...] = ()  # oldest first

    @property
    def place(self) -> Place:
        return "key", self.id, self.nonce


class MasterKeys(Record, frozen=True):
    """The SHA-256 of the rows of `master_keys`, which are read before anything can be checked."""

    KEY = ()

    digest: str


class JournalKeys(Record, frozen=True):
    """The journal's keys are derived from master keys, and have their versions."""

    KEY = ()

    current: int  # the version that seals, starting with the batch that sets it
    oldest: int  # the oldest version that an archived record may be sealed under


class OwnBase(Record, frozen=True):
    """A base that a broker made, and the installation that it was made from."""

    KEY = ("seq",)

    seq: int
    digest: str
    has_gramine: bool | None = None
    release_key: str = ""
    system_key: str = ""


class ClusterMember(Record, frozen=True):
    """A broker process that is serving in the cluster."""

    INDEXES = ("public_key",)

    id: str
    seq: int
    address: str
    public_key: str  # the SHA-256 of the key with which it calls other members


class FirstCertificate(Record, frozen=True):
    """The certificate of a sealed broker's first admin, and its CA, both in PEM.

    They are kept here because they did not exist when `init` ran.
    """

    KEY = ()

    certificate: str
    ca: str


class Leaving(Record, frozen=True):
    """Marks an embedded database that may have been copied to a cluster."""

    KEY = ()


class Hold(Record, frozen=True):
    """Blocks a dataset, a secret or the operator's policy after a restore, until reconfirmed."""

    id: str
    backed_up: datetime
    restored: datetime
    confirmations: dict[str, str] = {}  # for each identity, the digest of what it was shown


class RestoreCode(Record, frozen=True):
    KEY = ()

    sha256: str
    certificate: str = ""  # the SHA-256 of the certificate that last presented the code
