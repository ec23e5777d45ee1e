"""Every way that Strongroom says no: one closed set of codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, unique

DOMAIN = "strongroom"

FAILED, USAGE, REFUSED = 1, 2, 3

# How the answer to a call begins if its session had ended. Pools depend on these words.
SESSION_HAS_ENDED = "The session has ended."


@unique
class Code(Enum):
    """A stable reason, with its exit code, its gRPC status and its usual hint."""

    def __init__(self, exit_code: int, status: str, hint: str) -> None:
        self.exit_code = exit_code
        self.status = status
        self.hint = hint

    INVALID_ARGUMENT = USAGE, "INVALID_ARGUMENT", "Correct the input and try again."
    TOO_LARGE = (
        USAGE,
        "INVALID_ARGUMENT",
        "Make it smaller, or split it. The limits are in docs/reference/limits-and-errors.md.",
    )
    NOT_FOUND = USAGE, "NOT_FOUND", "Check the spelling."
    ALREADY_EXISTS = USAGE, "ALREADY_EXISTS", "Choose another name."
    NOT_SET_UP = (
        USAGE,
        "FAILED_PRECONDITION",
        "Run `strongroom init --simulation` to create a broker, or `strongroom login` to use one.",
    )
    WRONG_KEY = USAGE, "INVALID_ARGUMENT", "Encrypt the data to this dataset's own age recipient."

    UNAUTHENTICATED = REFUSED, "UNAUTHENTICATED", "Ask an admin for a new invitation."
    ROLE_REFUSED = REFUSED, "PERMISSION_DENIED", "Use a profile that has the role: --as NAME."
    ACCESS_REFUSED = REFUSED, "PERMISSION_DENIED", "Ask the owner to do this."
    POLICY_REFUSED = REFUSED, "PERMISSION_DENIED", "Ask the dataset's owner for a grant."
    DESTINATION_REFUSED = REFUSED, "PERMISSION_DENIED", "See `strongroom destination list`."
    APPROVAL_REFUSED = REFUSED, "PERMISSION_DENIED", "Speak to an approver before asking again."
    SUSPENDED = (
        REFUSED,
        "PERMISSION_DENIED",
        "See `strongroom log list` for who or what suspended it.",
    )
    DESTROYED = REFUSED, "FAILED_PRECONDITION", "Upload the data again, as a new dataset."
    WITHDRAWN = (
        REFUSED,
        "FAILED_PRECONDITION",
        "Use another version: see `strongroom dataset show`.",
    )
    UNCONFIRMED = REFUSED, "FAILED_PRECONDITION", "Each owner must run `strongroom reconfirm`."
    MEASUREMENT_MISMATCH = REFUSED, "FAILED_PRECONDITION", "See `strongroom agent list`."
    ATTESTATION_REFUSED = REFUSED, "PERMISSION_DENIED", "Ask the operator to check that worker."
    PROOF_INVALID = (
        REFUSED,
        "DATA_LOSS",
        "Do not rely on this evidence. Get a fresh copy, and check the trust file.",
    )
    LOG_REWRITTEN = REFUSED, "DATA_LOSS", "Keep these files as evidence, and tell an auditor."
    IMAGE_CHANGED = REFUSED, "DATA_LOSS", "Run again: the worker will fetch a fresh copy."

    CHANNEL_BROKEN = FAILED, "DATA_LOSS", "Run again, and ask the operator to check that worker."
    DATA_CORRUPT = (
        FAILED,
        "DATA_LOSS",
        "Ask the operator to check the broker's storage and the worker.",
    )
    AGENT_IMPORT_FAILED = FAILED, "FAILED_PRECONDITION", "Fix the agent's code and add it again."
    AGENT_FAILED = FAILED, "UNKNOWN", "See `strongroom runs logs RUN`, if policy permits."
    AGENT_CRASHED = FAILED, "UNKNOWN", "Look for os._exit or a crash in native code."
    RESULT_INVALID = FAILED, "FAILED_PRECONDITION", "Return bytes or JSON, of at most 16 MiB."
    TIME_LIMIT = FAILED, "RESOURCE_EXHAUSTED", "Raise `timeout` under [tool.strongroom]."
    MEMORY_LIMIT = (
        FAILED,
        "RESOURCE_EXHAUSTED",
        "Read the data in pieces, or raise `memory` under [tool.strongroom].",
    )
    PROCESS_LIMIT = (
        FAILED,
        "RESOURCE_EXHAUSTED",
        "Use threads instead of processes, up to `threads` under [tool.strongroom].",
    )
    DISK_LIMIT = (
        FAILED,
        "RESOURCE_EXHAUSTED",
        "Write less, or raise `memory` under [tool.strongroom]: /tmp gets half of it.",
    )
    CALL_LIMIT = FAILED, "RESOURCE_EXHAUSTED", "Split the work into several runs."
    DESTINATION_FAILED = (
        FAILED,
        "UNAVAILABLE",
        "Try again, or ask the operator to check the destination.",
    )
    CANCELLED = FAILED, "CANCELLED", "Run it again if it is still wanted."
    DEADLINE_EXCEEDED = FAILED, "DEADLINE_EXCEEDED", "Allow more time."
    INTERRUPTED = FAILED, "ABORTED", "Run it again."
    CONFLICT = (
        FAILED,
        "ABORTED",
        "Something changed meanwhile. Check the current state, then try again.",
    )
    NO_WORKER = FAILED, "UNAVAILABLE", "See `strongroom status` and the worker's output."
    COLLATERAL_UNAVAILABLE = (
        FAILED,
        "UNAVAILABLE",
        "Set `collateral_source` in broker.toml, or use `strongroom collateral import`.",
    )
    CUSTODY_UNAVAILABLE = FAILED, "UNAVAILABLE", "See `strongroom custody status`, then try again."
    STEWARDS_MISSING = (
        FAILED,
        "UNAVAILABLE",
        "Try again, or ask those stewards to check `strongroom steward status`.",
    )
    SESSION_ENDED = FAILED, "FAILED_PRECONDITION", "Open another session."
    QUOTA_EXCEEDED = (
        FAILED,
        "RESOURCE_EXHAUSTED",
        "See `strongroom storage usage` and free some space, or ask the operator for a larger "
        "quota.",
    )
    COLLECTED = (
        FAILED,
        "FAILED_PRECONDITION",
        "The content is no longer kept. The run's record and receipt are still available.",
    )
    BUSY = FAILED, "RESOURCE_EXHAUSTED", "Try again shortly."
    BROKER_UNREACHABLE = FAILED, "UNAVAILABLE", "Start the broker with `strongroom serve`."
    STORAGE_FAILED = FAILED, "UNAVAILABLE", "Check free space and permissions, then try again."
    UNSUPPORTED = (
        FAILED,
        "FAILED_PRECONDITION",
        "See docs/reference/broker.md for what a machine needs.",
    )
    INTERNAL = FAILED, "INTERNAL", "This is a bug in Strongroom. Please report it."


class StrongroomError(Exception):
    """An error: its `message` says what went wrong, and its `hint` says what to do."""

    def __init__(self, code: Code, message: str, hint: str = "", run_id: str = "") -> None:
        super().__init__(code, message, hint, run_id)
        self.code = code
        self.message = message
        self.hint = hint or code.hint
        self.run_id = run_id
        self.details: dict[str, object] = {}  # further fields for --json
        self.retry_after: float | None = None  # seconds, if the broker has an estimate
        self._notes: list[str] = []

    def __str__(self) -> str:
        return self.message

    def add_note(self, note: str) -> None:
        self._notes.append(note)

    @property
    def __notes__(self) -> list[str]:  # type: ignore[override]
        """So that a traceback, which is all that a notebook shows, ends with the remedy."""
        return [*self._notes, *[f"Hint: {self.hint}"] * bool(self.hint)]


class StewardsMissing(StrongroomError):
    """All that a sealed broker says without its stewards. It has nothing from the state."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)
        message = f"The broker is waiting for its stewards: {', '.join(self.names)}."
        super().__init__(Code.STEWARDS_MISSING, message)


def quoted(text: object) -> str:
    """Someone else's text, short and free of control characters, to stand in a message."""
    text = str(text)
    return repr(text if len(text) <= 200 else text[:200] + "...")


@contextmanager
def extra(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        message = f"{what} needs the package {error.name}, which is not installed."
        hint = (
            f"Install strongroom[{name}] on that machine: run pip install '.[{name}]' in a clone "
            "of the repository."
        )
        raise StrongroomError(Code.UNSUPPORTED, message, hint) from None
