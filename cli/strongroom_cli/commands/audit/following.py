"""The loop that `log watch` and `log events` run for as long as they are left."""

import time
from collections.abc import Callable

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_cli import output
from strongroom_cli.invocation import chosen_profile, dial
from strongroom_proto.errors import FAILED, Code, StrongroomError

_RENEWAL_SECONDS = 2  # between the broker's replacing a certificate and the profile's having it


def follow_log(look: Callable[[Connection], None], interval: float, once: bool) -> None:
    """Waits for a broker that is down, but not for one that refuses it or lies."""
    while True:
        with dial() as broker:
            if once:
                return look(broker)
            while _look_again(look, broker):
                time.sleep(interval)


def _look_again(look: Callable[[Connection], None], broker: Connection) -> bool:
    """Returns False if the profile was renewed, and so needs a new connection."""
    try:
        look(broker)
    except StrongroomError as error:
        if error.code == Code.UNCONFIRMED:
            message = "The broker says that it was restored, so its log may have lost entries."
            hint = (
                "Keep the entries that you have copied, and ask the operator. Once an admin has "
                "reconfirmed the broker, run this again to compare them with its log."
            )
            raise StrongroomError(error.code, message, hint) from None
        if error.code == Code.UNAUTHENTICATED:
            time.sleep(_RENEWAL_SECONDS)
        elif error.code.exit_code != FAILED:
            raise
        if Profiles().load(chosen_profile.get()).certificate != broker.credentials.certificate:
            return False
        if error.code == Code.UNAUTHENTICATED:
            raise
        output.notice(f"{error.message} Trying again.")
    return True
