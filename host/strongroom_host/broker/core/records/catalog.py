"""Records of what people register: identities, agents, datasets, secrets and destinations."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from strongroom_attestation.dcap.collateral import Piece
from strongroom_attestation.log.authority import Record, Value
from strongroom_host.broker.core.records import Place, Ranges
from strongroom_proto.v1.destination_pb2 import Destination
from strongroom_wire.age.payload import CHUNK, SEALED_CHUNK, chunk_count


class Certificate(Record, frozen=True):
    INDEXES = "identity_id", "invitation", "public_key"

    id: str  # its SHA-256
    identity_id: str
    expires: datetime
    ca_number: int  # how many CAs the broker had before the one that issued this certificate
    invitation: bool = False
    supersedes: bool = False  # its first use ends the identity's other certificates
    public_key: str = ""  # the key's SHA-256. Empty for a sign-in, or from an earlier release


class UsedToken(Record, frozen=True):
    """A token that an identity has already used to sign in."""

    INDEXES = ("identity_id",)

    id: str  # the SHA-256 of its header and claims
    identity_id: str
    expires: datetime


class EnrolledWorkload(Record, frozen=True):
    """Marks a workload, so that it is not treated as a person after the settings drop it."""

    id: str  # the identity's


class LastRestore(Record, frozen=True):
    """When the broker was last restored.

    A restore forgets which tokens and idempotency keys were used after the backup.
    """

    KEY = ()

    time: datetime


class Name(Record, frozen=True):
    """What a name has referred to. Two meanings show that it was reused: see `names`."""

    KEY = "kind", "name"

    kind: str
    name: str
    meanings: tuple[str, ...]


class Agent(Record, frozen=True):
    INDEXES = "name", "authors"

    id: str
    name: str
    authors: tuple[str, ...]
    newest: str = ""  # the measurement of its newest version that is not deleted


class AgentVersion(Record, frozen=True):
    KEY = ("mrenclave",)
    INDEXES = "agent_id", "author_id"

    mrenclave: str
    position: int  # the version added last has the highest
    agent_id: str
    name: str
    label: str
    image: str
    base: str
    upload: str  # the upload's digest. Versions with the same one differ only in their base
    simulation_only: bool
    sigstruct: bytes
    timeout: float
    memory: int
    footprints: dict[str, int]  # by backend, how much of a worker's memory one enclave takes
    interface: dict[str, Any] | None  # how to call it, in its author's words
    author_id: str
    created: datetime
    deleted: datetime | None = None  # the record stays, because refused runs refer to it


class Suspension(Record, frozen=True):
    id: str  # an agent's id, or one version's measurement
    authors_only: bool = False  # no admin can lift it
    # With `authors_only`: an admin's suspension stays after an author lifts theirs.
    admins_too: bool = False


class DeletedFile(Record, frozen=True):
    """An image file that only deleted versions used. It is not served, even from a cache."""

    id: str


class PoolSize(Record, frozen=True):
    id: str  # the agent's
    floor: int
    ceiling: int


@dataclass(frozen=True)
class Segment:
    """One of the age files that make up a dataset. A digest in the authority authenticates it."""

    path: str
    blob: str
    offset: int  # of the first chunk
    size: int  # of the plaintext
    # The file key, the payload's nonce and the plaintext's SHA-256, which are wrapped together.
    secrets: bytes = field(repr=False)
    version: int = 0  # the version that added it. Negative while an upload is not yet a version
    part: int = 0  # orders the segments of one file in that version
    alias: str = ""  # stored in place of a path that an agent chose

    @property
    def file_key(self) -> bytes:
        return self.secrets[:16]

    @property
    def nonce(self) -> bytes:
        return self.secrets[16:32]

    @property
    def sha256(self) -> bytes:
        return self.secrets[32:]

    @property
    def stored(self) -> int:
        """The size of the whole age file."""
        return self.offset + self.size + (SEALED_CHUNK - CHUNK) * chunk_count(self.size)


class Pseudonyms(Value, frozen=True):
    """The columns that every upload to a dataset hides."""

    columns: dict[str, str]  # the kind of each column
    dropped: tuple[str, ...]
    key_id: str


class Replaced(Value, frozen=True):
    """The files that an append replaces.

    No path is stored here, because destroying the dataset could not erase it.
    """

    positions: Ranges = ()  # see `layers`
    files: int = 0
    appended_files: int = 0
    segments: int = 0
    size: int = 0


class DatasetVersion(Record, frozen=True):
    """Archived when created. It has its own segments and those that it extends: see `layers`."""

    KEY = "dataset_id", "number"

    dataset_id: str
    number: int
    first: int
    folder: bool
    file_count: int
    appended_files: int  # a file counts once for each version that added to it
    segment_count: int  # includes replaced segments
    size: int
    digest: str  # of its segments
    created: datetime
    uploader_id: str = ""
    # If a run wrote the version: that run, and the version of each source dataset (0 for several).
    run_id: str = ""
    cohort: str = ""
    ancestors: dict[str, int] = {}
    tables_digest: str = ""  # covers the segments of the pseudonym tables since version `first`
    # For a pseudonymised ancestor, the versions that 0 stands for.
    several: dict[str, tuple[int, ...]] = {}
    skipped: int = 0  # how many withdrawn versions lie between it and the one that it extends
    waiting: int = 0  # the temporary number that its segments are stored under, or 0 if none
    replaced: Ranges = ()
    replaced_segments: int = 0  # by this version and all that it extends

    @property
    def after(self) -> int:
        """The version that it was appended to, or 0."""
        return self.number - 1 - self.skipped if self.first < self.number else 0


class StoredAs(Record, frozen=True):
    """Archived when created. The version that the segments stored under `waiting` became."""

    KEY = "dataset_id", "waiting"

    dataset_id: str
    waiting: int
    number: int


class Abandoned(Record, frozen=True):
    """Segments that never became a version, and are too many to delete in one step."""

    KEY = "dataset_id", "waiting"

    dataset_id: str
    waiting: int


class Withdrawal(Record, frozen=True):
    """Withdraws the version `number`, and the appends up to `last` that contain its files."""

    KEY = "dataset_id", "number"
    INDEXES = ("dataset_id",)

    dataset_id: str
    number: int
    last: int
    keep_derived: bool
    added: datetime  # when the version was added
    time: datetime


class Dataset(Record, frozen=True):
    INDEXES = "name", "creator_id", "has_end_date", "has_keepers"

    id: str
    seq: int
    name: str
    creator_id: str
    recipient: str
    created: datetime
    backups_before: int
    latest: DatasetVersion | None = None  # even if it is withdrawn
    keep_until: datetime | None = None
    destroy_after: datetime | None = None
    keep_derived: bool = False  # whether derived versions stay when the dataset is destroyed
    destroyed: datetime | None = None
    destructions: int = 0  # a dataset is destroyed again to change `keep_derived`
    # After destruction: the datasets whose retention covers some of its runs.
    keepers: tuple[str, ...] = ()
    # Set when the key is replaced, so that an earlier key's row is not accepted.
    key_nonce: str = ""
    pseudonyms: Pseudonyms | None = None

    @property
    def has_end_date(self) -> bool:
        return bool(self.destroy_after and not self.destroyed)

    @property
    def place(self) -> Place:
        first_key = "dataset key", self.id
        return (*first_key, self.key_nonce) if self.key_nonce else first_key

    @property
    def has_keepers(self) -> bool:
        return bool(self.keepers)


class Upload(Record, frozen=True):
    """A resumable upload. Its segments are stored under the temporary version number `waiting`."""

    KEY = "identity_id", "dataset_id"
    INDEXES = "identity_id", "dataset_id"

    identity_id: str
    dataset_id: str
    attempt: str  # the one stream that may add to it
    label: str
    waiting: int
    touched: datetime
    reserved: int  # bytes charged to the quota; at least `held`
    held: int = 0
    segments: int = 0
    last_part: int = 0
    digest: str = ""
    version: int = 0  # the version that it became, once finished
    proposal: str = ""  # or the proposal that it became
    pseudonyms: Pseudonyms | None = None


class Charge(Record, frozen=True):
    KEY = "identity_id", "dataset_id"
    INDEXES = "identity_id", "dataset_id"

    identity_id: str
    dataset_id: str
    uploaded: int = 0
    written: int = 0


class Secret(Record, frozen=True):
    INDEXES = "name", "owner_id"

    id: str
    seq: int
    name: str
    owner_id: str
    version: int
    updated: datetime
    nonce: str
    vault: tuple[str, str] | None = None  # a path under the prefix in broker.toml, and a field

    @property
    def place(self) -> Place:
        return "secret", self.id, self.version, self.nonce


class StoredDestination(Record, frozen=True):
    INDEXES = "name", "url", "has_tools", "secret_ids"

    id: str
    seq: int
    name: str
    url: str
    settings: bytes  # a serialised Destination message
    secret_ids: tuple[str, ...]

    @property
    def has_tools(self) -> bool:
        return bool(Destination.FromString(self.settings).tools)


class HeldCollateral(Record, frozen=True):
    id: str
    seq: int
    piece: Piece
    checked: datetime  # when a source was last asked for it


class HeldCrl(Record, frozen=True):
    """The latest date and highest number among the CRLs of one company CA."""

    KEY = ("company", "ca")
    INDEXES = ("company",)

    company: str
    ca: str  # the SHA-256 of its name and key
    certificate: str  # the CA's, in PEM
    issued: datetime
    number: str  # in hex, as it can have 20 bytes
    expires: datetime


class RevokedSerials(Record, frozen=True):
    """Separate from `HeldCrl`, so that an unchanged list is not written again."""

    KEY = ("company", "ca")

    company: str
    ca: str
    serials: frozenset[str]  # in hex
