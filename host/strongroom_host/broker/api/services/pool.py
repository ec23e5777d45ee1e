"""PoolService: warm pools."""

from google.protobuf.message import DecodeError

from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_host.broker.core.governance import pool_bounds
from strongroom_proto.v1 import pool_pb2 as pb


async def set_pool(rpc: Rpc, request: pb.SetPoolRequest) -> pb.SetPoolResponse:
    bounds = await rpc.transact(pool_bounds.set_pool, request)
    await rpc.broker.runner.follower.catch_up()
    found = (pool for pool in rpc.broker.runner.pools.describe() if pool.agent == request.agent)
    return pb.SetPoolResponse(pool=next(found, bounds))


async def list_pools(rpc: Rpc, _: object) -> pb.ListPoolsResponse:
    pools = {pool.agent: pool for pool in rpc.broker.runner.pools.describe()}
    for peer in rpc.broker.members.peers:
        try:
            reported = pb.ListPoolsResponse.FromString(peer.pools)
        except DecodeError:  # nothing vouches for a broker's row
            continue
        for theirs in reported.pools:
            if (total := pools.setdefault(theirs.agent, theirs)) is not theirs:
                total.wanted += theirs.wanted
                total.ready += theirs.ready
                total.starting += theirs.starting
                total.problem = total.problem or theirs.problem
    return pb.ListPoolsResponse(pools=[pools[agent] for agent in sorted(pools)])


HANDLERS: dict[str, Handler] = {
    "SetPool": set_pool,
    "ListPools": list_pools,
}
