"""The floor and the ceiling that an admin has set for an agent's warm pool."""

from dataclasses import dataclass

from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.records.catalog import AgentVersion, PoolSize
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.broker.settings.broker import MAX_POOL
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import pool_pb2 as pb


@dataclass(frozen=True)
class Bounds:
    agent_id: str
    name: str
    floor: int
    ceiling: int
    newest: AgentVersion | None  # the newest version that is not suspended


def every(tx: Transaction) -> list[Bounds]:
    found = []
    for size in tx.every(PoolSize):
        versions = agents.versions(tx, name := agents.name_of(tx, size.id))
        newest = next(
            (version for version in versions if not agents.is_suspended(tx, version)), None
        )
        found.append(Bounds(size.id, name, size.floor, size.ceiling, newest))
    return found


def set_pool(tx: Transaction, request: pb.SetPoolRequest) -> pb.Pool:
    if "@" in request.agent:
        message = "A pool's bounds apply to all versions of an agent."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Give the agent's name without @MRENCLAVE."
        )
    agent_id, floor = agents.one_version(tx, request.agent).agent_id, request.floor
    usual = max(tx.settings.pool_ceiling, floor)
    ceiling = request.ceiling if request.HasField("ceiling") else usual
    if not 0 <= floor <= ceiling <= MAX_POOL:
        message = f"A floor of {floor} and a ceiling of {ceiling} are not valid bounds."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, f"Keep 0 <= floor <= ceiling <= {MAX_POOL}."
        )
    tx.drop(tx.find(PoolSize, agent_id))
    if request.HasField("floor") or request.HasField("ceiling"):
        tx.put(PoolSize(agent_id, floor, ceiling))
    tx.log("pool.changed", agent=agent_id, floor=floor, ceiling=ceiling)
    return pb.Pool(agent=request.agent, floor=floor, ceiling=ceiling)
