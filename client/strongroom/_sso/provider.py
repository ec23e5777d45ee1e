"""A client of an OpenID Connect provider. It gets an ID token, which only the broker judges."""

import json
import secrets
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import HTTPSHandler, OpenerDirector, ProxyHandler, Request

from oauthlib.oauth2 import DeviceClient, OAuth2Error, WebApplicationClient

from strongroom_proto import sso
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1.identity_pb2 import Issuer

_SECONDS = 30
_POLL_SECONDS = 5  # if the provider names none, and what `slow_down` adds (RFC 8628, section 3.5)


@dataclass(frozen=True)
class CodeFlow:
    """One that has begun. The person's browser goes to `url`."""

    url: str
    redirect_uri: str
    state: str
    verifier: str = field(repr=False)

    def is_answered_by(self, query: Mapping[str, str]) -> bool:
        state = query.get("state", "")
        return state.isascii() and secrets.compare_digest(state, self.state)


class Provider:
    def __init__(self, issuer: Issuer, client_id: str, secret: str = "") -> None:
        self._url, self._client_id, self._secret = issuer.url, client_id, secret
        self._scopes = list(dict.fromkeys(["openid", *issuer.scopes]))
        # These two alone, so that it follows no redirect and speaks nothing but HTTPS.
        self._opener = OpenerDirector()
        self._opener.add_handler(ProxyHandler())
        tls = ssl.create_default_context(cadata=issuer.ca_certificates or None)
        self._opener.add_handler(HTTPSHandler(context=tls))
        with self._errors():
            if not self._url.startswith("https://"):
                raise ValueError("does not use https")
            self._discovered = _object_in(self._send(sso.discovery_url(self._url)))

    def begin(self, redirect_uri: str, nonce: str, ask_again: bool = False) -> CodeFlow:
        """The code flow, with PKCE. `ask_again` is for a browser that someone has signed out of."""
        client, state = WebApplicationClient(self._client_id), secrets.token_urlsafe(32)
        verifier = secrets.token_urlsafe(48)
        with self._errors():
            url = client.prepare_request_uri(
                self._endpoint("authorization_endpoint"),
                redirect_uri,
                self._scopes,
                state,
                code_challenge=client.create_code_challenge(verifier, "S256"),
                code_challenge_method="S256",
                nonce=nonce,
                prompt="login" if ask_again else None,
            )
        return CodeFlow(url, redirect_uri, state, verifier)

    def finish(self, flow: CodeFlow, query: Mapping[str, str]) -> str:
        """`query` is what the browser came back with."""
        client = WebApplicationClient(self._client_id)
        with self._errors():
            # RFC 9207: the answer may be another provider's.
            is_promised = self._discovered.get("authorization_response_iss_parameter_supported")
            if query.get("iss", None if is_promised else self._url) != self._url:
                raise ValueError("is not the issuer that answered")
            # The library takes only https, which a loopback address lacks. It reads just the query.
            client.parse_request_uri_response(f"{self._url}?{urlencode(query)}", flow.state)
            body = client.prepare_request_body(
                redirect_uri=flow.redirect_uri,
                code_verifier=flow.verifier,
                client_secret=self._secret or None,
            )
            return self._id_token(client, body)

    def by_device(self, nonce: str, show: Callable[[str, str], None]) -> str:
        """The device flow. `show` is given a URL, and the code to enter there."""
        client = DeviceClient(self._client_id)
        asked = {"client_id": self._client_id, "scope": " ".join(self._scopes), "nonce": nonce}
        with self._errors():
            reply = self._send(self._endpoint("device_authorization_endpoint"), urlencode(asked))
            if "error" in (begun := _object_in(reply)):
                client.parse_request_body_response(reply)  # which raises it
            # Google has another name for it.
            show(
                str(begun.get("verification_uri") or begun["verification_url"]),
                str(begun["user_code"]),
            )
            body = client.prepare_request_body(begun["device_code"], include_client_id=True)
            pause = max(float(begun.get("interval", _POLL_SECONDS)), 1)
            give_up = time.monotonic() + float(begun["expires_in"])
            while time.monotonic() < give_up:
                time.sleep(pause)
                try:
                    return self._id_token(client, body)
                except OAuth2Error as error:
                    if error.error not in ("authorization_pending", "slow_down"):
                        raise
                    pause += _POLL_SECONDS * (error.error == "slow_down")
        raise StrongroomError(Code.DEADLINE_EXCEEDED, "The code has expired.", "Log in again.")

    def _id_token(self, client: Any, body: str) -> str:
        reply = self._send(self._endpoint("token_endpoint"), body)
        _object_in(reply)
        return str(client.parse_request_body_response(reply)["id_token"])

    def _endpoint(self, name: str) -> str:
        return sso.endpoint(self._discovered, self._url, name)

    def _send(self, url: str, form: str = "") -> str:
        """The body, whatever the status, as OAuth's errors are in it."""
        request = Request(url, form.encode() or None, {"Accept": "application/json"})  # noqa: S310
        with self._opener.open(request, timeout=_SECONDS) as reply:
            return str(reply.read(sso.MAX_DOCUMENT).decode(errors="replace"))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        code = Code.DESTINATION_FAILED
        hint = "Try again, or ask the operator to check [sso] in broker.toml."
        try:
            yield
            return
        except OAuth2Error as error:
            code, problem = Code.UNAUTHENTICATED, f"refused: {quoted(str(error).strip())}"
        except (OSError, HTTPException) as error:
            is_tls = isinstance(error, URLError) and isinstance(error.reason, ssl.SSLError)
            problem = "could not be verified by TLS" if is_tls else "cannot be reached"
        except (KeyError, TypeError) as error:
            problem = f"gave a reply without a valid {error}"
        except ValueError as error:
            problem = str(error)
        raise StrongroomError(code, f"The issuer {quoted(self._url)} {problem}.", hint)


def _object_in(reply: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(reply), dict):
            return document
    raise ValueError("did not answer with a JSON object")
