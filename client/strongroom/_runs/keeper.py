"""Keeps a number of sessions open, and lends each to one call at a time.

Threads of its own open, check and close them. None of that runs a task, so it is safe to retry.
"""

import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import session_pb2 as pb

PATIENCE = 30.0  # seconds, for which an outage is waited out
OUTAGES = {
    *(Code.BROKER_UNREACHABLE, Code.STEWARDS_MISSING, Code.NO_WORKER, Code.INTERRUPTED),
    *(Code.STORAGE_FAILED, Code.CUSTODY_UNAVAILABLE, Code.COLLATERAL_UNAVAILABLE),
}
PAUSE = 0.25  # seconds between two tries in an outage
_RENEW_AFTER = 2 / 3  # of a session's life
_LAST_SECONDS = 0.5  # of its life, in which it is given no call
_CHECK_SECONDS = 5.0  # after which an unused session is asked about, or a refused one asked for
_RPC_SECONDS = 10


@dataclass(eq=False)
class Member:
    """One session. Its times are on this process's monotonic clock."""

    session: pb.Session
    history: str = ""  # the broker's. No session outlives a restore, so all its calls ran in that
    renew_at: float = math.inf
    stop_at: float = math.inf
    check_at: float = math.inf
    is_lent: bool = False
    is_suspect: bool = False  # it is not lent until the broker says that it is still open
    may_be_in_a_call: bool = False  # which has an idempotency key, and which closing would cancel


class Keeper:
    def __init__(
        self,
        broker: Connection,
        witness: Witness,
        request: pb.OpenSessionRequest,
        size: int,
        *,
        renews_early: bool = True,
        on_open: Callable[[list[pb.Session]], object] = lambda sessions: None,
        on_busy: Callable[[StrongroomError], object] = lambda error: None,
        ask_history: Callable[[], str] = lambda: "",
    ) -> None:
        """Unless it `renews_early`, a session is replaced only when a call finds that it has ended.

        `on_open` is given all the sessions, the new one last. `on_busy` hears why there is none.
        """
        if not isinstance(size, int) or size < 1:
            message = "A pool's size must be a whole number, and at least 1."
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
        self.broker, self._witness, self._request, self._size = broker, witness, request, size
        self._renews_early, self._on_open, self._on_busy = renews_early, on_open, on_busy
        self._ask_history = ask_history
        self._changed, self._wake = threading.Condition(), threading.Event()
        self._members: list[Member] = []  # the one that has rested longest is first
        self._retired: list[Member] = []  # to be closed, once no call has them
        self._waiters = deque[Future[Member]]()
        self._failure: Exception | None = None  # of the last try to open or check one
        self._failing_since, self._open_at = math.inf, 0.0
        self._has_made_room = self._is_working = self._is_opening = self._is_closed = False
        self._is_resting = False  # it does not renew early, and has opened its first
        self.has_given_up = False  # it opens another only when a call asks for one
        threading.Thread(target=self._keep, name="strongroom-pool", daemon=True).start()

    def wait_until_open(self, timeout: float | None) -> pb.Session:
        """For all of them, or as many as there is room for. With none, it closes and raises."""

        def is_settled() -> bool:
            is_stuck = self._failure and (self._members or not _is_busy(self._failure))
            return bool(self._is_closed or len(self._members) >= self._size or is_stuck)

        try:
            with self._changed:
                has_settled = self._changed.wait_for(is_settled, bounded(timeout))
                if self._members:
                    return self._members[0].session
                raise (self._failure or _closed()) if has_settled else self.too_late()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def lease(self) -> Iterator[Future[Member]]:
        """The next free session, until the block ends. Calls get them in the order of asking."""
        ticket = Future[Member]()
        with self._changed:
            if self._is_closed:
                raise _closed()
            self._waiters.append(ticket)
            self._lend()
            if not self._members:
                self._wake.set()
        try:
            yield ticket
        finally:
            with self._changed:
                if ticket.cancel():
                    with suppress(ValueError):
                        self._waiters.remove(ticket)
                elif not ticket.exception():
                    self._take_back(ticket.result())

    def too_late(self) -> StrongroomError:
        message = "The deadline passed before the pool had a free session, so nothing was sent."
        if isinstance(failure := self._failure, StrongroomError):
            return StrongroomError(Code.DEADLINE_EXCEEDED, f"{message} {failure}", failure.hint)
        hint = "Give a longer timeout, or make the pool larger."
        return StrongroomError(Code.DEADLINE_EXCEEDED, message, hint)

    def has_ended(self, member: Member) -> bool:
        """Asks the broker, and drops a session that has."""
        request = pb.GetSessionRequest(id=member.session.id)
        try:
            with self.broker.errors():
                session = self.broker.sessions.GetSession(request, _RPC_SECONDS).session
            has_ended = bool(session.end.reason)
        except StrongroomError as error:
            if error.code != Code.NOT_FOUND:
                raise
            has_ended = True
        if has_ended:
            self.drop(member)
        return has_ended

    def drop(self, member: Member) -> None:
        """One that has ended. Whatever ended it may have ended the others."""
        with self._changed:
            if member in self._members:
                self._members.remove(member)
                self._open_at = 0
                self.suspect()

    def suspect(self, member: Member | None = None) -> None:
        """One session, or else all."""
        with self._changed:
            for known in [member] if member else self._members:
                known.is_suspect, known.check_at = True, 0
            self._wake.set()

    def close(self) -> None:
        """Calls that are under way go on, and their sessions are closed after them."""
        with self._changed:
            self._is_closed = True
            self._fail_waiters(_closed())
            for member in list(self._members):
                self._retire(member)
            self._changed.notify_all()
            self._changed.wait_for(self._is_quiet, _RPC_SECONDS)

    def _is_quiet(self) -> bool:
        has_work = self._is_working or self._is_opening
        return not has_work and all(member.is_lent for member in self._retired)

    def _lend(self) -> None:
        now = time.monotonic()
        for member in self._members:
            while (
                self._waiters and not (member.is_lent or member.is_suspect) and now < member.stop_at
            ):
                if (ticket := self._waiters.popleft()).set_running_or_notify_cancel():
                    member.is_lent = True
                    ticket.set_result(member)

    def _take_back(self, member: Member) -> None:
        member.is_lent = False
        if member not in self._members or member.is_suspect:
            return self._wake.set()
        member.check_at = self._next_check()
        self._members.remove(member)
        self._members.append(member)
        return self._lend()

    def _retire(self, member: Member) -> None:
        self._members.remove(member)
        self._retired.append(member)
        self._wake.set()

    def _fail_waiters(self, error: Exception) -> None:
        while self._waiters:
            if (ticket := self._waiters.popleft()).set_running_or_notify_cancel():
                ticket.set_exception(copy.copy(error))  # each gets its own traceback

    def _next_check(self) -> float:
        return time.monotonic() + _CHECK_SECONDS if self._renews_early else math.inf

    def _keep(self) -> None:
        while True:
            with self._changed:
                self._wake.clear()
                step = self._next_step(time.monotonic())
                self._is_working = bool(step)
                self._changed.notify_all()
                if self._is_closed and self._is_quiet() and not self._retired:
                    return
            if step:
                step()
            else:
                self._wake.wait(0.1)

    def _next_step(self, now: float) -> Callable[[], None] | None:
        for member in [known for known in self._members if known.stop_at <= now]:
            self._retire(member)
        for member in self._retired:
            if not member.is_lent:
                self._retired.remove(member)
                return partial(self._close, member)
        for member in self._members:
            if member.check_at <= now and not member.is_lent:
                return partial(self._check, member)
        is_wanted = self._waiters or self._members or not (self.has_given_up or self._is_resting)
        is_short = sum(member.renew_at > now for member in self._members) < self._size
        may_open = now >= self._open_at and not self._is_opening and not self._is_closed
        if is_short and is_wanted and may_open:
            self._is_opening = True  # which can take long, and must not hold up the checks
            return threading.Thread(target=self._try_to_open, daemon=True).start
        return None

    def _try_to_open(self) -> None:
        try:
            self._open()
        except Exception as error:  # of any kind, or calls would wait for ever
            self._not_opened(error)
        finally:
            self._is_opening = False
            self._wake.set()

    def _open(self) -> None:
        self._witness.look_unless_recent()
        with self.broker.errors():
            session = self.broker.sessions.OpenSession(self._request).session
        member, now = Member(session, check_at=self._next_check()), time.monotonic()
        if self._renews_early:  # both times are the broker's, whose clock may differ from ours
            created, expires = session.create_time.ToDatetime(), session.expire_time.ToDatetime()
            life = (expires - created).total_seconds()
            member.renew_at = now + life * _RENEW_AFTER
            member.stop_at = max(now + life - _LAST_SECONDS, member.renew_at)
        with self._changed:
            sessions = [known.session for known in (*self._members, *self._retired, member)]
        try:
            self._on_open(sessions)
            member.history = self._ask_history()
        finally:
            self._add(member)

    def _add(self, member: Member) -> None:
        with self._changed:
            self._members.append(member)
            self._note_success()
            self._has_made_room, self._is_resting = False, not self._renews_early
            if self._is_closed:
                self._retire(member)
            elif len(self._members) > self._size:
                self._retire(min(self._members, key=lambda known: known.renew_at))
            self._lend()

    def _not_opened(self, error: Exception) -> None:
        with self._changed:
            now, has_none = time.monotonic(), not self._members
            if isinstance(error, StrongroomError) and error.code == Code.LOG_REWRITTEN:
                for member in list(self._members):
                    self._retire(member)
            self._note_failure(error)
            if not isinstance(error, StrongroomError) or error.code != Code.BUSY:
                # With none left, the next call that comes is worth a try of its own.
                pause = _CHECK_SECONDS if self._members else 0
                self._open_at = now + (PAUSE if _is_outage(error) else pause)
                return
            self._open_at = now + (error.retry_after or 1)
            due = [member for member in self._members if member.renew_at <= now]
            if due and not self._has_made_room:  # its replacement may need its place
                self._has_made_room = True
                self._retire(min(due, key=lambda known: known.renew_at))
        if has_none:
            self._on_busy(error)

    def _check(self, member: Member) -> None:
        try:
            self.has_ended(member)
        except Exception as error:
            with self._changed:
                if _is_busy(error) or _is_outage(error):
                    member.is_suspect = member.is_suspect or _is_outage(error)
                    wait = getattr(error, "retry_after", None) or PAUSE
                    member.check_at = time.monotonic() + wait
                    self._note_failure(error)
                elif member in self._members:  # opening the next will say what is wrong
                    self._retire(member)
            return
        with self._changed:
            member.is_suspect, member.check_at = False, self._next_check()
            if self._failure and _is_outage(self._failure):
                self._note_success()
            self._lend()

    def _close(self, member: Member) -> None:
        """If the broker cannot be told, the session ends there once it has been idle."""
        if not member.may_be_in_a_call:
            with suppress(StrongroomError, ValueError), self.broker.errors():  # a closed channel
                request = pb.CloseSessionRequest(id=member.session.id)
                self.broker.sessions.CloseSession(request, _RPC_SECONDS)
        self._open_at = 0

    def _note_success(self) -> None:
        self._failure, self._failing_since, self.has_given_up = None, math.inf, False

    def _note_failure(self, error: Exception) -> None:
        """Calls go on waiting for as long as a session may yet be free for them."""
        now, self._failure = time.monotonic(), error
        self._failing_since = min(self._failing_since, now) if _is_outage(error) else math.inf
        if _is_busy(error) or now < self._failing_since + PATIENCE < math.inf:
            return
        if all(member.is_suspect for member in self._members) and (
            _is_outage(error) or not self._members
        ):
            self.has_given_up = True
            self._fail_waiters(error)


def bounded(timeout: float | None) -> float | None:
    return None if timeout is None else min(timeout, threading.TIMEOUT_MAX)


def _is_busy(error: Exception) -> bool:
    return isinstance(error, StrongroomError) and error.code == Code.BUSY


def _is_outage(error: Exception) -> bool:
    return isinstance(error, StrongroomError) and error.code in {*OUTAGES, Code.DEADLINE_EXCEEDED}


def _closed() -> StrongroomError:
    message = "The pool is closed, so nothing was sent."
    return StrongroomError(Code.SESSION_ENDED, message, "Open another pool.")
