"""What adding, granting and listing give back: plain values, which can be pickled."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class AgentVersion:
    """One version of an agent."""

    reference: str
    """NAME@MRENCLAVE. Pass it to `grant` or `run` to name exactly this version."""
    name: str
    version: str
    """The version in the agent's pyproject.toml."""
    mrenclave: str
    author: str
    base: str
    stale: bool
    """True if the version's base is out of date."""
    suspended: bool
    simulation_only: bool
    """True if the version's base has no Gramine, so it cannot run on SGX."""
    create_time: datetime
    notices: tuple[str, ...] = field(default=(), compare=False)
    """From `add_agent`: the warnings, and the files that were left out."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A dataset, as of its latest version."""

    id: str
    name: str
    owners: tuple[str, ...]
    quorum: int
    version: int
    """0 until the first upload."""
    file_count: int | None
    size_bytes: int | None
    """`size_bytes` and `file_count` are None if a run wrote the version."""
    create_time: datetime
    destroy_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class Grant:
    """A grant in a policy. Exceptions and rules are listed and revoked as grants too."""

    id: str
    caller: str
    agent: str
    mrenclave: str
    """Empty in a grant by signer."""
    permits: tuple[str, ...]
    """In words, as are the next two. `revoke` leaves all three empty."""
    limits: tuple[str, ...]
    unlimited: tuple[str, ...]
    expire_time: datetime | None
    inactive: str
    """Why it gives nothing now, if so: it awaits signatures, say, or its runs are spent."""
    cedar: str = field(repr=False)
    proposal: str = ""
    """If set, the grant or its revocation is not yet in force: other owners must sign this."""
    existed: bool = field(default=False, compare=False)
    """`grant` found it, and so made no other."""
    notices: tuple[str, ...] = field(default=(), compare=False)
    """What the command would have told you, such as what else it needs to have its full effect."""


@dataclass(frozen=True, kw_only=True)
class JobGrants:
    """What `Client.grant_job` or `Client.revoke_job` did."""

    grants: dict[str, tuple[Grant, ...]]
    """By dataset. Each that has a `proposal` still needs the other owners' signatures."""
    created: tuple[str, ...]
    """The outputs that did not exist. You own them."""
    skipped: dict[str, tuple[str, ...]]
    """The datasets that you do not own, each with its owners. Their grants were not changed."""
    notices: tuple[str, ...] = field(default=(), compare=False)
    """What the command would have told you."""


@dataclass(frozen=True, kw_only=True)
class GrantRequest:
    """What `Client.request_grant` asked for."""

    id: str
    """What owners give to `strongroom requests show`."""
    datasets: tuple[str, ...]
    notices: tuple[str, ...] = field(default=(), compare=False)
    """What else the grants need to have their full effect."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What the broker has recorded of a run, without its task and its result."""

    run_id: str
    state: str
    """`pending`, `running`, `succeeded`, `failed`, `refused` or `cancelled`."""
    agent: str
    mrenclave: str
    caller: str
    inputs: dict[str, str]
    """For each input, the exact `dataset@version`."""
    error: str
    """The name of the error's `Code`, if the run failed, was refused or was cancelled."""
    simulated: bool
    """True if the enclave was simulated, so no hardware protected the data."""
    create_time: datetime
    end_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class AddedDataset:
    """What `Client.add_dataset` did."""

    name: str
    id: str
    version: int | None
    """The version that has the data. None if other owners must still sign `proposal`."""
    proposal: str | None
    """The proposal's id, if other owners must sign the upload. You have already signed."""
    uploaded_files: int
    """0 if an append found nothing new."""
    uploaded_bytes: int
    left_out: tuple[str, ...]
    """System and lock files that were not uploaded, such as `.DS_Store`."""
    warnings: tuple[str, ...]
    """Possible problems with the data."""
    notices: tuple[str, ...]
    """Other notices that the command would print, such as where a new pseudonym key is kept."""
