"""What all kinds of session share: the request that opens one, and the wait for a call's turn."""

import time
from collections.abc import Mapping

from strongroom._runs.run_calls import by_name
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.session_pb2 import OpenSessionRequest


def open_request(
    agent: str, inputs: Mapping[str, str] | None, expected_mrenclave: str | None
) -> OpenSessionRequest:
    return OpenSessionRequest(
        agent=agent, inputs=by_name(inputs, "inputs"), expected_mrenclave=expected_mrenclave or ""
    )


def time_left(timeout: float | None, since: float) -> float | None:
    """What waiting has left of a timeout. With none left, the call is not to be sent."""
    if timeout is None:
        return None
    if (left := timeout - (time.monotonic() - since)) <= 0:
        raise no_turn()
    return left


def no_turn() -> StrongroomError:
    message = (
        "The deadline passed while the call was waiting for its turn in the session, so it was "
        "not sent."
    )
    hint = "The session is still open. Give a longer timeout, or open another session."
    return StrongroomError(Code.DEADLINE_EXCEEDED, message, hint)


def still_streaming() -> StrongroomError:
    message = "The session's last stream is still open, so this call would wait forever."
    return StrongroomError(Code.BUSY, message, "Read the stream to its end, or call its `wait`.")
