"""One connection to one broker. All calls share it, so a load balancer cannot part them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import grpc

from strongroom_host.worker.brokers import Address
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import Credentials, connect_at, translate
from strongroom_proto.v1 import broker_pb2, broker_pb2_grpc, worker_pb2_grpc
from strongroom_proto.v1 import worker_pb2 as pb

log = logging.getLogger("strongroom.worker")

_REPORT_SECONDS, _ANSWER_SECONDS, _SILENT_SECONDS = 1, 5, 8


class Link:
    def __init__(self, credentials: Credentials, address: Address) -> None:
        self.credentials, self.address = credentials, address
        self.channel = connect_at(replace(credentials, address=address.name), address.target)
        self.stub = worker_pb2_grpc.WorkerServiceStub(self.channel)
        self.pulse: pb.Pulse | None = None  # the latest
        self.draining = False
        self.ended: deque[str] = deque()  # the ids of enclaves, until they are reported
        self._heard = time.monotonic()
        self._news, self._closed = threading.Event(), threading.Event()

    def is_simulated(self) -> bool:
        status = broker_pb2_grpc.BrokerServiceStub(self.channel).GetStatus
        return status(broker_pb2.GetStatusRequest(), timeout=_ANSWER_SECONDS).simulated

    def orders(self, claims: pb.AttachRequest, patient: bool) -> Iterator[pb.AttachResponse]:
        """Until the broker lets this worker go, or falls silent and it is not `patient`."""
        self._heard = time.monotonic()
        if not patient:
            threading.Thread(target=self._listen, daemon=True).start()
        for order in self.stub.Attach(self._reports(claims)):
            self._heard = time.monotonic()
            if order.HasField("pulse"):
                self.pulse = order.pulse
            yield order

    def download(self, image: str, digest: str) -> Iterator[bytes]:
        request = pb.FetchImageFileRequest(image=image, sha256=digest)
        try:
            yield from (piece.data for piece in self.stub.FetchImageFile(request))
        except grpc.RpcError as failure:
            raise translate(failure, self.address.name) from None
        except ValueError:  # the channel is closed
            raise StrongroomError(
                Code.BROKER_UNREACHABLE, "The connection to the broker was closed."
            ) from None

    def drain(self) -> None:
        self.draining = True
        self._news.set()

    def close(self) -> None:
        """Ends every stream, and so every enclave."""
        self._closed.set()
        self._news.set()
        self.channel.close()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def _reports(self, claims: pb.AttachRequest) -> Iterator[pb.AttachRequest]:
        while not self.closed:
            self._news.clear()
            claims.draining = self.draining
            claims.ended_enclaves[:] = [self.ended.popleft() for _ in range(len(self.ended))]
            yield claims
            self._news.wait(_REPORT_SECONDS)

    def _listen(self) -> None:
        while not self._closed.wait(_REPORT_SECONDS):
            if time.monotonic() > self._heard + _SILENT_SECONDS:
                log.warning("%s has been silent for %d s.", self.address.target, _SILENT_SECONDS)
                self.close()
