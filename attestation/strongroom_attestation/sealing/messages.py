"""What a steward and a broker say. The host carries it, so nothing rests on the transport.

steward                                      broker's enclave
   Hello      a challenge             -->
                                      <--    Evidence   a quote over it, a nonce and a key
   Offer      a share, sealed to that -->               key and signed. It keys a `Channel`
   Standing   what it last cosigned   -->
                                      <--    Round      what it should cosign next
   Cosigned, or Standing again        -->
"""

import hashlib
import hmac
from typing import Annotated, Literal, TypeVar

import msgspec

from strongroom_attestation.dcap.collateral import Collateral
from strongroom_proto.errors import Code, StrongroomError

VERSION = "strongroom-steward/1"
NONCE_SIZE = CHANNEL_KEY_SIZE = 32

_MAC_SIZE = 32
_Nonce = Annotated[bytes, msgspec.Meta(min_length=NONCE_SIZE, max_length=NONCE_SIZE)]
_Number = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[int, msgspec.Meta(ge=0, le=2**37)]  # since 1970, up to the year 6325
_Message = TypeVar("_Message")


class Message(msgspec.Struct, frozen=True, tag=True):
    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Witnessed(Message, frozen=True):
    """The last that a steward cosigned. It is all of a steward's state that rounds change."""

    log_key: str = ""  # the log's first, which it has pinned for good. Empty until then
    note: str = ""
    # The journal's head at that checkpoint, since a batch can change the state and log nothing.
    batch: _Number = 0
    writer: str = ""
    # For trust files: the SHA-256 of the broker's CA, and the key that signs its releases.
    ca: str = ""
    broker_key: str = ""
    acceptance: str = ""  # random, if a person accepted this checkpoint in place of the last

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.encode()).digest()


class Hello(Message, frozen=True):
    version: str
    steward: str  # its key
    challenge: _Nonce


class Evidence(Message, frozen=True):
    nonce: _Nonce
    public_key: bytes
    quote: bytes
    collateral: Collateral


class Offer(Message, frozen=True):
    sealed: bytes  # the share, and then the channel's key
    signature: bytes
    standing: bytes  # the channel's first frame


class Standing(Message, frozen=True):
    witnessed: Witnessed
    time: _Seconds
    round: int = 0  # the one that it answers, which began from something else


class Round(Message, frozen=True):
    number: int
    previous: bytes  # the digest of what the broker takes the steward to have cosigned last
    follows: bool  # whether the broker's journal has that batch in it
    proof: tuple[bytes, ...]  # of consistency with that checkpoint
    next: Witnessed


class Cosigned(Message, frozen=True):
    round: int
    cosignature: str


def report_data(hello: Hello, nonce: bytes, public_key: bytes) -> bytes:
    """It names the steward too, so that no steward's offer serves as another's."""
    facts = hello.version, hello.steward, hello.challenge, nonce, public_key
    return hashlib.sha512(msgspec.msgpack.encode(facts)).digest()


def decode(frame: bytes, kind: type[_Message]) -> _Message:
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise broken("a message is malformed") from None


def broken(problem: str) -> StrongroomError:
    message = f"The channel between the broker and its steward broke: {problem}."
    return StrongroomError(Code.CHANNEL_BROKEN, message, "The steward will connect again.")


class Channel:
    """Frames arrive once each, in order and unchanged, or not at all. They hold no secret."""

    def __init__(self, key: bytes, end: Literal["broker", "steward"]) -> None:
        self._key, self._end = key, end
        self._sent = self._received = 0

    def seal(self, message: Message) -> bytes:
        self._sent += 1
        return self._mac(self._end, self._sent, body := message.encode()) + body

    def open(self, frame: bytes) -> bytes:
        mac, body = frame[:_MAC_SIZE], frame[_MAC_SIZE:]
        sender = "steward" if self._end == "broker" else "broker"
        if not hmac.compare_digest(mac, self._mac(sender, self._received + 1, body)):
            raise broken("a frame was changed, repeated or left out")
        self._received += 1
        return body

    def _mac(self, sender: str, number: int, body: bytes) -> bytes:
        return hmac.digest(self._key, f"{sender} {number} ".encode() + body, "sha256")
