"""Errors as they travel: a google.rpc.Status whose ErrorInfo has the reason and the hint."""

from datetime import timedelta

from google.rpc import code_pb2, error_details_pb2, status_pb2

from strongroom_proto.errors import DOMAIN, Code, StrongroomError

TRAILER = "grpc-status-details-bin"

# Clients drop trailers over 8 KiB. The message travels twice, once percent-encoded.
_MAX_TEXT = 1200


def clip(text: str) -> str:
    encoded = text.encode(errors="replace")
    return encoded[:_MAX_TEXT].decode(errors="ignore") + "..." * (len(encoded) > _MAX_TEXT)


def encode(error: StrongroomError) -> bytes:
    info = error_details_pb2.ErrorInfo(
        reason=error.code.name, domain=DOMAIN, metadata={"hint": clip(error.hint)}
    )
    if error.run_id:
        info.metadata["run_id"] = error.run_id
    status = status_pb2.Status(
        code=code_pb2.Code.Value(error.code.status), message=clip(error.message)
    )
    status.details.add().Pack(info)
    if error.retry_after is not None:
        delay = timedelta(seconds=error.retry_after)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    return bytes(status.SerializeToString())


def decode(trailer: bytes) -> StrongroomError:
    status = status_pb2.Status.FromString(trailer)
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status.details:
        detail.Unpack(info)
        detail.Unpack(retry)
    error = StrongroomError(
        Code.__members__.get(info.reason, Code.INTERNAL),
        status.message,
        info.metadata.get("hint", ""),
        info.metadata.get("run_id", ""),
    )
    if retry.HasField("retry_delay"):
        error.retry_after = error.details["retry_after"] = retry.retry_delay.ToMilliseconds() / 1000
    return error
