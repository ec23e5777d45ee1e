"""HashiCorp Vault or OpenBao: transit for the master key, and KV version 2 for secrets."""

import logging
import math
import time
from base64 import b64decode, b64encode
from typing import Any

import requests
from hvac.adapters import RawAdapter

from strongroom_host.custody.credential import Credential
from strongroom_host.custody.interface import SECONDS, Protected, unavailable
from strongroom_host.custody.settings import VaultSettings
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_SECRET, check_at_most

log = logging.getLogger("strongroom.custody")

_RENEW = "auth/token/renew-self"
_HINTS = {
    403: "Check that the Vault token is valid, that its policy allows that path, and that the "
    "transit key exists.",
    503: "Unseal Vault, or wait until it is available.",
}
_CHECK = "Check [custody.vault] in broker.toml."


class Vault:
    def __init__(self, settings: VaultSettings) -> None:
        self._settings = settings
        self._token = Credential("Vault token", settings.token_file, settings.token_env)
        self._renewed, self._renewal_due, self._life = "", 0.0, 0  # the token, and its seconds

    def renew_token(self) -> float:
        """If it is new, or a third of its life has passed. Gives the seconds until that is so."""
        token, now = self._token.read(), time.monotonic()
        if token != self._renewed or now >= self._renewal_due:
            life = self._renew()
            if token == self._renewed and life < self._life - 1:  # Vault rounds
                log.warning("The Vault token reaches its maximum life in %d s. Replace it.", life)
            self._renewed, self._life = token, life
            self._renewal_due = now + (life / 3 if life else math.inf)
        return self._renewal_due - now

    def _renew(self) -> int:
        """The token's new life, in seconds. 0 if it is of a kind that cannot be renewed."""
        if (reply := self._send(_RENEW, {})).status_code == 400:
            return 0
        try:
            return int(self._part(reply, _RENEW, "auth")["lease_duration"])
        except (LookupError, TypeError, ValueError):
            raise self._strange() from None

    def protect(self, master: bytes, instead_of: str) -> Protected:
        mount, name = self._settings.transit_mount, self._settings.key
        if instead_of.rpartition(":")[0] == f"{mount}/{name}":
            # Vault's own operators may keep this right to themselves, and have used it already.
            self._ask(f"{mount}/keys/{name}/rotate", {}, bear=403)
        given = {"plaintext": b64encode(master).decode()}
        ciphertext = self._text(f"{mount}/encrypt/{name}", given, "ciphertext")
        version = ciphertext.partition(":")[2].partition(":")[0]  # of vault:v1:BASE64
        if (key := f"{mount}/{name}:{version}") == instead_of:
            raise unavailable(
                f"The token may not rotate the transit key, whose newest version is still {key}.",
                f"Have someone run `vault write -f {mount}/keys/{name}/rotate`, then try again.",
            )
        return Protected(key, ciphertext.encode())

    def recover(self, protected: Protected) -> bytes:
        mount, _, name = protected.key.rpartition(":")[0].rpartition("/")
        given = {"ciphertext": protected.ciphertext.decode()}
        try:
            return b64decode(self._text(f"{mount}/decrypt/{name}", given, "plaintext"))
        except ValueError:
            raise self._strange() from None

    def discard(self, before: str) -> None:
        """Older backups need them, so when they go is for Vault's operators to say."""

    def secret(self, path: str, field: str) -> bytes:
        mount, path = self._settings.kv_mount, f"{self._settings.kv_prefix}/{path}"
        fields = self._ask(f"{mount}/data/{path}", None, bear=404).get("data")
        value = fields.get(field) if isinstance(fields, dict) else None
        if not value or not isinstance(value, str):
            raise StrongroomError(
                Code.NOT_FOUND,
                f"Vault has no text in the field {quoted(field)} of {mount}/{path}.",
                f"Put it there with `vault kv put -mount={mount} {path} {field}=-`.",
            )
        check_at_most(len(data := value.encode()), MAX_SECRET, f"The secret at {mount}/{path}")
        return data

    def _text(self, path: str, given: dict[str, str], wanted: str) -> str:
        if not isinstance(found := self._ask(path, given).get(wanted), str):
            raise self._strange()
        return found

    def _ask(self, path: str, given: dict[str, str] | None, bear: int = 0) -> dict[str, Any]:
        """The reply's `data`, which is empty for the status `bear`."""
        reply = self._send(path, given)
        return {} if reply.status_code in (bear, 204) else self._part(reply, path, "data")

    def _part(self, reply: requests.Response, path: str, name: str) -> dict[str, Any]:
        status = reply.status_code
        try:
            document = reply.json()
            if status == 200:
                return dict(document[name])
            said = ": " + quoted(" ".join(" ".join(document["errors"]).split()))
        except (ValueError, LookupError, TypeError):
            if status == 200:
                raise self._strange() from None
            said = ""
        message = f"Vault at {self._settings.address} answered {path} with HTTP {status}{said}."
        if (path, status) == (_RENEW, 403):
            raise unavailable(
                message,
                "Check that the Vault token is valid, and that its policy allows that path.",
            )
        if "(too old)" in said:
            raise unavailable(message, "Lower the transit key's min_decryption_version.")
        raise unavailable(message, _HINTS.get(status, _CHECK))

    def _send(self, path: str, given: dict[str, str] | None) -> requests.Response:
        configured, token = self._settings, self._token.read()
        if not token.isascii():
            raise unavailable(
                "The Vault token is not ASCII.",
                "Check the file or variable that `token_file` or `token_env` names.",
            )
        # Not hvac.Client, which takes defaults from VAULT_ variables. Nor does a proxy variable
        # or a redirect choose where the token goes.
        with requests.Session() as session:
            session.trust_env, session.verify = False, configured.ca or True
            adapter = RawAdapter(
                configured.address,
                token,
                timeout=SECONDS,
                allow_redirects=False,
                session=session,
                namespace=configured.namespace,
                ignore_exceptions=True,
            )
            try:
                return adapter.request("GET" if given is None else "POST", f"v1/{path}", json=given)
            except requests.exceptions.SSLError:
                problem = "failed TLS, or its certificate is not trusted for that name"
                hint = "Set `ca` under [custody.vault] to a PEM file of its CA."
            except requests.Timeout:
                problem, hint = f"did not answer within {SECONDS} s", "Check that Vault is running."
            except requests.RequestException:
                problem, hint = "cannot be reached", f"Check that Vault is running. {_CHECK}"
            except OSError:
                problem, hint = f"needs the CA file {configured.ca}, which cannot be read", _CHECK
        raise unavailable(f"Vault at {configured.address} {problem}.", hint)

    def _strange(self) -> StrongroomError:
        return unavailable(f"{self._settings.address} does not answer as Vault does.", _CHECK)
