"""The enclave's end of its only channel to the broker."""

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_enclave import failures
from strongroom_wire import handshake, hybrid, statement
from strongroom_wire.channel import Message
from strongroom_wire.frames import Frame, Kind, ProtocolError, read_frame, write_frame

ATTESTATION = "/dev/attestation"


class Link:
    """Creating one performs the only handshake. Every later frame must be encrypted."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink = source, sink
        self._lock, self._asking, self._reading = (threading.RLock() for _ in range(3))
        self._outbox: list[Message] = []
        self._unanswered: deque[SimpleQueue[bytes]] = deque()  # pending reads, answered in order
        self._releases: SimpleQueue[Message] | None = None  # set once a thread is listening
        self._signing_key = Ed25519PrivateKey.generate()
        kem_key, kem_public = hybrid.derive(os.urandom(32))
        signing_public = self._signing_key.public_key().public_bytes_raw()

        nonce = self._exchange(Kind.HELLO, handshake.VERSION, Kind.CHALLENGE)
        self.brokers_time = handshake.time_of(nonce)
        quote = self._quote(handshake.report_data(nonce, kem_public, signing_public))
        evidence = handshake.Evidence(kem_public, signing_public, quote)
        offer = self._exchange(Kind.EVIDENCE, evidence.encode(), Kind.OFFER)
        self._broker_key, self._channel = handshake.accept_offer(nonce, evidence, kem_key, offer)

    def send(self, message: Message) -> None:
        with self._lock:
            self._outbox.append(message)
            # A finaliser interrupted this thread's send, which will continue.
            if len(self._outbox) > 1:
                return
            while self._outbox:
                for frame in self._channel.seal(self._outbox[0]):
                    write_frame(self._sink, frame)
                del self._outbox[0]

    def receive(self) -> Message:
        try:
            while True:
                frame = read_frame(self._source)
                if frame.kind == Kind.CHUNKS and self._unanswered:
                    self._unanswered.popleft().put(frame.body)
                elif message := self._channel.open(frame):
                    return message
        except (ProtocolError, EOFError):
            self.finish({"status": "channel_broken"})

    def listen(self, handle: Callable[[Message], None]) -> None:
        """Starts one thread that does all the reading, as the broker may now send at any time."""

        def pump(releases: SimpleQueue[Message]) -> None:
            try:
                while message := self.receive():
                    (releases.put if "run_id" in message.fields else self._handle)(message)
            except BaseException as error:
                self.finish({"status": failures.status(error)})

        with self._reading:
            self._handle = handle
            if not self._releases:
                releases: SimpleQueue[Message] = SimpleQueue()
                threading.Thread(target=pump, args=[releases], daemon=True).start()
                self._releases = releases

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    def ask_for_chunks(self, segment: int, first: int, count: int) -> Callable[[], bytes]:
        """Returns a function that waits for the ciphertext. The caller must authenticate it."""
        return self._ask({"type": "read", "segment": segment, "first": first, "count": count})

    def read_together(self, segment: int, count: int) -> bytes:
        """The ciphertext of `count` consecutive segments, each of which is a single chunk."""
        return self._ask({"type": "read_together", "segment": segment, "count": count})()

    def _ask(self, fields: dict[str, Any]) -> Callable[[], bytes]:
        answer: SimpleQueue[bytes] = SimpleQueue()
        with self._asking:
            self._unanswered.append(answer)
            self.send(Message(fields))
        return lambda: self._collect(answer)

    def _collect(self, answer: SimpleQueue[bytes]) -> bytes:
        with self._reading:
            try:
                while answer.empty() and not self._releases:
                    chunks = read_frame(self._source).expect(Kind.CHUNKS)
                    self._unanswered.popleft().put(chunks)
            except (ProtocolError, EOFError):
                self.finish({"status": "channel_broken"})
        return answer.get()

    def next_release(self, fields: dict[str, Any], result: bytes, printed: bytes) -> Message:
        """Sends one call's outcome, and nothing more until the session's next call arrives."""
        with self._asking, self._reading:
            self.send(Message({**fields, "result_size": len(result)}, result + printed, True))
            return self._releases.get() if self._releases else self.receive()

    def sign(self, release: Message, status: str, result: bytes, *record: Any) -> str:
        payload = statement.describe(self._broker_key, release, status, result, *record)
        return statement.sign(self._signing_key, payload)

    def finish(self, fields: dict[str, Any], result: bytes = b"", printed: bytes = b"") -> NoReturn:
        """Sends the outcome and ends the process. The agent cannot catch or delay this."""
        self._lock.acquire()
        try:
            self.send(Message({**fields, "result_size": len(result)}, result + printed, True))
        finally:
            os._exit(0)

    def _exchange(self, kind: Kind, body: bytes, reply: Kind) -> bytes:
        write_frame(self._sink, Frame(kind, body))
        return read_frame(self._source).expect(reply)

    def _quote(self, report_data: bytes) -> bytes:
        if not os.path.exists(f"{ATTESTATION}/quote"):
            # In simulation the launcher acts as the processor, and adds the measurement that it
            # took.
            return self._exchange(Kind.QUOTE_REQUEST, report_data, Kind.QUOTE)
        with open(f"{ATTESTATION}/user_report_data", "wb", buffering=0) as file:
            file.write(report_data)
        with open(f"{ATTESTATION}/quote", "rb") as file:
            return file.read()
