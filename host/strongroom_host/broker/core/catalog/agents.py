"""Agents: names, their authors and their immutable versions."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from strongroom_attestation import sigstruct
from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.catalog import identities, names
from strongroom_host.broker.core.records.catalog import Agent, AgentVersion, DeletedFile, Suspension
from strongroom_host.broker.core.transaction import Transaction, new_id, require_room, timestamp
from strongroom_host.image.project import Interface, Project
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import agent_pb2 as pb
from strongroom_wire.statement import canonical

MAX_VERSIONS = 100_000  # per author


@dataclass(frozen=True)
class Built:
    """An image whose files are stored, and that is ready to be recorded as a version."""

    project: Project
    mrenclave: str
    image: str
    base: str
    simulation_only: bool
    footprints: Mapping[str, int]
    signature: bytes  # the broker's SIGSTRUCT
    upload: dict[str, str]
    blobs: Collection[str]  # includes the blobs of the base image


def versions(tx: Transaction, reference: str, *, deleted_too: bool = False) -> list[AgentVersion]:
    """All versions of NAME, newest first, or the one that NAME@PREFIX picks."""
    name, pinned, prefix = reference.partition("@")
    agent, hint = named(tx, name), f"See `strongroom agent list {name}`."
    if pinned and not re.fullmatch("[0-9a-fA-F]{1,64}", prefix):
        message = f"{quoted(prefix)} is not the start of a measurement."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    exact = measured(tx, prefix.lower())
    found = [
        version
        for version in ([exact] if exact else tx.where(AgentVersion, agent_id=agent.id))
        if version.agent_id == agent.id
        and version.mrenclave.startswith(prefix.lower())
        and (deleted_too or not version.deleted)
    ]
    if not found and (deleted_too or agent.newest):
        raise StrongroomError(Code.NOT_FOUND, f"There is no version {reference}.", hint)
    if not found:
        message = f"Every version of {name} has been deleted."
        raise StrongroomError(Code.NOT_FOUND, message, "Add one with `strongroom agent add`.")
    if pinned and len(found) > 1:
        message = f"{reference} matches {len(found)} versions."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Give more digits of the measurement."
        )
    return _newest_first(found)


def one_version(tx: Transaction, reference: str, *, deleted_too: bool = False) -> AgentVersion:
    """The newest version of NAME, or the one that NAME@PREFIX picks."""
    agent = tx.find_by(Agent, name=reference)
    newest = agent and measured(tx, agent.newest)
    return newest or versions(tx, reference, deleted_too=deleted_too)[0]


def versions_among(tx: Transaction, name: str, measurements: Iterable[str]) -> list[AgentVersion]:
    """The agent's versions with these measurements, newest first, without deleted ones."""
    found = filter(None, (measured(tx, mrenclave) for mrenclave in measurements))
    return _newest_first(
        version for version in found if version.name == name and not version.deleted
    )


def measured(tx: Transaction, mrenclave: str) -> AgentVersion | None:
    """The version with this measurement, even if it has been deleted."""
    return tx.find(AgentVersion, mrenclave)


def name_of(tx: Transaction, agent_id: str) -> str:
    return agent.name if (agent := tx.find(Agent, agent_id)) else ""


def is_suspended(tx: Transaction, version: AgentVersion) -> bool:
    return has_suspension(tx, version.agent_id) or has_suspension(tx, version.mrenclave)


def has_suspension(tx: Transaction, target: str) -> bool:
    """`target` is an agent's id, or one version's measurement."""
    return bool(tx.find(Suspension, target))


def require_not_deleted(tx: Transaction, version: AgentVersion) -> None:
    """Raises if the version has been deleted since the caller read its record."""
    if tx.get(AgentVersion, version.mrenclave).deleted:
        message = f"{version.name}@{version.mrenclave[:16]} has been deleted."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom agent list`.")


def deleted_among(tx: Transaction, digests: Iterable[str]) -> set[str]:
    """Which of these image files were deleted together with their versions."""
    return {digest for digest in digests if tx.find(DeletedFile, digest)}


def differ_in_base_alone(old: AgentVersion, new: AgentVersion) -> bool:
    """Whether both were built from the same upload on different bases.

    Only those two inputs determine an image.
    """
    return bool(old.upload and old.upload == new.upload and old.base != new.base)


def require_author(tx: Transaction, name: str) -> Agent | None:
    """The agent, if the actor is one of its authors. None if the name is still free."""
    agent = tx.find_by(Agent, name=name)
    if agent and tx.actor.id not in agent.authors:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"The agent '{name}' belongs to other authors.",
            f"Choose another name, or ask one of them to run `strongroom agent share {name} "
            f"--with {tx.actor.name}`.",
        )
    return agent


def is_stale(tx: Transaction, version: AgentVersion) -> bool:
    return version.base != tx.process.fresh_base


def register(tx: Transaction, built: Built) -> AgentVersion:
    name = built.project.name
    agent = require_author(tx, name) or tx.put(Agent(new_id("agent"), name, (tx.actor.id,)))
    return add_version(tx, built, agent.id, tx.actor.id)


def add_version(
    tx: Transaction, built: Built, agent_id: str, author_id: str, **logged: str
) -> AgentVersion:
    """Records the built image as the agent's newest version."""
    mrenclave, project = built.mrenclave, built.project
    tx.drop(*(tx.find(DeletedFile, digest) for digest in built.blobs))
    if not (known := measured(tx, mrenclave)) or known.deleted:
        require_room(tx.count(AgentVersion, author_id=author_id), MAX_VERSIONS, "versions")
        version = AgentVersion(
            mrenclave=mrenclave,
            position=0,
            agent_id=agent_id,
            name=project.name,
            label=project.version,
            image=built.image,
            base=built.base,
            upload=sha256(canonical(built.upload)),
            simulation_only=built.simulation_only,
            sigstruct=built.signature,
            timeout=float(project.settings.timeout),
            memory=project.settings.memory,
            footprints=dict(built.footprints),
            interface=_declared(project.settings.interface),
            author_id=author_id,
            created=tx.now,
        )
        tx.put(version)
    facts = {"name": project.name, "mrenclave": mrenclave, "image": built.image}
    tx.log("agent.added", agent=agent_id, **facts, **logged)
    return make_newest(tx, tx.get(AgentVersion, mrenclave))


def make_newest(tx: Transaction, version: AgentVersion) -> AgentVersion:
    tx.update(tx.get(Agent, version.agent_id), newest=version.mrenclave)
    return tx.update(version, position=tx.next_number("agent version"))


def to_be_signed(tx: Transaction, request: pb.SignAgentVersionRequest) -> AgentVersion:
    require_author(tx, named(tx, request.name).name)
    return one_version(tx, f"{request.name}@{sigstruct.read(request.sigstruct).mrenclave.hex()}")


def sign_agent_version(
    tx: Transaction, request: pb.SignAgentVersionRequest, manifest: bytes
) -> pb.SignAgentVersionResponse:
    version, signed = to_be_signed(tx, request), sigstruct.read(request.sigstruct)
    sigstruct.read_for(request.sigstruct, signed.mrenclave, manifest)
    version = tx.update(version, sigstruct=request.sigstruct)
    tx.log("agent.signed", mrenclave=version.mrenclave, mrsigner=signed.mrsigner.hex())
    return pb.SignAgentVersionResponse(agent_version=describe(tx, version))


def get_agent_version(
    tx: Transaction, request: pb.GetAgentVersionRequest
) -> pb.GetAgentVersionResponse:
    reference = request.agent
    if reference.startswith("@"):
        if not (version := measured(tx, reference[1:].lower())):
            message = f"No agent has the measurement {quoted(reference[1:])}."
            raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom agent list`.")
        reference = version.name + reference
    found = one_version(tx, reference, deleted_too=request.include_deleted)
    return pb.GetAgentVersionResponse(agent_version=describe(tx, found))


def add_agent_author(
    tx: Transaction, request: pb.AddAgentAuthorRequest
) -> pb.AddAgentAuthorResponse:
    require_author(tx, (agent := named(tx, request.name)).name)
    if (author := identities.resolve_for_grant(tx, request.author)).id not in agent.authors:
        tx.update(agent, authors=(*agent.authors, author.id))
        tx.log("agent.shared", agent=agent.id, identity=author.id)
    return pb.AddAgentAuthorResponse()


def named(tx: Transaction, name: str) -> Agent:
    if agent := tx.find_by(Agent, name=name):
        return agent
    raise names.unknown(tx, Agent, "agent", name)


def _newest_first(found: Iterable[AgentVersion]) -> list[AgentVersion]:
    return sorted(found, key=lambda version: version.position, reverse=True)


def _declared(interface: Interface | None) -> dict[str, object] | None:
    """The interface as the fields of an AgentInterface message."""
    if interface is None:
        return None
    return {
        "description": interface.description,
        "inputs": interface.inputs,
        "task_schema": interface.task_schema,
    }


def describe(tx: Transaction, version: AgentVersion) -> pb.AgentVersion:
    signed = sigstruct.read(version.sigstruct)
    return pb.AgentVersion(
        agent_id=version.agent_id,
        name=version.name,
        version=version.label,
        mrenclave=version.mrenclave,
        mrsigner=signed.mrsigner.hex(),
        product_id=signed.product_id,
        svn=signed.svn,
        suspended=is_suspended(tx, version),
        agent_suspended=has_suspension(tx, version.agent_id),
        version_suspended=has_suspension(tx, version.mrenclave),
        image=version.image,
        base=version.base,
        stale=is_stale(tx, version),
        simulation_only=version.simulation_only,
        author=identities.name_of(tx, version.author_id),
        create_time=timestamp(version.created),
        delete_time=timestamp(version.deleted),
        interface=pb.AgentInterface(**version.interface) if version.interface else None,
    )
