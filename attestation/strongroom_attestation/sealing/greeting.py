"""The broker's side of a steward's connection, up to the arrival of its share."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from strongroom_attestation import key_release
from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.sealing import messages
from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.council import SHARE_SIZE, Council
from strongroom_attestation.sealing.messages import Channel, Evidence, Hello, Offer, Standing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire import hybrid


@dataclass(frozen=True)
class Arrival:
    """A steward of the council, which has shown that it is live on this channel."""

    steward: StewardKey
    share: bytes = field(repr=False)
    channel: Channel
    standing: Standing


class Greeting:
    def __init__(self, council: Council, frame: bytes) -> None:
        self._hello = messages.decode(frame, Hello)
        if self._hello.version != messages.VERSION:
            message = "The steward speaks another version of the protocol than the broker."
            raise StrongroomError(
                Code.UNSUPPORTED, message, "Upgrade whichever of the two has the older release."
            )
        self._steward = StewardKey.parse(self._hello.steward)
        if self._steward not in council.stewards:
            message = f"{self._steward} is not one of this broker's stewards."
            hint = "A broker's stewards never change. Check that this is the right broker."
            raise StrongroomError(Code.ACCESS_REFUSED, message, hint)
        self._nonce, self._answered = os.urandom(messages.NONCE_SIZE), False
        self._private_key, self._public_key = hybrid.derive(os.urandom(32))
        self._bound = messages.report_data(self._hello, self._nonce, self._public_key)

    def evidence(self, quote: Callable[[bytes], tuple[bytes, Collateral]]) -> Evidence:
        """`quote` is given the report data."""
        return Evidence(self._nonce, self._public_key, *quote(self._bound))

    def arrival(self, frame: bytes) -> Arrival:
        """Only once, or the host could start the channel again and replay its frames."""
        if self._answered:
            raise messages.broken("the share came twice")
        offer, self._answered = messages.decode(frame, Offer), True
        sealed = key_release.Sealed(offer.sealed, self._steward.public, offer.signature)
        try:
            opened = key_release.unseal(sealed, self._private_key, self._bound)
        except StrongroomError:
            raise messages.broken("the share is not that steward's, for this connection") from None
        if len(opened) != SHARE_SIZE + messages.CHANNEL_KEY_SIZE:
            raise messages.broken("the share is of the wrong size")
        channel = Channel(opened[SHARE_SIZE:], "broker")
        standing = messages.decode(channel.open(offer.standing), Standing)
        return Arrival(self._steward, opened[:SHARE_SIZE], channel, standing)


def require_first_start(arrivals: Iterable[Arrival]) -> None:
    """For a broker whose stores are empty, before it makes a master key."""
    if pinned := [
        arrival.steward.name for arrival in arrivals if arrival.standing.witnessed.log_key
    ]:
        message = f"The stores are empty, but {min(pinned)} has seen this broker's log."
        hint = "Put the stores back, or restore a backup."
        raise StrongroomError(Code.LOG_REWRITTEN, message, hint)
