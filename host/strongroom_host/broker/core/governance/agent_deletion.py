"""Deleting a version of an agent that has never been given a task or a key.

Any other version is kept permanently, because receipts refer to what its code did with data.
"""

from collections.abc import Collection
from dataclasses import dataclass

from strongroom_attestation.log.fold import Count
from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.governance import grant_requests
from strongroom_host.broker.core.governance.stop_button import Stopped, stop
from strongroom_host.broker.core.records.catalog import Agent, AgentVersion, DeletedFile, PoolSize
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN


@dataclass(frozen=True)
class Files:
    own: set[str]  # the digests that nothing else needs
    kept: list[str]  # source paths that stay, because other versions share them
    other_images: Collection[str]  # the images that this version was compared with


def choose(tx: Transaction, reference: str) -> AgentVersion:
    if "@" not in reference:
        hint = f"Write NAME@MRENCLAVE, from `strongroom agent list {reference[:64]}`."
        raise StrongroomError(Code.INVALID_ARGUMENT, "Say which version to delete.", hint)
    (version,) = agents.versions(tx, reference)
    if not tx.actor.has(ROLE_ADMIN):
        agents.require_author(tx, version.name)
    if tx.count(Count, name=version.mrenclave):
        name = f"{version.name}@{version.mrenclave[:16]}"
        raise StrongroomError(
            Code.CONFLICT,
            f"{name} has been given a task or a key, so its image is kept for auditors.",
            f"Stop it with `strongroom agent suspend {name}`, and replace any secret in it.",
        )
    return version


def record(tx: Transaction, version: AgentVersion, files: Files) -> Stopped | None:
    """Records the deletion.

    Returns None if a version was added after `files` was computed, because that version may share
    some of the files.
    """
    mrenclave = choose(tx, f"{version.name}@{version.mrenclave}").mrenclave
    others = [
        version
        for version in tx.values(AgentVersion)
        if not version.deleted and version.mrenclave != mrenclave
    ]
    if {other.image for other in others}.difference(files.other_images):
        return None
    error = StrongroomError(Code.NOT_FOUND, f"The version was deleted by {tx.actor.name}.")
    stopped = stop(tx, [run.id for run in tx.every(Run) if run.mrenclave == mrenclave], error)
    grant_requests.withdraw_all_for(tx, mrenclave)
    tx.next_number("deletion")
    tx.update(version, deleted=tx.now, interface=None, upload="")
    own = (other for other in others if other.agent_id == version.agent_id)
    newest = max(own, key=lambda other: other.position, default=None)
    tx.update(tx.get(Agent, version.agent_id), newest=newest.mrenclave if newest else "")
    if not newest:
        tx.drop(tx.find(PoolSize, version.agent_id))
    for digest in files.own:
        tx.put(DeletedFile(digest))
    facts = {"agent": version.agent_id, "mrenclave": mrenclave, "image": version.image}
    tx.log("agent.deleted", name=version.name, **facts)
    sessions.end_unpermitted_elsewhere(tx)
    return stopped
