"""One enclave: launch it, play its processor, and carry its frames."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import grpc

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.simulation.processor import COMPONENTS, Processor
from strongroom_host.jail.cell import Cell
from strongroom_host.jail.walls import Jail
from strongroom_host.worker.backends import Backend
from strongroom_host.worker.images import Images, LocalImage
from strongroom_proto import tracing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_proto.v1.worker_pb2_grpc import WorkerServiceStub
from strongroom_wire.frames import Frame, Kind, ProtocolError, read_frame, write_frame

log = logging.getLogger("strongroom.worker")


@dataclass(frozen=True)
class Enclave:
    _order: pb.Launch
    _backend: Backend
    _jail: Jail
    _images: Images
    _processor: Processor | None  # None under SGX, where the enclave gets its own quote

    def serve(self, broker: WorkerServiceStub) -> None:
        """Returns when the enclave is gone, which it is as soon as the broker ends the stream."""
        # A call on a channel that has been closed raises ValueError.
        with ExitStack() as cleanup, suppress(grpc.RpcError, ValueError):
            try:
                image, cell = self._launch(cleanup)
            except (StrongroomError, OSError, ValueError) as error:
                list(broker.Relay(iter([self._opening(), _stopped_by(error)])))
                return
            responses: Any = broker.Relay(self._events(cell, image))
            # This thread may be stuck writing to an enclave that has stopped reading.
            responses.add_done_callback(lambda _: cell.kill())
            for response in responses:
                cell.renew(self._order.idle_seconds)
                with suppress(BrokenPipeError):  # the other direction will say why it ended
                    write_frame(cell.stdin, Frame(response.frame.kind & 0xFF, response.frame.body))

    def _launch(self, cleanup: ExitStack) -> tuple[LocalImage, Cell]:
        with tracing.span("launch", self._order.traceparent) as span:
            span.note("strongroom.enclave_id", self._order.enclave_id)
            with tracing.span("image"):
                image = cleanup.enter_context(self._images.using(self._order.image))
            program = self._backend.program(image, self._order.sigstruct, cleanup)
            return image, cleanup.enter_context(Cell(self._jail, program, image.manifest.limits))

    def _opening(self) -> pb.RelayRequest:
        return pb.RelayRequest(enclave_id=self._order.enclave_id)

    def _events(self, cell: Cell, image: LocalImage) -> Iterator[pb.RelayRequest]:
        """gRPC drains this on a thread of its own."""
        yield self._opening()
        try:
            hello = read_frame(cell.stdout)
            cell.confine()
        except (EOFError, ProtocolError, OSError, ValueError) as error:
            with suppress(ValueError, OSError):
                if not cell.killed:  # as it is when the broker no longer wants it
                    yield _stopped_by(OSError(cell.launch_errors() or repr(error)))
            return
        yield _relayed(hello)
        try:
            try:
                yield from map(_relayed, self._frames(cell, image))
            except (EOFError, ProtocolError, BrokenPipeError):
                self._images.check(image)  # a missing file is fatal inside, and so explains it
                yield pb.RelayRequest(stop=cell.stop_reason())
        except StrongroomError as error:
            yield _stopped_by(error)
        except (OSError, ValueError):
            return  # the stream has ended, and the cell was closed under us

    def _frames(self, cell: Cell, image: LocalImage) -> Iterator[Frame]:
        if self._processor:
            bound = read_frame(cell.stdout).expect(Kind.QUOTE_REQUEST)
            report = simulated_report(image.manifest.mrenclave, self._order.sigstruct, bound)
            write_frame(cell.stdin, Frame(Kind.QUOTE, self._processor.quote(report)))
        while True:
            # In simulation nothing guards these files while in use, so look again before answering.
            if (frame := read_frame(cell.stdout)).kind == Kind.OUTCOME and self._processor:
                self._images.check(image)
            yield frame


def simulated_report(mrenclave: bytes, signature: bytes, report_data: bytes) -> Report:
    """The measurement is the launcher's own. The enclave chooses only the report data."""
    signed = sigstruct.read(signature)
    flags = signed.reported_flags
    return Report(
        cpu_svn=bytes(COMPONENTS),
        misc_select=signed.misc_select,
        attributes=flags.to_bytes(8, "little") + signed.xfrm.to_bytes(8, "little"),
        mrenclave=mrenclave,
        mrsigner=signed.mrsigner,
        product_id=signed.product_id,
        svn=signed.svn,
        report_data=report_data,
    )


def _relayed(frame: Frame) -> pb.RelayRequest:
    return pb.RelayRequest(frame=pb.Frame(kind=frame.kind, body=frame.body))


def _stopped_by(error: Exception) -> pb.RelayRequest:
    log.warning("An enclave could not run: %s", error)
    changed = isinstance(error, StrongroomError) and error.code == Code.IMAGE_CHANGED
    return pb.RelayRequest(stop=pb.STOP_IMAGE_CHANGED if changed else pb.STOP_LAUNCH_FAILED)
