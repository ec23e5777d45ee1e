"""The worker's connection to its broker."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, cast

import grpc
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from strongroom_attestation.simulation.processor import Processor
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_host.worker import backends, memory
from strongroom_host.worker.enclave import Enclave
from strongroom_host.worker.images import Images
from strongroom_host.worker.options import Options
from strongroom_proto.errors import Code
from strongroom_proto.transport import Credentials, connect, translate
from strongroom_proto.v1 import (
    agent_pb2,
    agent_pb2_grpc,
    broker_pb2,
    broker_pb2_grpc,
    worker_pb2,
    worker_pb2_grpc,
)

_RETRY_SECONDS = 0.2


class Worker:
    def __init__(self, credentials: Credentials, options: Options) -> None:
        self._address, self._options = credentials.address, options
        self._backend = backends.prepare(
            options.backend or backends.default(), JailKind(options.jail)
        )
        self._jail = Jail.prepare(JailKind(options.jail))
        channel = connect(credentials)
        self._broker = worker_pb2_grpc.WorkerServiceStub(channel)
        self._status = broker_pb2_grpc.BrokerServiceStub(channel)
        self._agents = agent_pb2_grpc.AgentServiceStub(channel)
        self._images = Images(Path(options.folder), self._download)

    def run(self) -> NoReturn:
        """Serve until the broker refuses this worker. Its enclaves die with it."""
        while True:
            try:
                self._attach()
            except grpc.RpcError as failure:
                error = translate(failure, self._address)
                if error.code not in (Code.BROKER_UNREACHABLE, Code.INTERRUPTED, Code.CANCELLED):
                    raise error from None
            time.sleep(_RETRY_SECONDS)

    def _attach(self) -> None:
        request = worker_pb2.AttachRequest(
            backend=self._backend.name,
            jail=self._jail.kind,
            slots=self._options.slots,
            memory_bytes=self._options.memory or memory.for_enclaves(self._backend.name),
            weaknesses=self._jail.weaknesses,
        )
        status = self._status.GetStatus(broker_pb2.GetStatusRequest(), wait_for_ready=True)
        backends.require_fit(self._backend.name, status.simulated)
        processor = None
        for order in self._broker.Attach(request):
            if order.HasField("platform"):
                key = serialization.load_der_private_key(order.platform.pck_key, None)
                processor = Processor(
                    cast(ec.EllipticCurvePrivateKey, key), order.platform.pck_chain
                )
            else:
                enclave = Enclave(order.launch, self._backend, self._jail, self._images, processor)
                threading.Thread(target=enclave.serve, args=[self._broker], daemon=True).start()

    def _download(self, digest: str) -> Iterator[bytes]:
        request = agent_pb2.DownloadImageFileRequest(sha256=digest)
        return (piece.data for piece in self._agents.DownloadImageFile(request))
