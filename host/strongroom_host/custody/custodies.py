"""The custodies that broker.toml names. There is no other way to name one."""

import asyncio
import math
from pathlib import Path
from typing import TYPE_CHECKING

from strongroom_host.custody.file import KeyFile
from strongroom_host.custody.interface import Custody, aside, unavailable
from strongroom_host.custody.settings import CustodySettings
from strongroom_proto.errors import Code, StrongroomError, extra

if TYPE_CHECKING:
    from strongroom_host.custody.vault import Vault


class Custodies:
    def __init__(
        self, folder: Path, settings: CustodySettings, stewards: Custody | None = None
    ) -> None:
        """A sealed broker has `stewards`, and no other."""
        self.settings, self.chosen = settings, "stewards" if stewards else settings.master_key
        self._all: dict[str, Custody] = (
            {"stewards": stewards} if stewards else {"file": KeyFile(folder)}
        )
        self._vault: Vault | None = None
        self._recent: dict[tuple[str, str], asyncio.Task[bytes]] = {}
        if settings.vault:
            with extra("vault", "[custody.vault]"):
                from strongroom_host.custody import vault
            self._all["vault"] = self._vault = vault.Vault(settings.vault)
        if settings.pkcs11:
            with extra("pkcs11", "[custody.pkcs11]"):
                from strongroom_host.custody import hsm
            self._all["pkcs11"] = hsm.Hsm(settings.pkcs11)

    def __getitem__(self, name: str) -> Custody:
        if name not in self._all:
            message = f"A master key is in {name}, but broker.toml has no [custody.{name}]."
            raise unavailable(
                message, "Put that table back, and keep it until a rotation has moved the key."
            )
        return self._all[name]

    @property
    def secrets_folder(self) -> str:
        """Empty if secrets are not read from Vault."""
        vault = self.settings.vault
        return f"{vault.kv_mount}/{vault.kv_prefix}" if vault and vault.kv_mount else ""

    def require_secrets(self) -> "Vault":
        if not self._vault or not self.secrets_folder:
            hint = "The operator sets kv_mount and kv_prefix under [custody.vault] in broker.toml."
            message = "This broker is not set up to read secrets from Vault."
            raise StrongroomError(Code.UNSUPPORTED, message, hint)
        return self._vault

    async def renew_token(self) -> float:
        """Vault's, if that is due. Gives the seconds until it next is."""
        return await aside(self._vault.renew_token) if self._vault else math.inf

    async def secret(self, path: str, field: str) -> bytes:
        """From under `secrets_folder`, as it was at most one lease ago."""
        vault = self.require_secrets()
        if (key := (path, field)) not in self._recent:
            loop = asyncio.get_running_loop()
            stale = loop.time() + self.settings.lease_seconds

            def expire(done: "asyncio.Task[bytes]") -> None:
                failed = done.cancelled() or done.exception()
                loop.call_at(0 if failed else stale, self._recent.pop, key)

            self._recent[key] = loop.create_task(aside(lambda: vault.secret(path, field)))
            self._recent[key].add_done_callback(expire)
        return await asyncio.shield(self._recent[key])
