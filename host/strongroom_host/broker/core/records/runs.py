"""Records of runs and sessions, and of what they leave behind."""

from datetime import datetime

from strongroom_attestation.log.authority import Record, Value
from strongroom_attestation.policy.question import Input, Question
from strongroom_host.broker.core.records import Place, Problem, Ranges
from strongroom_proto.v1.run_pb2 import RUN_STATE_PENDING, RUN_STATE_RUNNING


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
