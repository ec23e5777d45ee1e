"""Finds agent versions that are on stale bases, and records their rebuilt versions."""

from collections import defaultdict
from collections.abc import Sequence

from strongroom_attestation import sigstruct
from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.governance import carried_grants
from strongroom_host.broker.core.records.catalog import Agent, AgentVersion
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN
from strongroom_proto.v1.broker_pb2 import StaleBase


def stale_bases(tx: Transaction) -> list[StaleBase]:
    """Each stale base that the newest version of an agent is on, with the names of those agents."""
    names = defaultdict[str, list[str]](list)
    for agent in tx.values(Agent):
        if (newest := agents.measured(tx, agent.newest)) and agents.is_stale(tx, newest):
            names[newest.base].append(agent.name)
    found = [StaleBase(digest=digest, agents=sorted(listed)) for digest, listed in names.items()]
    return sorted(found, key=lambda base: base.agents[0])


def choose(tx: Transaction, references: Sequence[str]) -> list[AgentVersion]:
    """The versions to rebuild, each agent's oldest first. With no references, takes every agent."""
    is_admin, chosen = tx.actor.has(ROLE_ADMIN), dict[str, AgentVersion]()
    own = tx.values(Agent) if is_admin else tx.where(Agent, authors=tx.actor.id)
    for reference in references or sorted(agent.name for agent in own if agent.newest):
        versions = agents.versions(tx, reference)
        if not is_admin:
            agents.require_author(tx, versions[0].name)
        for version in reversed(versions):
            if not agents.is_stale(tx, version):
                continue
            if not references and agents.is_suspended(tx, version):
                continue
            if version is versions[0] or _is_in_use(tx, version):
                chosen[version.mrenclave] = version
    return list(chosen.values())


def earlier_rebuild(tx: Transaction, old: AgentVersion, base: str) -> AgentVersion | None:
    """The version built from the same upload on `base`, if any.

    Raises if `old` may not be rebuilt.
    """
    if old.base == base:
        raise StrongroomError(Code.CONFLICT, tx.process.stale_default, "Then rebuild again.")
    if agents.is_suspended(tx, old):
        message = (
            f"{old.name}@{old.mrenclave[:16]} is suspended, and rebuilding it would bypass the "
            "suspension."
        )
        raise StrongroomError(
            Code.SUSPENDED, message, "An admin can lift it with `strongroom agent resume`."
        )
    on_base = (version for version in agents.versions(tx, old.name) if version.base == base)
    return next((new for new in on_base if agents.differ_in_base_alone(old, new)), None)


def record(tx: Transaction, old: AgentVersion, built: agents.Built) -> AgentVersion:
    """Adds the new version in the place of the old one, with the same author."""
    agents.require_not_deleted(tx, old)
    if earlier := earlier_rebuild(tx, old, built.base):
        return earlier
    _, later = _position_of(tx, old)
    new = agents.add_version(tx, built, old.agent_id, old.author_id, rebuilds=old.mrenclave)
    for version in later:
        agents.make_newest(tx, version)
    return new


def reuse(tx: Transaction, old: AgentVersion, earlier: AgentVersion) -> pb.RebuildAgentsResponse:
    """Like `record` and then `conclude`, when the upload was built on the default base before."""
    newest, later = _position_of(tx, old)
    if newest.mrenclave != earlier.mrenclave:
        for version in (earlier, *later):
            agents.make_newest(tx, version)
        tx.log(
            "agent.added",
            agent=earlier.agent_id,
            name=earlier.name,
            mrenclave=earlier.mrenclave,
            image=earlier.image,
            rebuilds=old.mrenclave,
        )
    return conclude(tx, old, earlier)


def conclude(tx: Transaction, old: AgentVersion, new: AgentVersion) -> pb.RebuildAgentsResponse:
    """Requests the old version's grants for the new one, and reports what people must still do."""
    response = carried_grants.carry_over(tx, old, new)
    response.old_version.CopyFrom(agents.describe(tx, old))
    response.new_version.CopyFrom(agents.describe(tx, new))
    response.needs_signing = _has_release_key(tx, old) and not _has_release_key(tx, new)
    return response


def _position_of(tx: Transaction, old: AgentVersion) -> tuple[AgentVersion, list[AgentVersion]]:
    """The newest build of the same upload, and the versions that came after it, oldest first.

    A run takes the newest permitted version. So a rebuild must be ordered after every build of its
    upload, or it would never run. It must also stay before any later upload.
    """
    versions = agents.versions(tx, old.name)
    newest = next(
        version
        for version in versions
        if version.mrenclave == old.mrenclave or agents.differ_in_base_alone(old, version)
    )
    return newest, [version for version in reversed(versions) if version.position > newest.position]


def _is_in_use(tx: Transaction, version: AgentVersion) -> bool:
    """A version signed by a release key counts as in use, because no grant needs to name it."""
    return not agents.is_suspended(tx, version) and (
        _has_release_key(tx, version) or bool(carried_grants.policies_naming(tx, version))
    )


def _has_release_key(tx: Transaction, version: AgentVersion) -> bool:
    return sigstruct.read(version.sigstruct).mrsigner.hex() != tx.constants.image_signer
