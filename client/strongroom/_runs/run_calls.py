"""Running an agent, and reading what it left."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc

from strongroom._broker.connection import Connection
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_task
from strongroom_proto.status import error_of
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.log_pb2 import GetCheckpointRequest, GetReceiptRequest
from strongroom_wire.text import utf8_json

# The line that names the exception follows the last indented line of a traceback.
_EXCEPTION = re.compile(r"^ .*\n(\S.*)", re.MULTILINE)


def run(
    broker: Connection,
    spec: pb.RunSpec,
    timeout: float | None,
    proofs: GetCheckpointRequest | None = None,
) -> pb.RunAgentResponse:
    check_task(spec.task_json)
    try:
        with broker.errors():
            return broker.runs.RunAgent(pb.RunAgentRequest(spec=spec, proofs=proofs), timeout)
    except StrongroomError as error:
        raise with_exception(broker, error) from None


class Replies:
    """Those of one StreamRun, which this begins."""

    def __init__(
        self, broker: Connection, request: pb.StreamRunRequest, timeout: float | None
    ) -> None:
        check_task(request.spec.task_json)
        self._broker, self._run_id = broker, ""
        self._call = broker.runs.StreamRun(request, timeout)

    def read(self) -> pb.StreamRunResponse:
        """The last has `done`."""
        try:
            with self._broker.errors():
                reply = next(self._call)
        except StrongroomError as error:
            error.run_id = error.run_id or self._run_id
            raise with_exception(self._broker, error) from None
        self._run_id = reply.run_id
        if reply.HasField("done"):
            with suppress(grpc.RpcError):  # or the broker would count the call as cancelled
                next(self._call, None)
        return reply

    def close(self) -> None:
        self._call.cancel()


def by_name(given: Mapping[str, str] | None, keyword: str) -> Mapping[str, str] | None:
    """Checks a run's `inputs` or `outputs`."""
    if given is None or (
        isinstance(given, Mapping)
        and all(isinstance(text, str) for pair in given.items() for text in pair)
    ):
        return given
    message = f"`{keyword}` must be a dict from the agent's name for each to a dataset's name."
    hint = f'Write {keyword}={{"NAME": "DATASET"}}, even if the two are the same.'
    raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def spec_of(task: object, **fields: Any) -> pb.RunSpec:
    for keyword in ("inputs", "outputs"):
        by_name(fields.get(keyword), keyword)
    try:
        task_json = utf8_json({} if task is None else task).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise StrongroomError(Code.INVALID_ARGUMENT, f"The task is not JSON: {error}.") from None
    return pb.RunSpec(task_json=task_json, **fields)


def read(
    broker: Connection, run_id: str, part: "pb.RunPart.ValueType"
) -> tuple["pb.Format.ValueType", bytes]:
    with broker.errors():
        pieces = list(broker.runs.ReadRun(pb.ReadRunRequest(id=run_id, part=part)))
    return pieces[0].format, b"".join(piece.data for piece in pieces)


def receipt(broker: Connection, receipt_id: str, log_size: int = 0) -> bytes:
    with broker.errors():
        pieces = broker.log.GetReceipt(GetReceiptRequest(id=receipt_id, log_size=log_size))
        return b"".join(piece.data for piece in pieces)


def with_exception(broker: Connection, error: StrongroomError) -> StrongroomError:
    """Say which exception, for a caller whom policy lets see tracebacks."""
    if f"runs logs {error.run_id}`" not in error.hint:
        return error
    message = error.message
    with suppress(StrongroomError):
        _, printed = read(broker, error.run_id, pb.RUN_PART_DIAGNOSTICS)
        if lines := _EXCEPTION.findall(printed.decode(errors="replace")):
            line = lines[-1].removeprefix("strongroom_enclave.results.ResultError: ")
            message = f"{message.rstrip('.')}: {line[:300]}"
    explained = StrongroomError(error.code, message, error.hint, error.run_id)
    explained.details = error.details
    return explained


def raise_if_failed(run: pb.Run) -> None:
    if run.HasField("error"):
        raise error_of(run)
