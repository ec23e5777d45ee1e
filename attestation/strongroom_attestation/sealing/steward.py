"""A steward's decisions.

1. It gives its share only to the measurement that it has approved, on a quote that answers its own
   challenge and that it has verified by its own root and clock.
2. It pins the first log that such an enclave shows it.
3. It cosigns only what extends its last checkpoint, and only once that is saved.
4. It never refuses for the time. It only says what time it is.
5. It goes back only when a person accepts an earlier checkpoint.
"""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation import key_release
from strongroom_attestation.dcap.appraisal import Expectations, appraise
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_attestation.sealing import messages
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.messages import (
    Channel,
    Cosigned,
    Evidence,
    Hello,
    Offer,
    Round,
    Standing,
    Witnessed,
)
from strongroom_proto.errors import Code, StrongroomError

_open = lru_cache(4)(LogKey.open)  # one round's new checkpoint is the next round's old one


class Fork(StrongroomError):
    """The evidence is what was cosigned, and the round that does not extend it."""

    def __init__(self, problem: str, cosigned: Witnessed, refused: Round) -> None:
        super().__init__(Code.LOG_REWRITTEN, problem)
        self.cosigned, self.refused = cosigned, refused


@dataclass(frozen=True)
class Attested:
    """A connection to an enclave that has been given the share."""

    measurement: bytes
    channel: Channel


@dataclass
class Steward:
    """It takes one call at a time, over all its connections."""

    name: str
    private_key: Ed25519PrivateKey
    share: bytes = field(repr=False)
    root: bytes  # the SHA-256 of the attestation root that it trusts
    approved: bytes  # the one measurement
    save: Callable[[Witnessed], None]  # returns once that would outlast a power cut
    witnessed: Witnessed = field(default_factory=Witnessed)
    machines: Expectations = field(default_factory=Expectations)  # which, and at what TCB

    @property
    def key(self) -> StewardKey:
        return StewardKey(self.name, self.private_key.public_key().public_bytes_raw())

    def hello(self) -> Hello:
        return Hello(messages.VERSION, str(self.key), os.urandom(messages.NONCE_SIZE))

    def unlock(self, hello: Hello, frame: bytes, now: datetime) -> tuple[Attested, Offer]:
        """`frame` is the answer to `hello`, which was made for this connection."""
        evidence = messages.decode(frame, Evidence)
        bound = messages.report_data(hello, evidence.nonce, evidence.public_key)
        quote = verify_quote(evidence.quote, evidence.collateral, [self.root], now)
        self._require_approved(getattr(quote.report, "mrenclave", b""))
        equal = {**self.machines.equal, "report_data": bound.hex()}
        appraise(quote, replace(self.machines, allow_debug=False, equal=equal))

        key = os.urandom(messages.CHANNEL_KEY_SIZE)
        sealed = key_release.seal(self.share + key, evidence.public_key, bound, self.private_key)
        channel = Channel(key, "steward")
        standing = channel.seal(Standing(self.witnessed, int(now.timestamp())))
        return Attested(self.approved, channel), Offer(sealed.sealed, sealed.signature, standing)

    def answer(self, broker: Attested, frame: bytes, now: datetime) -> bytes:
        """To a round. If it raises, the connection is over."""
        self._require_approved(broker.measurement)
        asked = messages.decode(broker.channel.open(frame), Round)
        if asked.previous != self.witnessed.digest:  # another broker was here, or a person
            return broker.channel.seal(Standing(self.witnessed, int(now.timestamp()), asked.number))
        checkpoint = self._extension(asked)
        self._keep(asked.next)
        cosignature = self.key.cosign(self.private_key, checkpoint, now)
        return broker.channel.seal(Cosigned(asked.number, cosignature))

    def accept(self, note: str) -> Checkpoint:
        """Goes on from that checkpoint of the pinned log, whatever it has cosigned since."""
        if not (log_key := self.witnessed.log_key):
            message = (
                "This steward has cosigned nothing yet, so it has no checkpoint to go back from."
            )
            raise StrongroomError(Code.CONFLICT, message, "Start it.")
        checkpoint = LogKey.parse(log_key).open(note)
        self._keep(Witnessed(log_key, checkpoint.note, acceptance=secrets.token_hex(16)))
        return checkpoint

    def _require_approved(self, measurement: bytes) -> None:
        if not measurement or measurement != self.approved:
            message = f"The broker's measurement is {measurement.hex()}, which is not approved."
            hint = (
                "Approve that measurement only if you have rebuilt it, and agree with what changed."
            )
            raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)

    def _extension(self, asked: Round) -> Checkpoint:
        last = self.witnessed
        if not last.log_key:
            return LogKey.parse(asked.next.log_key).open(asked.next.note)
        if asked.next.log_key != last.log_key:
            raise Fork("The broker has another log than the one that is pinned.", last, asked)
        old = _open(LogKey.parse(last.log_key), last.note)
        try:
            new = _open(old.signer, asked.next.note)
            merkle.verify_consistency(old.size, old.root, new.size, new.root, asked.proof)
        except StrongroomError as error:
            raise Fork(error.message, last, asked) from None
        if not asked.follows:
            raise Fork("The broker's state lacks a change that it once had.", last, asked)
        return new

    def _keep(self, witnessed: Witnessed) -> None:
        if witnessed != self.witnessed:
            self.save(witnessed)
            self.witnessed = witnessed
