"""A broker's services, with its errors as StrongroomError."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import grpc

from strongroom._broker.traces import TracedChannel
from strongroom._sso.profile import Renewal, SignedIn
from strongroom_proto.transport import Credentials, connect, connect_renewing, translate
from strongroom_proto.v1.agent_pb2_grpc import AgentServiceStub
from strongroom_proto.v1.approval_pb2_grpc import ApprovalServiceStub
from strongroom_proto.v1.attestation_pb2_grpc import AttestationServiceStub
from strongroom_proto.v1.broker_pb2_grpc import BrokerServiceStub
from strongroom_proto.v1.custody_pb2_grpc import CustodyServiceStub
from strongroom_proto.v1.dataset_pb2_grpc import DatasetServiceStub
from strongroom_proto.v1.destination_pb2_grpc import DestinationServiceStub
from strongroom_proto.v1.identity_pb2_grpc import IdentityServiceStub
from strongroom_proto.v1.key_release_pb2_grpc import KeyReleaseServiceStub
from strongroom_proto.v1.keys_pb2_grpc import KeysServiceStub
from strongroom_proto.v1.lifecycle_pb2_grpc import LifecycleServiceStub
from strongroom_proto.v1.log_pb2_grpc import LogServiceStub
from strongroom_proto.v1.policy_pb2_grpc import PolicyServiceStub
from strongroom_proto.v1.pool_pb2_grpc import PoolServiceStub
from strongroom_proto.v1.pseudonym_pb2_grpc import PseudonymServiceStub
from strongroom_proto.v1.review_pb2_grpc import ReviewServiceStub
from strongroom_proto.v1.run_pb2_grpc import RunServiceStub
from strongroom_proto.v1.secret_pb2_grpc import SecretServiceStub
from strongroom_proto.v1.session_pb2_grpc import SessionServiceStub

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class Connection:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        if isinstance(credentials, SignedIn) and credentials.saved:
            renewal = Renewal(credentials, credentials.saved)
            self.channel = connect_renewing(credentials, partial(self._renewed, renewal))
        else:
            self.channel = connect(credentials)
        traced = cast(grpc.Channel, TracedChannel(self.channel))
        self.agents = AgentServiceStub(traced)
        self.approvals = ApprovalServiceStub(traced)
        self.destinations = DestinationServiceStub(traced)
        self.attestation = AttestationServiceStub(traced)
        self.broker = BrokerServiceStub(traced)
        self.datasets = DatasetServiceStub(traced)
        self.identities = IdentityServiceStub(traced)
        self.key_release = KeyReleaseServiceStub(traced)
        self.log = LogServiceStub(traced)
        self.policies = PolicyServiceStub(traced)
        self.custody = CustodyServiceStub(traced)
        self.keys = KeysServiceStub(traced)
        self.review = ReviewServiceStub(traced)
        self.lifecycle = LifecycleServiceStub(traced)
        self.pools = PoolServiceStub(traced)
        self.pseudonyms = PseudonymServiceStub(traced)
        self.sessions = SessionServiceStub(traced)
        self.runs = RunServiceStub(traced)
        self.secrets = SecretServiceStub(traced)

    def _renewed(self, renewal: Renewal) -> Credentials:
        self.credentials = renewal.current()
        return self.credentials

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.channel.close()
        if isinstance(error, grpc.RpcError):
            raise translate(error, self.credentials.address, self.credentials.sealed) from None

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise translate(error, self.credentials.address, self.credentials.sealed) from None


def pages(method: Callable[[_Request], _Response], request: _Request) -> Iterator[_Response]:
    paged: Any = request
    while True:
        yield (response := method(request))
        paged.page_token = getattr(response, "next_page_token", "")
        if not paged.page_token:
            return


def stream(
    method: Callable[[Iterator[_Request]], _Response], requests: Iterable[_Request]
) -> _Response:
    """gRPC would log and hide an error in making the requests, such as an unreadable file."""
    failures: list[Exception] = []

    def guarded() -> Iterator[_Request]:
        try:
            yield from requests
        except Exception as failure:
            failures.append(failure)  # the stream ends with no commit, which the broker refuses

    try:
        return method(guarded())
    except grpc.RpcError:
        if failures:
            raise failures[0] from None
        raise
