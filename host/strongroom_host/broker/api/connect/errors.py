"""Errors as Connect writes them. They have the same details as gRPC's."""

import base64
from typing import Any

from google.protobuf import json_format
from google.rpc import status_pb2

from strongroom_proto import status
from strongroom_proto.errors import Code, StrongroomError

HTTP_STATUS = {
    "canceled": 499,
    "unknown": 500,
    "invalid_argument": 400,
    "deadline_exceeded": 504,
    "not_found": 404,
    "already_exists": 409,
    "permission_denied": 403,
    "resource_exhausted": 429,
    "failed_precondition": 400,
    "aborted": 409,
    "out_of_range": 400,
    "unimplemented": 501,
    "internal": 500,
    "unavailable": 503,
    "data_loss": 500,
    "unauthenticated": 401,
}


class NotServedError(StrongroomError):
    """A request of a kind that is not served. It depends on nothing in the broker's state."""

    def __init__(self, http_status: int, message: str, hint: str) -> None:
        super().__init__(Code.UNSUPPORTED, message, hint)
        self.http_status = http_status


def http_status_of(error: StrongroomError) -> int:
    return error.http_status if isinstance(error, NotServedError) else HTTP_STATUS[_code_of(error)]


def describe(error: StrongroomError) -> dict[str, Any]:
    encoded, details = status_pb2.Status.FromString(status.encode(error)), []
    for packed in encoded.details:
        readable = json_format.MessageToDict(packed)
        del readable["@type"]
        value = base64.b64encode(packed.value).decode().rstrip("=")
        details.append({"type": packed.TypeName(), "value": value, "debug": readable})
    return {"code": _code_of(error), "message": encoded.message, "details": details}


def _code_of(error: StrongroomError) -> str:
    if isinstance(error, NotServedError):
        return "permission_denied" if error.http_status == 403 else "unimplemented"
    return error.code.status.lower().replace("cancelled", "canceled")
