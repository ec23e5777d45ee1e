"""The records in the authority, besides those that `strongroom_attestation.log.fold` makes.

An archived record no longer changes, and has moved from memory to the store's archive. `seq` orders
the records of one kind in lists.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from strongroom_attestation.dcap.collateral import Piece
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.log import merkle
from strongroom_attestation.log.authority import Record, Value
from strongroom_attestation.policy.question import Input, Question
from strongroom_proto.v1.destination_pb2 import Destination
from strongroom_proto.v1.run_pb2 import RUN_STATE_PENDING, RUN_STATE_RUNNING
from strongroom_wire.age.payload import CHUNK, SEALED_CHUNK, chunk_count

# Identifies a wrapped value: its kind, its owner, and anything else that makes it unique. The value
# can be unwrapped only with the same place. A place is never reused, so nobody can put an older
# value back.
Place = tuple[str | int, ...]
Problem = dict[str, str]  # an error's reason, message and hint
Ranges = tuple[tuple[int, int], ...]  # the first and the last number of each


# The broker itself.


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


# The catalog.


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
        return "dataset key", self.id, *[self.key_nonce] * bool(self.key_nonce)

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


# Governance.


class StoredPolicy(Record, frozen=True):
    id: str  # a dataset's, a secret's, or "operator"
    version: int = 0
    cedar: str = ""  # a new dataset's policy permits nothing
    created: datetime | None = None
    mandate: str = ""  # if owners signed this version, or one that it narrows


class PolicyVersion(Record, frozen=True):
    """One version of a policy. Archived when created."""

    KEY = "scope", "version"

    scope: str
    version: int
    policy: StoredPolicy
    task_of: str = ""  # the identity that made this version, if its request may be repeated


class CopiedGrant(Record, frozen=True):
    """A grant that a rebuild copied in the operator's policy.

    If revoked, it is not copied again.
    """

    id: str


class GrantRequest(Record, frozen=True):
    """The part of a request for grants that concerns one dataset."""

    KEY = "id", "dataset_id"
    INDEXES = "id", "dataset_id", "writer_id", "measurement"

    id: str
    dataset_id: str
    seq: int
    asker_id: str
    cedar: str
    measurement: str  # the measurement that the grant names, if any
    created: datetime
    carried_over: bool  # a rebuild copied it from the dataset's policy
    state: str = "open"
    reason: str = ""
    job: tuple[tuple[str, str], ...] = ()  # of a job: each use, like "inputs", with a dataset's id

    @property
    def writer_id(self) -> str:
        """The asker, or empty for a request that a rebuild made.

        Such a request would show its asker whom the dataset's policy permits.
        """
        return "" if self.carried_over else self.asker_id


class Signed(Value, frozen=True):
    digest: str  # the motion's digest, so the signature stops counting when the policy changes
    certificate: str
    signature: bytes


class Proposal(Record, frozen=True):
    """An open proposal. Closed proposals are only in the log."""

    INDEXES = ("dataset_id",)

    id: str
    seq: int
    dataset_id: str
    proposer_id: str
    kind: str
    detail: dict[str, Any]
    cedar: str
    expires: datetime
    signatures: dict[str, Signed] = {}  # by identity
    # For an upload: its segments' temporary version number, their digest, and the bytes charged.
    waiting: int = 0
    digest: str = ""
    stored: int = 0
    pseudonyms: Pseudonyms | None = None
    segments: int = 0
    replaced: Replaced = Replaced()


# Runs.


class Tally(Value, frozen=True):
    """A run's calls so far, with those of the runs that it called."""

    calls: int = 0
    bytes: int = 0
    refusals: int = 0
    children: int = 0
    counters: dict[str, dict[str, int]] = {}  # those of permits, by scope and tag
    handled: int = 0  # MCP messages that the gateway answered itself


class KeptResult(Value, frozen=True):
    format: int
    size: int  # as policy saw it, before any sealing
    fits: tuple[str, ...]
    detected: tuple[str, ...]


class Streamed(Value, frozen=True):
    """The state of the pieces that a run has streamed to its caller."""

    is_withheld: bool = False  # no more pieces will be released
    batches: int = 0
    size: int = 0  # with their framing
    detected: tuple[str, ...] = ()
    rest: str = ""  # once the enclave has signed: the commitment to the unreleased pieces


class Run(Record, frozen=True):
    """Archived when it ends. It holds no task and no result."""

    id: str
    seq: int
    caller_id: str
    agent_id: str
    mrenclave: str
    broker: str  # the broker process that conducts the run
    created: datetime
    inputs: dict[str, tuple[str, int]]  # by name, a dataset and its version
    datasets: tuple[str, ...]  # every dataset that binds the run. Their owners can see and stop it
    outputs: dict[str, str] = {}
    parents: tuple[str, ...] = ()  # the runs whose agents called this one, nearest first
    session_id: str = ""
    # Commitments to the idempotency key and to the request.
    idempotency: tuple[str, str] | None = None
    state: int = RUN_STATE_PENDING
    worker: dict[str, str] = {}
    asked: Question | None = None  # the question for which the run awaits approval
    approved: tuple[str, ...] = ()  # "run" and "result", once a person has approved them
    release: Question | None = None  # the question on which keys were released
    cohort: str = ""
    tally: Tally = Tally()
    unanswered: tuple[int, ...] = ()  # calls that are logged, but whose replies are not yet
    kept_requests: int = 0  # the transcript has at least this many requests
    kept_replies: int = 0
    alerts: dict[str, str] = {}  # by kind, in words
    children: tuple[str, ...] = ()
    written: dict[str, int] = {}  # by dataset, the version
    result: KeptResult | None = None
    has_failure: bool = False
    error: Problem | None = None
    ended: datetime | None = None
    streamed: Streamed | None = None  # set at the release, if the caller asked for a stream

    @property
    def unfinished(self) -> bool:
        return self.state in (RUN_STATE_PENDING, RUN_STATE_RUNNING)


class KeyedRun(Record, frozen=True):
    """An idempotency key. It is archived when its run ends, and stays in memory for a while."""

    KEY = "caller_id", "commitment"
    INDEXES = ("slot",)

    caller_id: str
    commitment: str
    run_id: str
    spec: str
    created: datetime
    slot: str = ""


class Approval(Record, frozen=True):
    """Archived when it is answered, or lapses."""

    INDEXES = ("run_id",)

    id: str
    seq: int
    run_id: str
    action: str
    commitment: str
    expires: datetime
    approved: bool | None = None

    @property
    def place(self) -> Place:
        return "approval", self.run_id, self.id


class SessionRecord(Record, frozen=True):
    """A session. Archived when it ends."""

    id: str
    seq: int
    caller_id: str
    mrenclave: str
    broker: str  # the broker process that is connected to its enclave
    inputs: dict[str, Input]
    binding_datasets: tuple[Input, ...]  # every dataset that has bound one of its calls
    created: datetime
    expires: datetime
    error: Problem | None = None
    ended: datetime | None = None


class Cohort(Record, frozen=True):
    """All runs that are bound by the same datasets. They are retained and erased together.

    This lets the authority know whether any past run is erased, without keeping a record per run.
    """

    INDEXES = ("datasets",)

    id: str
    datasets: tuple[str, ...] = ()
    # Datasets already destroyed, so the runs used only their derived versions.
    destroyed_before: tuple[str, ...] = ()
    runs: int = 0
    erased_by: str = ""
    # The content of runs that ended by this time is deleted.
    collected_until: datetime | None = None


class Derived(Record, frozen=True):
    """The versions that a cohort's runs wrote to one dataset."""

    KEY = "dataset_id", "cohort"
    INDEXES = ("cohort",)

    dataset_id: str
    cohort: str
    numbers: Ranges = ()
    charges: dict[str, int] = {}  # by caller
    erased: datetime | None = None


class Erasure(Record, frozen=True):
    """What a destruction has closed, while the stores may still hold some of its bytes."""

    id: str  # the destroyed dataset's
    cohorts: tuple[str, ...]
    versions: tuple[tuple[str, Ranges], ...]  # in other datasets
    seq: int


class UsualCalls(Record, frozen=True):
    """The calls and the bytes of each of an agent's last successful runs."""

    id: str
    runs: tuple[tuple[int, int], ...] = ()


class Nonce(Record, frozen=True):
    """A challenge for a key release."""

    INDEXES = ("identity_id",)

    id: str
    identity_id: str
    issued: datetime


class Revealed(Record, frozen=True):
    """One shard of the tokens that a reveal counter has counted. See `reveal_counts`."""

    KEY = "caller_id", "dataset_id", "tag", "shard"
    INDEXES = "caller_id", "dataset_id"

    caller_id: str
    dataset_id: str
    tag: str
    shard: int
    period: str  # like 2027-01-31 for a day's budget, and empty for a total
    marks: bytes


class LoggedRead(Record, frozen=True):
    """Marks a read that is logged only the first time. Archived when created."""

    id: str
