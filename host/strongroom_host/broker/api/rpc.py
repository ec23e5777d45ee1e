"""What a handler is given."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import grpc
from google.protobuf.message import Message

from strongroom_host.broker.api.rates import Rates
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.data.listings import Listings
from strongroom_host.broker.execution.runner import Runner
from strongroom_host.broker.execution.shielding import shielded
from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations.members import Members
from strongroom_host.broker.operations.peers import Peers
from strongroom_host.broker.operations.readiness import Readiness
from strongroom_host.broker.operations.receipts import Receipts
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store, Work
from strongroom_host.broker.trust.collateral_source import Supply
from strongroom_host.broker.trust.companies import Companies
from strongroom_host.broker.trust.issuers import Issuers
from strongroom_host.image.base import Base
from strongroom_host.image.built import Builder
from strongroom_proto.errors import Code, StrongroomError

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Broker:
    folder: Path
    store: Store
    keys: Keys
    companies: Companies
    issuers: Issuers
    supply: Supply
    bases: dict[str, Base]  # that agents may be built on, with the default first
    workers: Workers
    runner: Runner
    builder: Builder
    rates: Rates
    members: Members
    peers: Peers
    readiness: Readiness
    receipts: Receipts
    draining: asyncio.Event  # it is about to stop, and takes no new work
    stewards: Stewards | None = None  # if it is sealed

    listings: Listings = field(default_factory=Listings)
    passed_on: set[object] = field(default_factory=set)  # calls that other brokers are serving
    # Builds and checks of uploads take long, and must leave threads free for runs' reads.
    slow_work: Executor = field(default_factory=lambda: ThreadPoolExecutor(4, "uploads"))


@dataclass(frozen=True)
class Rpc:
    broker: Broker
    actor: Actor  # authenticated, and of a role that this RPC admits
    context: "grpc.aio.ServicerContext[Any, Any]"
    forwarded: bool  # by another broker, and so never again

    @property
    def certificate(self) -> str:
        """The connection's, in PEM."""
        (certificate,) = self.context.auth_context()["x509_pem_cert"]
        return certificate.decode()

    async def transact(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        return await self.broker.store.transact(self.actor, work, *arguments, **options)

    async def consult(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        return await self.broker.store.consult(self.actor, work, *arguments, **options)

    async def at_length(
        self, work: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> _T:
        return await asyncio.wrap_future(self.broker.slow_work.submit(work, *arguments, **options))

    async def send_headers(self) -> None:
        """For a stream whose writes may be cancelled.

        Headers otherwise go with the first write. If that is cancelled, gRPC sends them again with
        the status, which fails, and the stream stays open.
        """
        await self.context.send_initial_metadata(())

    async def read(self) -> Any:
        """The next request of a stream, or None at its end."""
        request = await self.context.read()
        return None if request is grpc.aio.EOF else request


Handler = Callable[[Rpc, Any], Awaitable[Any]]


def require_understood(request: Message) -> None:
    """A later client's field may be a limit, which must not be dropped without a word."""
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        message = "The request has a field that this release of the broker does not know."
        hint = "Leave out the newer option, or have the operator upgrade the broker."
        raise StrongroomError(Code.UNSUPPORTED, message, hint)


def transactional(work: Callable[[StoreTransaction, Any], Any]) -> Handler:
    """For an RPC that is one transaction, and opens nothing that is stored wrapped."""
    return lambda rpc, request: rpc.consult(work, request)


def with_keys(work: Callable[[StoreTransaction, Keys, Any], Any]) -> Handler:
    return lambda rpc, request: rpc.consult(work, rpc.broker.keys, request)


def uninterrupted(handler: Handler) -> Handler:
    """A change commits even if its client leaves, so what must follow it has to run too."""
    return lambda rpc, request: shielded(handler(rpc, request))
