"""For RPCs that take a permission away, and so stop live runs."""

from collections.abc import Callable
from typing import Any

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.core.governance import stop_button
from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.store.batch import StoreTransaction


async def change_and_stop_runs(
    rpc: Rpc,
    change: Callable[[StoreTransaction, Any], tuple[Any, stop_button.Stopped]],
    request: object,
) -> Any:
    """Must not be cancelled, or an ended run could keep its channel."""

    def everywhere(tx: StoreTransaction) -> tuple[Any, stop_button.Stopped]:
        changed = change(tx, request)
        sessions.end_unpermitted_elsewhere(tx)
        return changed

    response, stopped = await rpc.consult(everywhere)
    for run_id, reason in stopped.items():
        rpc.broker.runner.stop(run_id, reason)
    await rpc.broker.runner.follower.catch_up()  # so that sessions have ended by the reply
    return response
