"""What a sealed broker's address answers over plain HTTP, beside its API."""

import json
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from strongroom_proto.errors import Code, StewardsMissing, StrongroomError
from strongroom_proto.limits import check_name

STEWARD, WAITING, FIRST_PROFILE, RELEASES = "/steward", "/waiting", "/first-profile", "/releases"

_LARGEST = 16 << 20


def get(address: str, path: str, seconds: float = 10) -> bytes:
    """Nothing vouches for the answer."""
    try:
        with closing(HTTPConnection(address, timeout=seconds)) as connection:
            connection.request("GET", path)
            if (response := connection.getresponse()).status == HTTPStatus.OK:
                return response.read(_LARGEST)
    except (OSError, HTTPException):
        message = f"The broker at {address} cannot be reached."
        raise StrongroomError(Code.BROKER_UNREACHABLE, message) from None
    if response.status == HTTPStatus.NOT_FOUND:
        raise StrongroomError(Code.NOT_FOUND, f"The broker at {address} has no {path}.")
    raise StrongroomError(Code.BUSY, f"The broker at {address} is starting.")


def waiting_for(address: str) -> StrongroomError | None:
    """Why a locked broker takes no calls. It has no key yet with which to say so over TLS."""
    with suppress(StrongroomError, ValueError, TypeError):
        names = [check_name(name, "steward") for name in json.loads(get(address, WAITING, 2))]
        return StewardsMissing(names) if names else None
    return None
