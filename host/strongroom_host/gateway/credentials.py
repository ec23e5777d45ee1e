"""What the gateway adds to a call: secrets, OAuth access tokens and its own JWTs."""

import asyncio
import json
import re
import time
from base64 import b64encode
from collections import deque
from collections.abc import Mapping
from urllib.parse import quote_plus, urlencode

from strongroom_host.gateway.bodies import Body
from strongroom_host.gateway.destination import PLACEHOLDER, Destination
from strongroom_host.gateway.upstream import Upstream
from strongroom_proto.errors import Code, StrongroomError

_FIT_FOR_A_HEADER = re.compile(rb"[!-~]([ -~]{0,8000}[!-~])?")
_UNSTATED_LIFE, _LONGEST_LIFE = 60, 3600


class AccessTokens:
    """By the client credentials grant: RFC 6749, section 4.4."""

    def __init__(self, destination: Destination, upstream: Upstream) -> None:
        self._settings, self._upstream = destination.settings, upstream
        self._lock = asyncio.Lock()
        self._secret, self._token, self._until = b"", b"", 0.0
        self.recent: deque[bytes] = deque(maxlen=4)  # an earlier one may still be good

    async def get(self, secret: bytes) -> bytes:
        async with self._lock:
            if secret != self._secret or (time.monotonic() >= self._until):
                asked = time.monotonic()
                self._token, life = await self._fetch(secret)
                self.recent.append(self._token)
                self._secret, self._until = secret, asked + life * 0.9
            return self._token

    def forget(self) -> None:
        self._until = 0

    async def _fetch(self, secret: bytes) -> tuple[bytes, float]:
        oauth = self._settings.oauth
        login = b64encode(f"{quote_plus(oauth.client_id)}:{quote_plus(secret)}".encode()).decode()
        asked = {"scope": oauth.scope, "resource": oauth.resource, "audience": oauth.audience}
        form = {"grant_type": "client_credentials"}
        form |= {name: value for name, value in asked.items() if value}
        headers = {
            "Authorization": f"Basic {login}",
            "Content-Type": "application/x-www-form-urlencoded",
            "Accept": "application/json",
        }
        async with self._upstream.request(
            "POST", oauth.token_url, headers.items(), urlencode(form).encode()
        ) as response:
            data = b"".join([piece async for piece in Body(response, 1 << 16)])
        try:
            reply = json.loads(data)
            token = reply["access_token"].encode()
            if response.status == 200 and _FIT_FOR_A_HEADER.fullmatch(token):
                return token, min(int(reply.get("expires_in") or _UNSTATED_LIFE), _LONGEST_LIFE)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            pass
        name, status = self._settings.name, response.status
        message = f"The token server of {name} gave no token (HTTP {status})."
        raise StrongroomError(
            Code.DESTINATION_FAILED,
            message,
            "Have the operator check the destination's OAuth settings and secret.",
        )


def headers_for(destination: Destination, values: Mapping[str, bytes]) -> list[tuple[str, str]]:
    """`values` has one for each placeholder."""
    for name in destination.placeholders:
        require_fit(name, values[name], Code.DESTINATION_FAILED)
    return [
        (header.name, PLACEHOLDER.sub(lambda found: values[found[1]].decode(), header.value))
        for header in destination.settings.headers
    ]


def require_fit(name: str, value: bytes, code: Code) -> None:
    if not _FIT_FOR_A_HEADER.fullmatch(value):
        message = f"The value of {name} is not one line of ASCII, so it cannot go in a header."
        raise StrongroomError(code, message, "Replace it with `strongroom secret add --replace`.")
