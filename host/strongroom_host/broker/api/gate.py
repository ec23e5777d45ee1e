"""Holds back a sealed broker's replies until its stewards have witnessed the log.

The store already does this for every decision. The gate covers the rest: authenticating the caller,
and anything read from memory. On an ordinary broker it does nothing.
"""

from strongroom_host.broker import clock
from strongroom_host.broker.operations.stewards import Stewards, authenticated
from strongroom_proto.errors import Code, StrongroomError

# Every successful reply of these methods comes from a transaction, and none of their changes takes
# effect by itself. So they skip the gate's first round, and the round of their first transaction
# also covers the caller's authentication.
_ALWAYS_TRANSACTED = {"RunAgent"}


class Gate:
    def __init__(self, stewards: Stewards | None, method: str) -> None:
        self._stewards, self._skips_first_round = stewards, method in _ALWAYS_TRANSACTED
        # The last batch covered by a round that began after the request.
        self._vouched_for: int | None = None

    async def enter(self) -> None:
        """Runs before authentication.

        Otherwise a stopped clock could admit an expired certificate.
        """
        if self._stewards and self._skips_first_round:
            self._stewards.require_connected()
            authenticated.set([clock.now()])
        elif self._stewards:
            await self._round(self._stewards)

    async def before_a_reply(self) -> None:
        if self._stewards and not self._skips_first_round:
            await self._cover(self._stewards)

    async def instead_of(self, error: StrongroomError) -> StrongroomError:
        """The error, once stewards have witnessed the state.

        Else the error that names the missing ones.
        """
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
