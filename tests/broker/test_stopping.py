"""The gRPC server's stop, which the store's closing and the loop's end both follow."""

import asyncio

import grpc
from grpc_health.v1 import health_pb2

from strongroom_host.broker.api.dispatch import Route
from strongroom_host.broker.api.server import GrpcServer

CHECK = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name["Check"]


def stopped_during_a_call(clean_up):
    """Whether a call that the stop cancelled had ended when the stop returned."""

    async def story():
        begun, ended = asyncio.Event(), asyncio.Event()

        async def serve(*_):
            begun.set()
            try:
                await asyncio.Future()
            finally:
                await clean_up()
                ended.set()

        server = GrpcServer([route := Route(CHECK, serve)])
        port = await server.start("", grpc.local_server_credentials())
        with grpc.secure_channel(f"127.0.0.1:{port}", grpc.local_channel_credentials()) as channel:
            call = channel.unary_unary(route.path).future(b"")
            await begun.wait()
            await server.stop(0)
            call.cancel()
            return ended.is_set()

    return asyncio.run(story())


def test_it_waits_for_the_calls_that_it_cancels():
    assert stopped_during_a_call(lambda: asyncio.sleep(0.05))


def test_it_does_not_wait_for_ever():
    assert not stopped_during_a_call(asyncio.Future)
