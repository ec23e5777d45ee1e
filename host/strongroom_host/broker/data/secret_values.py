"""The values of destinations' secrets: opened in a transaction, or read from Vault after it."""

import logging
from collections.abc import Iterable

from strongroom_host.broker.core.catalog import secrets
from strongroom_host.broker.core.records.catalog import Secret
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.custody")
Opened = dict[
    str, bytes | tuple[str, str]
]  # by placeholder: a value, or its path and field in Vault


def opened(tx: StoreTransaction, keys: Keys, permitted: Iterable[Secret]) -> Opened:
    return {
        secrets.PREFIX + secret.name: secret.vault or keys.open(tx, secret.place)
        for secret in permitted
    }


async def read(keys: Keys, held: Opened) -> dict[str, bytes]:
    """A failure is told in full, as to the owner."""
    found = await _looked_up(keys, held)
    keys.keyring.require_available()  # even with no secret: the token key is in memory
    return found


async def fetched(keys: Keys, held: Opened) -> dict[str, bytes]:
    """For a run's call."""
    try:
        found = await _looked_up(keys, held)
    except StrongroomError as error:  # an agent hears this, and need not learn where Vault is
        log.warning("A destination's secret could not be read. %s %s", error, error.hint)
        message = "The destination's secret could not be read from Vault."
        hint = "Try again, or have the operator look at the broker's output."
        raise StrongroomError(Code.CUSTODY_UNAVAILABLE, message, hint) from None
    keys.keyring.require_available()  # the lease may have lapsed while Vault was asked
    return found


async def _looked_up(keys: Keys, held: Opened) -> dict[str, bytes]:
    vault = keys.keyring.custodies.secret
    return {
        name: value if isinstance(value, bytes) else await vault(*value)
        for name, value in held.items()
    }
