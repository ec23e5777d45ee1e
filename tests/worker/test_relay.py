"""The broker's end of an enclave's stream, whose ending is what has the worker kill the enclave."""

import asyncio
import gc
from contextlib import nullcontext
from types import SimpleNamespace

import grpc

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.api.services.worker import relay
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_proto.v1 import worker_pb2_grpc


def test_stream_ends_when_its_enclave_is_dropped_during_the_first_write():
    def arrive(_, stream):
        writing = asyncio.ensure_future(stream.write(pb.RelayResponse()))
        asyncio.get_running_loop().call_soon(lambda: (writing.cancel(), stream.done.set()))

    class Service(worker_pb2_grpc.WorkerServiceServicer):
        async def Relay(self, requests, context):
            worker = SimpleNamespace(opening=nullcontext, arrive=arrive)
            broker = SimpleNamespace(
                workers=SimpleNamespace(of=lambda _: worker),
                store=SimpleNamespace(constants=SimpleNamespace(embedded_worker="own")),
            )
            await relay(Rpc(broker, SimpleNamespace(id="own"), context, False), requests)

    async def how_it_ends():
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(Service(), server := grpc.aio.server())
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                call = worker_pb2_grpc.WorkerServiceStub(channel).Relay(timeout=20)
                await call.write(pb.RelayRequest(enclave_id="enclave"))
                async for _ in call:
                    pass
                return await call.code()
        finally:
            await server.stop(None)

    gc.disable()  # a collection would end it too, at some later time
    try:
        assert asyncio.run(how_it_ends()) == grpc.StatusCode.OK
    finally:
        gc.enable()
