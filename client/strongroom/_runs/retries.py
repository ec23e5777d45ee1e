"""Sends a call, and sends it again only if that cannot repeat an effect.

That is so in three cases, and no other:
1. The broker turned it away before it recorded a run: it was busy, or the session had ended.
2. The run's record shows that it ended before its enclave was given the task.
3. It has an idempotency key, so the broker gives the first outcome if there was one. A restore
   can lose the key, so the call then names the broker's history from when it was first sent.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from strongroom._broker.connection import Connection
from strongroom._runs import keeper as keeping
from strongroom._runs.keeper import OUTAGES, PAUSE, Keeper, Member, bounded
from strongroom_proto.errors import FAILED, REFUSED, SESSION_HAS_ENDED, Code, StrongroomError
from strongroom_proto.limits import check_task
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest, GetStatusResponse

Send = Callable[[pb.RunSpec, float | None], pb.RunAgentResponse]  # given the seconds that are left

OF_THE_AGENT = Code.AGENT_FAILED, Code.RESULT_INVALID  # it ran, and its session goes on
LOST_HISTORY = "lost"  # no broker has it, so a call that is sent with it is only looked up
_BEGAN_NOTHING = Code.BUSY, Code.COLLECTED, Code.CONFLICT  # if the error names no run
_MOST_ENDED_SESSIONS = 5  # that one call tries
_T = TypeVar("_T")


def call(
    keeper: Keeper, spec: pb.RunSpec, send: Send, timeout: float | None
) -> pb.RunAgentResponse:
    attempts = Attempts(keeper.broker, spec, timeout, keeper)
    while True:
        with keeper.lease() as ticket:
            try:
                member = ticket.result(bounded(attempts.time_left()))
            except TimeoutError:
                raise keeper.too_late() from None
            left = attempts.time_left()
            try:
                with attempts.in_session(member):
                    return send(spec, left)
            except StrongroomError as error:
                pause = attempts.pause_after(error, member)
        time.sleep(pause)


class Attempts:
    """Those of one call: in a keeper's sessions, or with no keeper in an enclave of its own."""

    def __init__(
        self,
        broker: Connection,
        spec: pb.RunSpec,
        timeout: float | None = None,
        keeper: Keeper | None = None,
    ) -> None:
        check_task(spec.task_json)
        self._broker, self._spec, self._keeper = broker, spec, keeper
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._give_up_at, self._ended_sessions = math.inf, 0

    def time_left(self) -> float | None:
        if (left := self._deadline - time.monotonic()) <= 0 and self._keeper:
            raise self._keeper.too_late()
        return None if left == math.inf else left

    @contextmanager
    def in_session(self, member: Member) -> Iterator[None]:
        """Around the sending. A call with a key goes on at the broker if its answer is lost."""
        self._spec.session_id, earlier = member.session.id, member.may_be_in_a_call
        member.may_be_in_a_call = earlier or bool(self._spec.idempotency_key)
        try:
            yield
        except StrongroomError as error:
            if run_id_of(error) or error.code in _BEGAN_NOTHING or error.code.exit_code != FAILED:
                member.may_be_in_a_call = earlier
            raise
        # An answer to a key may be another session's, so it does not show that this one is free.
        member.may_be_in_a_call = earlier and bool(self._spec.idempotency_key)

    def pause_after(self, error: StrongroomError, member: Member | None = None) -> float:
        """The seconds until the call may be sent again. Raises the error if it may not be."""
        if member and self._spec.idempotency_key and (run_id_of(error) or error.code in OUTAGES):
            self._spec.history = self._spec.history or member.history  # as it may have run
        try:
            pause = self._pause(error, member)
        except StrongroomError as unanswered:  # so what became of the call is not known
            pause = self._in_an_outage() if self._may_ask_again(unanswered) else None
        if self._keeper and member and error.code not in (*OF_THE_AGENT, Code.BUSY):
            self._keeper.suspect(None if error.code in OUTAGES else member)
        if pause is None or time.monotonic() + pause >= self._deadline:
            raise error
        return pause

    def _pause(self, error: StrongroomError, member: Member | None) -> float | None:
        run_id, is_busy = run_id_of(error), error.code == Code.BUSY
        if not run_id:
            if is_busy and (error.retry_after is not None or self._spec.idempotency_key):
                return error.retry_after or PAUSE
            if self._keeper and member and _was_turned_away(error, member):
                self._keeper.drop(member)
                return self._in_another_session()
            return self._in_an_outage() if self._may_ask_again(error) else None
        is_refused = error.code.exit_code == REFUSED and error.code != Code.APPROVAL_REFUSED
        if not (is_refused or is_busy or error.code in OUTAGES):
            return None
        if not ended_before_release(self._broker, run_id):
            return None
        if not is_refused:
            return 5 if is_busy else self._in_an_outage()
        # The next session may have a fresher quote, or the version that is granted now.
        has_ended = self._keeper and member and self._keeper.has_ended(member)
        return self._in_another_session() if has_ended else None

    def _may_ask_again(self, error: StrongroomError) -> bool:
        return bool(self._spec.idempotency_key) and error.code in OUTAGES

    def _in_another_session(self) -> float | None:
        self._ended_sessions += 1
        return 0 if self._ended_sessions < _MOST_ENDED_SESSIONS else None

    def _in_an_outage(self) -> float | None:
        self._give_up_at = min(self._give_up_at, (now := time.monotonic()) + keeping.PATIENCE)
        return PAUSE if now < self._give_up_at else None


def run_id_of(error: StrongroomError) -> str:
    """A refusal that came before any run has the id of its own receipt there."""
    return error.run_id if error.run_id.startswith("run-") else ""


def ended_before_release(broker: Connection, run_id: str) -> bool:
    run = patiently(broker, lambda: broker.runs.GetRun(pb.GetRunRequest(id=run_id), 30).run)
    return run.HasField("end_time") and not run.HasField("attestation")


def status_of(broker: Connection) -> GetStatusResponse:
    return patiently(broker, lambda: broker.broker.GetStatus(GetStatusRequest(), 30))


def history_of(broker: Connection) -> str:
    """For a session that has just opened, and is worth keeping even if this gets no answer."""
    try:
        return status_of(broker).history
    except StrongroomError:
        return LOST_HISTORY


def patiently(broker: Connection, ask: Callable[[], _T]) -> _T:
    """Waits out the broker's limit on calls a second."""
    while True:
        try:
            with broker.errors():
                return ask()
        except StrongroomError as error:
            if error.code != Code.BUSY or error.retry_after is None:
                raise
            time.sleep(error.retry_after)


def _was_turned_away(error: StrongroomError, member: Member) -> bool:
    is_unknown = error.code == Code.NOT_FOUND and member.session.id in error.message
    return is_unknown or error.message.startswith(SESSION_HAS_ENDED)
