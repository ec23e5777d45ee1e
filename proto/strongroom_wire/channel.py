"""The encrypted channel: AES-256-GCM with one key and one counter for each direction.

The counter is the nonce and is never sent, so a frame that is dropped, repeated or moved fails to
open. The frame's kind is the associated data, so a message cannot be ended early.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from strongroom_wire.frames import Frame, Kind, ProtocolError

MAX_RESULT = 16 << 20
MAX_DIAGNOSTICS = 256 << 10
MAX_CHUNKS = 16  # in one read
MAX_TOGETHER = 256  # segments of one chunk each, in one read
MAX_WRITE = 1 << 20  # of an output, in one message
MAX_CALL = 8 << 20  # a request to the gateway
MAX_FROM_ENCLAVE = MAX_RESULT + (1 << 20)
MAX_FROM_BROKER = 64 << 20

_PIECE = 1 << 20


class Message(NamedTuple):
    """A JSON object and some bytes. `outcome` marks the message that ends a run."""

    fields: dict[str, Any]
    data: bytes = b""
    outcome: bool = False


class Channel:
    """Turns messages into frames and back. It does no I/O."""

    def __init__(self, send_key: bytes, receive_key: bytes, receive_limit: int) -> None:
        self._sender, self._sent = AESGCM(send_key), count()
        self._receiver, self._received = AESGCM(receive_key), count()
        self._limit = receive_limit
        self._pending = bytearray()

    def seal(self, message: Message) -> Iterator[Frame]:
        plaintext = memoryview(json.dumps(message.fields).encode() + b"\n" + message.data)
        last = Kind.OUTCOME if message.outcome else Kind.MESSAGE
        for start in range(0, len(plaintext), _PIECE):
            end = start + _PIECE
            kind = Kind.PART if end < len(plaintext) else last
            nonce = next(self._sent).to_bytes(12)
            yield Frame(kind, self._sender.encrypt(nonce, plaintext[start:end], bytes([kind])))

    def open(self, frame: Frame) -> Message | None:
        """Return the message that this frame completes, if it completes one."""
        if frame.kind not in (Kind.PART, Kind.MESSAGE, Kind.OUTCOME):
            raise ProtocolError("expected a sealed frame")
        nonce = next(self._received).to_bytes(12)
        try:
            self._pending += self._receiver.decrypt(nonce, frame.body, bytes([frame.kind]))
        except InvalidTag:
            raise ProtocolError("a frame was changed, cut, repeated or moved") from None
        if len(self._pending) > self._limit:
            raise ProtocolError(f"a message is larger than {self._limit} bytes")
        if frame.kind == Kind.PART:
            return None
        head, _, data = bytes(self._pending).partition(b"\n")
        self._pending.clear()
        try:
            fields = json.loads(head)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ProtocolError("a message does not start with a JSON object")
        return Message(fields, data, frame.kind == Kind.OUTCOME)
