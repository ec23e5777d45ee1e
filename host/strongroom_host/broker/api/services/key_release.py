"""KeyReleaseService: releases to enclaves that the broker did not launch."""

import asyncio

from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_host.broker.core.catalog import collateral
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.runs import downloads, key_release
from strongroom_host.broker.data import key_releases
from strongroom_host.broker.data.files import read_chunks
from strongroom_host.broker.execution.collateral_supply import with_collateral
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.key_release_pb2 import ReleaseKeyRequest, ReleaseKeyResponse
from strongroom_wire.age.payload import chunk_count
from strongroom_wire.channel import MAX_CHUNKS


async def release_key(rpc: Rpc, request: ReleaseKeyRequest) -> None:
    store, keys = rpc.broker.store, rpc.broker.keys
    issued, outcome = await rpc.transact(key_releases.answer, keys, request)
    if isinstance(outcome, collateral.CollateralMissing):
        outcome = await with_collateral(
            store,
            rpc.broker.supply,
            lambda: rpc.transact(key_releases.release, keys, request, issued),
        )
    if isinstance(outcome, StrongroomError):
        raise outcome
    (permitted, sealed), segments = outcome, list[Segment]()
    question = permitted.question
    if not sealed:
        sealed, segments = await rpc.consult(key_releases.of_a_dataset, keys, request, permitted)
        await rpc.consult(downloads.require_still_permitted, question)
    for reply in key_releases.in_replies(sealed):
        await rpc.context.write(reply)
    for segment in segments:
        for first in range(0, chunk_count(segment.size), MAX_CHUNKS):
            chunks = await asyncio.to_thread(
                read_chunks, segment, first, MAX_CHUNKS, store.datasets
            )
            await rpc.consult(downloads.require_still_permitted, question)
            await rpc.context.write(ReleaseKeyResponse(chunks=chunks))


HANDLERS: dict[str, Handler] = {
    "CreateChallenge": lambda rpc, request: rpc.transact(key_release.create_challenge, request),
    "ReleaseKey": release_key,
}
