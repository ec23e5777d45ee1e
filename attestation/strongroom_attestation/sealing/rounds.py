"""Witnessed first: when a sealed broker may send what it has decided.

Whatever is to leave takes a `Ticket`, once what it rests on has committed. A steward vouches for it
when all of these hold, and it leaves when a quorum does:

1. The steward has cosigned a round that began after the ticket was taken. So its word is live.
2. That round covers the ticket's batch.
3. The steward had not been shown a later batch by anyone else. Otherwise the decision was made on a
   state that the host had kept stale, even if this broker has caught up since.
4. Its cosignature is within a minute of the decision. So the host has not stopped the clock.

There is no lease: the host could stretch one for ever.

A ticket holds back only what leaves. A change that has committed is cosigned by a later round,
whatever became of its own ticket. So where the change is itself the effect, as with a grant or an
approval, the broker must have a ticket witnessed before it decides too. Otherwise a host that had
stopped its clock could have a certificate accepted long after it had ended.

A steward that has accepted an earlier checkpoint is sent no round until either the others have
vouched for the state without it, or the broker has logged a restore, with its holds. So
a steward that could halt the broker can also put owners to the trouble of confirming their grants.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.sealing import messages
from strongroom_attestation.sealing.clock import Clock
from strongroom_attestation.sealing.council import Council
from strongroom_attestation.sealing.greeting import Arrival
from strongroom_attestation.sealing.messages import Cosigned, Round, Standing, Witnessed
from strongroom_proto.errors import StrongroomError

MOST_SKEW = timedelta(minutes=1)
MOST_UNANSWERED = 256  # rounds, after which a steward is sent no more until it has caught up

_ANSWER: Any = Cosigned | Standing


@dataclass(frozen=True)
class History:
    """What has committed, as of one batch."""

    checkpoint: Checkpoint
    batch: int
    writer: str
    has_committed: Callable[[int, str], bool]  # an earlier batch, given with its writer
    hashes: Callable[[list[merkle.Range]], Sequence[bytes]]  # of the log. Stewards check them
    ca: str = ""
    broker_key: str = ""


class Cosignatures(NamedTuple):
    checkpoint: Checkpoint
    lines: dict[str, str]  # by steward


class Ticket(NamedTuple):
    round: int  # the first that can vouch for it
    batch: int  # the head that its decision saw, or made
    decided: datetime


class _Answer(NamedTuple):
    round: int
    batch: int
    time: datetime


@dataclass(eq=False)
class Link:
    """One steward's connection."""

    arrival: Arrival
    expected: Witnessed = field(default_factory=Witnessed)  # once it has answered every round
    size: int | None = None  # of that checkpoint, if this broker sent it
    seen_elsewhere: int = 0  # the latest batch that it has had from anyone else
    accepted_at: int = 0  # the first round since it said that it had accepted, while it is held
    unanswered: dict[int, History] = field(default_factory=dict)
    answer: _Answer | None = None

    @property
    def name(self) -> str:
        return self.arrival.steward.name


class Rounds:
    def __init__(self, council: Council, clock: Clock) -> None:
        self._council, self._clock = council, clock
        self._links: dict[str, Link] = {}
        self._next = 1
        self._cosigning: dict[str, dict[str, str]] = {}  # by note and then by steward
        self.cosignatures: Cosignatures | None = None  # of the latest that a quorum has cosigned

    def attach(self, arrival: Arrival, ticks: float) -> Link:
        """In place of any earlier connection of that steward."""
        link = self._links[arrival.steward.name] = Link(arrival)
        self._resume(link, arrival.standing, ticks)
        return link

    def detach(self, link: Link) -> None:
        if self._links.get(link.name) is link:
            del self._links[link.name]

    def ticket(self, batch: int, decided: datetime) -> Ticket:
        return Ticket(self._next, batch, decided)

    def begin(self, history: History) -> list[tuple[Link, bytes]]:
        """The frames to send. Earlier rounds need not have been answered.

        `history` must have been read after the last frame was received, or a steward that another
        broker has taken further would see a fork.
        """
        checkpoint, number = history.checkpoint, self._next
        first_key, keys = str(checkpoint.signer.line[0]), (history.ca, history.broker_key)
        head = Witnessed(first_key, checkpoint.note, history.batch, history.writer, *keys)
        proofs = {link: _proof(link, history) for link in self._links.values()}  # which can fail
        self._next, frames = number + 1, []
        for link in self._links.values():
            if (
                link.accepted_at
                and len(self._answering(link.accepted_at)) >= self._council.threshold
            ):
                self.admit([link], history.batch)
            if link.accepted_at or len(link.unanswered) >= MOST_UNANSWERED:
                continue
            if (last := link.expected).acceptance and history.batch < link.seen_elsewhere:
                continue  # this history was read before the restore, and has no holds
            follows = not last.batch or history.has_committed(last.batch, last.writer)
            asked = Round(number, last.digest, follows, proofs[link], head)
            link.expected, link.size, link.unanswered[number] = head, checkpoint.size, history
            frames.append((link, link.arrival.channel.seal(asked)))
        return frames

    def receive(self, link: Link, frame: bytes, ticks: float) -> None:
        """If it raises, the link must be detached."""
        answer = messages.decode(link.arrival.channel.open(frame), _ANSWER)
        if not (history := link.unanswered.pop(answer.round, None)):
            return  # it was sent before `_resume`
        if isinstance(answer, Standing):
            self._resume(link, answer, ticks)
        else:
            time = link.arrival.steward.verify(answer.cosignature, history.checkpoint)
            link.answer = _Answer(answer.round, history.batch, time)
            self._clock.hear(link.name, time, ticks)
            if self._clock.now(ticks) - time <= MOST_SKEW:  # or a receipt with it would not verify
                self._collect(history.checkpoint, link.name, answer.cosignature)

    def require_witnessed(self, ticket: Ticket) -> None:
        self._council.require_quorum(self.vouching_for(ticket))

    def vouching_for(self, ticket: Ticket) -> list[str]:
        return [
            link.name
            for link in self._answering(ticket.round)
            if link.answer
            and link.answer.batch >= ticket.batch >= link.seen_elsewhere
            and abs(link.answer.time - ticket.decided) <= MOST_SKEW
        ]

    def restore_due(self) -> list[Link]:
        """Those that have accepted a checkpoint, if only with them can there be a quorum.

        Give the other stewards some seconds before acting on it, as a restore troubles every owner.
        """
        accepting = [link for link in self._links.values() if link.accepted_at]
        others = self._answering(max((link.accepted_at for link in accepting), default=self._next))
        return (
            accepting
            if len(others) < self._council.threshold <= len(others) + len(accepting)
            else []
        )

    def admit(self, accepting: Sequence[Link], batch: int) -> None:
        """Call it with what `restore_due` gave, and the batch that has since logged a restore.

        They have forgotten what they saw, so they vouch for nothing from before that batch.
        """
        for link in accepting:
            link.accepted_at, link.seen_elsewhere = 0, batch

    def _collect(self, checkpoint: Checkpoint, steward: str, cosignature: str) -> None:
        (lines := self._cosigning.setdefault(checkpoint.note, {}))[steward] = cosignature
        is_later = not self.cosignatures or self.cosignatures.checkpoint.size <= checkpoint.size
        if is_later and len(lines) >= self._council.threshold:
            self.cosignatures = Cosignatures(checkpoint, dict(lines))
        if len(self._cosigning) > MOST_UNANSWERED:
            del self._cosigning[next(iter(self._cosigning))]

    def _answering(self, first: int) -> list[Link]:
        links = self._links.values()
        return [link for link in links if link.answer and link.answer.round >= first]

    def _resume(self, link: Link, standing: Standing, ticks: float) -> None:
        link.expected, link.size = standing.witnessed, None
        link.seen_elsewhere = standing.witnessed.batch
        link.accepted_at = self._next if standing.witnessed.acceptance else 0
        link.unanswered.clear()
        self._clock.hear(link.name, datetime.fromtimestamp(standing.time, UTC), ticks)


def _proof(link: Link, history: History) -> tuple[bytes, ...]:
    """Empty if there can be none. The steward is asked even so, and keeps the evidence."""
    old, new = link.size or 0, history.checkpoint
    if link.size is None:
        with suppress(StrongroomError):
            old = new.signer.line[0].open(link.expected.note).size
    if not 0 < old < new.size:
        return ()
    return tuple(history.hashes(merkle.consistency_ranges(old, new.size)))
