from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.options import INT32
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.v1.pool_pb2 import ListPoolsRequest, SetPoolRequest

PoolAgent = Annotated[str, typer.Argument(autocompletion=names.agents)]


@command(PROFILE, JSON)
def list_() -> None:
    """List the agents that have their own pool limits, or warm enclaves.

    Examples:
        strongroom pool list
    """
    rows = _pools()
    columns = ["agent", "floor", "ceiling", "wanted", "ready", "starting"]
    output.listing("pools", rows, columns + ["problem"] * any(row["problem"] for row in rows))


@command(PROFILE, JSON)
def show(agent: PoolAgent) -> None:
    """Show an agent's pool, if it has its own limits or warm enclaves.

    Examples:
        strongroom pool show aml
    """
    output.show(names.pick(_pools(), agent, "pool", "agent"))


@command(PROFILE, JSON)
def set_(
    agent: PoolAgent,
    floor: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=INT32,
            help="Keep at least this many warm enclaves, even when idle. [default: 0]",
        ),
    ] = None,
    ceiling: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=INT32,
            help="Keep at most this many warm enclaves. [default: `pool_ceiling` in broker.toml]",
        ),
    ] = None,
) -> None:
    """Set the minimum and maximum size of an agent's pool. Between them, the size follows demand.

    Examples:
        strongroom pool set aml --floor 2 --ceiling 8
    """
    request = SetPoolRequest(agent=agent, floor=floor, ceiling=ceiling)
    with connect() as broker:
        pool = broker.pools.SetPool(request).pool
    text = (
        f"{pool.agent} keeps from {pool.floor} to {pool.ceiling} warm enclaves, as memory allows."
    )
    output.answer(output.plain(pool), text)


def _pools() -> list[names.Row]:
    with connect() as broker:
        return [*map(output.plain, broker.pools.ListPools(ListPoolsRequest()).pools)]
