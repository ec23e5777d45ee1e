"""Calls to the broker's gateway, and the enclave's own record of them for its signed statement."""

import errno
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from strongroom_enclave.link import Link
from strongroom_wire import statement
from strongroom_wire.channel import MAX_CALL, Message

TOO_LARGE = f"the gateway takes requests of up to {MAX_CALL >> 20} MiB"

# Receives the next bytes of a reply. The second argument is "whole" or "cut" at the end, else
# empty.
Sink = Callable[[bytes, str], None]


class Calls:
    current: "ClassVar[Calls | None]" = None

    def __init__(self, link: Link, salt: bytes, on_time: Callable[[str], None]) -> None:
        """`on_time` is given the broker's time whenever a call ends."""
        self._link, self._salt, self._on_time = link, salt, on_time
        # Separate locks: replies must be read while a request is being written, or both ends could
        # deadlock.
        self._sending, self._ended = threading.RLock(), threading.Condition()
        self._record: list[list[str]] = []
        self._open: dict[int, tuple[Sink, Any]] = {}
        self._closed = False

    @classmethod
    def of_this_run(cls) -> "Calls":
        """The current run's calls.

        In a session, connections and tools outlive the run that made them, so they must look this
        up each time.
        """
        if not cls.current:
            raise ConnectionError(
                "the gateway cannot be called before main begins: move the call out of import time"
            )
        return cls.current

    def begin(self, target: str, request: bytes, sink: Sink) -> int:
        """`target` is an origin, "tool NAME" or "agent"."""
        if len(data := f"{target}\n".encode() + request) > MAX_CALL:
            raise OSError(errno.EMSGSIZE, TOO_LARGE)
        with self._sending:
            if self._closed:
                raise ConnectionError(
                    "the gateway cannot be called after main has returned: wait for your threads "
                    "first"
                )
            if not self._record:
                self._link.listen(self._take)
            number = len(self._record) + 1
            asked, answered = (
                statement.call_salt(self._salt, number, part) for part in ("request", "reply")
            )
            self._record.append([statement.commit(asked, data)])
            self._open[number] = sink, statement.committer(answered)
            self._link.send(Message({"type": "call"}, data))
        return number

    def hang_up(self, number: int) -> None:
        if number in self._open:
            self._link.send(Message({"type": "hang_up", "call": number}))

    def close(self) -> list[list[str]]:
        """Waits for every call to end, so that the enclave and the broker record the same bytes."""
        with self._sending:
            self._closed = True
        for number in list(self._open):
            self.hang_up(number)
        with self._ended:
            self._ended.wait_for(lambda: not self._open)
        return self._record

    def _take(self, message: Message) -> None:
        number, end = message.fields["call"], message.fields["end"]
        sink, reply = self._open[number]
        reply.update(message.data)
        if end:
            self._on_time(message.fields["now"])
            self._record[number - 1].append(reply.finalize().hex())
            with self._ended:
                del self._open[number]
                self._ended.notify()
        sink(message.data, end)
