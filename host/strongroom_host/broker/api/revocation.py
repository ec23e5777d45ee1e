"""For RPCs that take a permission away, and so stop live runs."""

from collections.abc import Callable
from typing import TypeVar

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.core.governance.stop_button import Stopped
from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.store.batch import StoreTransaction

_T = TypeVar("_T")


async def change_and_stop_runs(
    rpc: Rpc, change: Callable[[StoreTransaction], tuple[_T, Stopped]]
) -> _T:
    """Only for an `uninterrupted` handler, or an ended run could keep its channel."""

    def everywhere(tx: StoreTransaction) -> tuple[_T, Stopped]:
        changed = change(tx)
        sessions.end_unpermitted_elsewhere(tx)
        return changed

    response, stopped = await rpc.consult(everywhere)
    await close_channels(rpc, stopped)
    return response


async def close_channels(rpc: Rpc, stopped: Stopped) -> None:
    for run_id, reason in stopped.items():
        rpc.broker.runner.stop(run_id, reason)
    await rpc.broker.runner.follower.catch_up()  # so that sessions and pools end by the reply
