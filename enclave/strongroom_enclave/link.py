"""The enclave's end of its one channel."""

import os
import threading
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
    """Making one performs the handshake. There is no second: later frames must be sealed."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink = source, sink
        self._lock, self._asking = threading.RLock(), threading.Lock()
        self._outbox: list[Message] = []
        self._chunks: SimpleQueue[Frame] | None = None
        self._signing_key = Ed25519PrivateKey.generate()
        kem_key, kem_public = hybrid.derive(os.urandom(32))
        signing_public = self._signing_key.public_key().public_bytes_raw()

        nonce = self._exchange(Kind.HELLO, handshake.VERSION, Kind.CHALLENGE)
        quote = self._quote(handshake.report_data(nonce, kem_public, signing_public))
        evidence = handshake.Evidence(kem_public, signing_public, quote)
        offer = self._exchange(Kind.EVIDENCE, evidence.encode(), Kind.OFFER)
        self._broker_key, self._channel = handshake.accept_offer(nonce, evidence, kem_key, offer)

    def send(self, message: Message) -> None:
        with self._lock:
            self._outbox.append(message)
            if len(self._outbox) > 1:  # a finaliser has interrupted this very thread's sending
                return
            while self._outbox:
                for frame in self._channel.seal(self._outbox[0]):
                    write_frame(self._sink, frame)
                del self._outbox[0]

    def receive(self) -> Message:
        try:
            while True:
                frame = read_frame(self._source)
                if self._chunks and frame.kind == Kind.CHUNKS and self._asking.locked():
                    self._chunks.put(frame)
                elif message := self._channel.open(frame):
                    return message
        except (ProtocolError, EOFError):
            self.finish({"status": "channel_broken"})

    def listen(self, handle: Callable[[Message], None]) -> None:
        """From now on the broker may speak at any time, so one thread does all the reading."""

        def pump() -> None:
            try:
                while True:
                    handle(self.receive())
            except BaseException as error:
                self.finish({"status": failures.status(error)})

        with self._asking:
            threading.Thread(target=pump, daemon=True).start()
            self._chunks = SimpleQueue()

    def read_chunks(self, segment: int, first: int, count: int) -> bytes:
        """Ciphertext, which the caller must authenticate."""
        with self._asking:
            self.send(Message({"type": "read", "segment": segment, "first": first, "count": count}))
            try:
                frame = self._chunks.get() if self._chunks else read_frame(self._source)
                return frame.expect(Kind.CHUNKS)
            except (ProtocolError, EOFError):
                self.finish({"status": "channel_broken"})

    def sign(self, release: Message, status: str, result: bytes, *record: Any) -> str:
        payload = statement.describe(self._broker_key, release, status, result, *record)
        return statement.sign(self._signing_key, payload)

    def finish(self, fields: dict[str, str], result: bytes = b"", printed: bytes = b"") -> NoReturn:
        """Send the outcome and end the process, whatever the agent would catch or is doing."""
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
            # The launcher plays the processor, and fills in the measurement that it took itself.
            return self._exchange(Kind.QUOTE_REQUEST, report_data, Kind.QUOTE)
        with open(f"{ATTESTATION}/user_report_data", "wb", buffering=0) as file:
            file.write(report_data)
        with open(f"{ATTESTATION}/quote", "rb") as file:
            return file.read()
