"""A client that leaves while its change is committing."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

from strongroom_host.broker.api.services.destination import delete_destination
from strongroom_host.broker.api.services.identity import revoke_identity
from strongroom_proto.v1.identity_pb2 import RevokeIdentityResponse


def leave_during(handler, broker, outcome):
    async def scene():
        begun, committed = asyncio.Event(), asyncio.Event()

        async def transact(*_):
            begun.set()
            await committed.wait()
            return outcome

        call = asyncio.ensure_future(
            handler(MagicMock(broker=broker, transact=transact), MagicMock())
        )
        await begun.wait()
        call.cancel()
        await asyncio.wait([call])
        committed.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(scene())


def test_revoked_identity_still_loses_its_runs():
    broker = MagicMock()
    leave_during(revoke_identity, broker, RevokeIdentityResponse(identity={"id": "id-1"}))
    assert [it.args[0] for it in broker.runner.stop_all_of.call_args_list] == ["id-1"]


def test_deleted_destination_still_loses_its_calls():
    broker, run = MagicMock(), MagicMock()
    broker.runner.active, broker.runner.senders = {"run-1": run}, AsyncMock()
    leave_during(delete_destination, broker, "dest-1")
    run.drop_calls_to.assert_called_once_with("dest-1")
