"""Records of policies, and of the requests and proposals that would change them."""

from datetime import datetime
from typing import Any

from strongroom_attestation.log.authority import Record, Value
from strongroom_host.broker.core.records.catalog import Pseudonyms, Replaced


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
