"""What the authority holds, beside the records that `strongroom_attestation.log.fold` makes.

A record that is `archived` has stopped changing, and has left memory for the store's archive.
`seq` orders the records of a kind, for lists.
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

# What a wrapped value is, whose it is, and more. It opens under no other place, and a place that
# has held one value never holds another, so an older value cannot be put back.
Place = tuple[str | int, ...]
Problem = dict[str, str]  # an error's reason, message and hint
Ranges = tuple[tuple[int, int], ...]  # the first and the last number of each


# The broker itself.


class Constants(Record, frozen=True):
    """Fixed at `init`."""

    KEY = ()

    root: bytes  # of the one attestation root that it trusts
    origin: str  # its log's name
    embedded_worker: str
    image_signer: str  # the MRSIGNER of its own image key

    @property
    def simulated(self) -> bool:
        return self.root != INTEL_ROOT


class Tail(Record, frozen=True):
    """Enough of the log's tree to append to it, and to know its root."""

    KEY = ()

    size: int = 0
    leaf: bytes = b""
    subtrees: tuple[bytes, ...] = ()  # the whole ones that make up the tree, from the left

    @property
    def root(self) -> bytes:
        return merkle.joined(self.subtrees)


class Writer(Record, frozen=True):
    """One opening of the store. All its batches up to this one have committed, and no later one."""

    id: str
    last_batch: int


class Serial(Record, frozen=True):
    """The last number that was given out under a name."""

    id: str
    last: int


class Rotation(Value, frozen=True):
    old: str  # a verifier key, a CA's certificate or a JWK
    proof: str  # by the old key, of the new: a succession in base64, or a certificate
    time: datetime
    retired: bool = False  # of a CA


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

    current: int  # which seals, from the batch that sets it
    oldest: int  # that an archived record may be sealed under


class OwnBase(Record, frozen=True):
    """A base that a broker made, and the installation that it was made from."""

    KEY = ("seq",)

    seq: int
    digest: str
    has_gramine: bool | None = None
    release_key: str = ""
    system_key: str = ""


class ClusterMember(Record, frozen=True):
    """A broker's process that is serving."""

    INDEXES = ("public_key",)

    id: str
    seq: int
    address: str
    public_key: str  # the SHA-256 of the key with which it calls the others


class FirstCertificate(Record, frozen=True):
    """A sealed broker's first admin's, which `init` could not be given. Both are PEM."""

    KEY = ()

    certificate: str
    ca: str


class Leaving(Record, frozen=True):
    """Marks an embedded database of which a cluster may have a copy."""

    KEY = ()


class Hold(Record, frozen=True):
    """After a restore, on a dataset, a secret or the operator's policy."""

    id: str
    backed_up: datetime
    restored: datetime
    confirmations: dict[str, str] = {}  # for each identity, the digest of what it was shown


class RestoreCode(Record, frozen=True):
    KEY = ()

    sha256: str
    certificate: str = ""  # the SHA-256 of the one that last showed the code


# The catalog.


class Certificate(Record, frozen=True):
    INDEXES = "identity_id", "invitation", "public_key"

    id: str  # its SHA-256
    identity_id: str
    expires: datetime
    ca_number: int  # how many CAs the broker had had before the one that issued it
    invitation: bool = False
    supersedes: bool = False  # its first use ends the identity's other certificates
    public_key: str = ""  # its SHA-256. Not recorded by earlier releases, or for a sign-in


class UsedToken(Record, frozen=True):
    """One that an identity has signed in with."""

    INDEXES = ("identity_id",)

    id: str  # the SHA-256 of its header and claims
    identity_id: str
    expires: datetime


class EnrolledWorkload(Record, frozen=True):
    """Marks an identity as a workload, so that it is not taken for a person once it is unlisted."""

    id: str  # the identity's


class LastRestore(Record, frozen=True):
    """It forgot which tokens and idempotency keys were used after its backup."""

    KEY = ()

    time: datetime


class Name(Record, frozen=True):
    """All that a name has ever stood for. See `names`."""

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
    position: int  # highest for the one last added
    agent_id: str
    name: str
    label: str
    image: str
    base: str
    upload: str  # a digest. Versions with the same one differ in their base alone
    simulation_only: bool
    sigstruct: bytes
    timeout: float
    memory: int
    footprints: dict[str, int]  # by backend, what an enclave takes of a worker
    interface: dict[str, Any] | None  # how to call it, in its author's words
    author_id: str
    created: datetime
    deleted: datetime | None = None  # the record stays, as refused runs name it


class Suspension(Record, frozen=True):
    id: str  # an agent's, or one version's measurement
    authors_only: bool = False  # no admin can lift it
    admins_too: bool = False  # with that: an admin's stays when an author lifts theirs


class DeletedFile(Record, frozen=True):
    """Only deleted versions had it. It is not handed out, though a cache may still have it."""

    id: str


class PoolSize(Record, frozen=True):
    id: str  # the agent's
    floor: int
    ceiling: int


@dataclass(frozen=True)
class Segment:
    """One of the age files that datasets are made of. A digest in the authority vouches for it."""

    path: str
    blob: str
    offset: int  # of the first chunk
    size: int  # of the plaintext
    # The file key, the payload's nonce and the plaintext's SHA-256, which are wrapped together.
    secrets: bytes = field(repr=False)
    version: int = 0  # that added it. Below 0 until an upload has become a version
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

    columns: dict[str, str]  # each with its kind
    dropped: tuple[str, ...]
    key_id: str


class Replaced(Value, frozen=True):
    """What an append leaves out. It has no path, as destruction could not erase one from here."""

    positions: Ranges = ()  # see `layers`
    files: int = 0
    appended_files: int = 0
    segments: int = 0
    size: int = 0


class DatasetVersion(Record, frozen=True):
    """Archived at once. It has its own segments, and those of what it extends: see `layers`."""

    KEY = "dataset_id", "number"

    dataset_id: str
    number: int
    first: int
    folder: bool
    file_count: int
    appended_files: int  # a file counts once for each version that added to it
    segment_count: int  # with those that were replaced
    size: int
    digest: str  # of its segments
    created: datetime
    uploader_id: str = ""
    # If a run wrote it: which, and the version of each dataset that went into it (0 for several).
    run_id: str = ""
    cohort: str = ""
    ancestors: dict[str, int] = {}
    tables_digest: str = ""  # of the segments of its tables of pseudonyms, from version `first`
    several: dict[str, tuple[int, ...]] = {}  # what 0 stands for, if the ancestor is pseudonymised
    skipped: int = 0  # how many withdrawn versions lie between it and the one that it extends
    waiting: int = 0  # the version under which its own segments are stored, unless its number
    replaced: Ranges = ()
    replaced_segments: int = 0  # by it, and by all that it extends

    @property
    def after(self) -> int:
        """The version that it was appended to, or 0."""
        return self.number - 1 - self.skipped if self.first < self.number else 0


class StoredAs(Record, frozen=True):
    """Archived at once. The version that the segments under `waiting` became."""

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
    """Of the version `number`, and of the appends up to `last`, which hold some of its files."""

    KEY = "dataset_id", "number"
    INDEXES = ("dataset_id",)

    dataset_id: str
    number: int
    last: int
    keep_derived: bool
    added: datetime  # when that version was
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
    keep_derived: bool = False  # when it is destroyed
    destroyed: datetime | None = None
    destructions: int = 0  # it is destroyed again to change `keep_derived`
    keepers: tuple[str, ...] = ()  # once destroyed: those whose retention covers some of its runs
    key_nonce: str = ""  # once its key has been replaced, so that no earlier row passes for it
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
    """One that outlasts its streams. Its segments wait under the version `waiting`."""

    KEY = "identity_id", "dataset_id"
    INDEXES = "identity_id", "dataset_id"

    identity_id: str
    dataset_id: str
    attempt: str  # the one stream that may add to it
    label: str
    waiting: int
    touched: datetime
    reserved: int  # what the quota counts, which is at least what is held
    held: int = 0
    segments: int = 0
    last_part: int = 0
    digest: str = ""
    version: int = 0  # that it has made
    proposal: str = ""  # or that it waits as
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
    settings: bytes  # the API's own message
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
    """How far the CRLs of one CA of a company have come."""

    KEY = ("company", "ca")
    INDEXES = ("company",)

    company: str
    ca: str  # the SHA-256 of its name and key
    certificate: str  # the CA's, in PEM
    issued: datetime
    number: str  # in hex, as it can have 20 bytes
    expires: datetime


class RevokedSerials(Record, frozen=True):
    """Apart from its `HeldCrl`, so that a list that has not changed is not written again."""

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
    """Archived at once."""

    KEY = "scope", "version"

    scope: str
    version: int
    policy: StoredPolicy
    task_of: str = ""  # the identity that made it, if by a request that may be repeated


class CopiedGrant(Record, frozen=True):
    """A rebuild made it in the operator's policy. If it is revoked, it is not made again."""

    id: str


class GrantRequest(Record, frozen=True):
    """For one dataset of a request."""

    KEY = "id", "dataset_id"
    INDEXES = "id", "dataset_id", "writer_id", "measurement"

    id: str
    dataset_id: str
    seq: int
    asker_id: str
    cedar: str
    measurement: str  # that it names, if any
    created: datetime
    carried_over: bool  # a rebuild copied it from the dataset's policy
    state: str = "open"
    reason: str = ""
    job: tuple[tuple[str, str], ...] = ()  # of a job: each use, like "inputs", with a dataset's id

    @property
    def writer_id(self) -> str:
        """A request that a rebuild made would tell its asker whom a dataset's policy permits."""
        return "" if self.carried_over else self.asker_id


class Signed(Value, frozen=True):
    digest: str  # of the motion, so it stops counting when the version moves
    certificate: str
    signature: bytes


class Proposal(Record, frozen=True):
    """Only while it is open. The log has the rest."""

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
    # Of an upload: the version under which its segments wait, their digest, and their charge.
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
    """The pieces that a run has let out."""

    is_withheld: bool = False  # no more will be
    batches: int = 0
    size: int = 0  # with their framing
    detected: tuple[str, ...] = ()
    rest: str = ""  # once the enclave has signed: the commitment to those that did not leave


class Run(Record, frozen=True):
    """Archived when it ends. It holds no task and no result."""

    id: str
    seq: int
    caller_id: str
    agent_id: str
    mrenclave: str
    broker: str  # the process that conducts it
    created: datetime
    inputs: dict[str, tuple[str, int]]  # by name, a dataset and its version
    datasets: tuple[str, ...]  # each whose policy binds it, so that its owners see and can stop it
    outputs: dict[str, str] = {}
    parents: tuple[str, ...] = ()  # the runs whose agents called this one, nearest first
    session_id: str = ""
    idempotency: tuple[str, str] | None = None  # commitments to its key, and to what it asked
    state: int = RUN_STATE_PENDING
    worker: dict[str, str] = {}
    asked: Question | None = None  # on which it waits to be approved
    approved: tuple[str, ...] = ()  # "run" and "result", once a person has
    release: Question | None = None  # on which keys were released
    cohort: str = ""
    tally: Tally = Tally()
    unanswered: tuple[int, ...] = ()  # its calls that are logged, whose replies are not yet
    kept_requests: int = 0  # its transcript has at least so many
    kept_replies: int = 0
    alerts: dict[str, str] = {}  # by kind, in words
    children: tuple[str, ...] = ()
    written: dict[str, int] = {}  # by dataset, the version
    result: KeptResult | None = None
    has_failure: bool = False
    error: Problem | None = None
    ended: datetime | None = None
    streamed: Streamed | None = None  # from its release, if its caller asked for a stream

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
    """Archived when it ends."""

    id: str
    seq: int
    caller_id: str
    mrenclave: str
    broker: str  # the process that has its enclave
    inputs: dict[str, Input]
    binding_datasets: tuple[Input, ...]  # every dataset that has bound one of its calls
    created: datetime
    expires: datetime
    error: Problem | None = None
    ended: datetime | None = None


class Cohort(Record, frozen=True):
    """The runs that the same datasets bind. They are retained and erased together.

    So the authority knows the fate of every run that there has been, without holding any of them.
    """

    INDEXES = ("datasets",)

    id: str
    datasets: tuple[str, ...] = ()
    destroyed_before: tuple[str, ...] = ()  # those of which its runs had only what was derived
    runs: int = 0
    erased_by: str = ""
    collected_until: datetime | None = None  # what runs that had ended by then left is deleted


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
    """What a destruction has closed, of which the stores may still hold some bytes."""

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
    """Some of the tokens that a counter of reveals has counted. See `reveal_counts`."""

    KEY = "caller_id", "dataset_id", "tag", "shard"
    INDEXES = "caller_id", "dataset_id"

    caller_id: str
    dataset_id: str
    tag: str
    shard: int
    period: str  # like 2027-01-31 for a day's budget, and empty for a total
    marks: bytes


class LoggedRead(Record, frozen=True):
    """Archived at once. A read that is logged only the first time."""

    id: str
