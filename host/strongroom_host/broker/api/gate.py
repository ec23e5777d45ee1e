"""Witnessed first, for RPCs: a sealed broker answers only once its stewards have vouched.

The store holds back every decision. This holds back the rest: who was let in, and what was read
from memory. For an ordinary broker it does nothing.
"""

from strongroom_host.broker import clock
from strongroom_host.broker.operations.stewards import Stewards, authenticated
from strongroom_proto.errors import Code, StrongroomError

# Any success of these comes from a transaction, and they make no change that is an effect itself.
# So they are spared the first round, and their first transaction's vouches for their caller too.
_DECIDED_THROUGHOUT = {"RunAgent"}


class Gate:
    def __init__(self, stewards: Stewards | None, method: str) -> None:
        self._stewards, self._is_spared = stewards, method in _DECIDED_THROUGHOUT
        self._vouched_for: int | None = None  # a batch, by a round that began after the request

    async def enter(self) -> None:
        """Before the caller is known, or a stopped clock would let an expired certificate in."""
        if self._stewards and self._is_spared:
            self._stewards.require_connected()
            authenticated.set([clock.now()])
        elif self._stewards:
            await self._round(self._stewards)

    async def before_a_reply(self) -> None:
        if self._stewards and not self._is_spared:
            await self._cover(self._stewards)

    async def instead_of(self, error: StrongroomError) -> StrongroomError:
        """That error once it may be sent, or else the one that names the missing stewards."""
        if self._stewards and error.code != Code.STEWARDS_MISSING:
            try:
                await self._cover(self._stewards)
            except StrongroomError as missing:
                return missing
        return error

    async def _cover(self, stewards: Stewards) -> None:
        if stewards.batch != self._vouched_for or stewards.are_too_few:
            await self._round(stewards)

    async def _round(self, stewards: Stewards) -> None:
        batch = stewards.batch
        await stewards.witness(clock.now())
        self._vouched_for = batch
