"""Profiles: for each identity on this machine, its broker, its certificate and its key."""

import difflib
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import platformdirs

from strongroom._sso.profile import Saved, SignedIn
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_name
from strongroom_proto.pem import check_credentials
from strongroom_proto.private import write_private
from strongroom_proto.text import decode
from strongroom_proto.transport import Credentials

FORMAT = 1


def default_home() -> Path:
    chosen = os.environ.get("STRONGROOM_HOME") or platformdirs.user_data_dir("strongroom", False)
    return Path(chosen).expanduser().absolute()


class Profiles:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._folder = Path(home or default_home(), "profiles")
        self._default = self._folder / "default"

    def resolve(self, name: str | None) -> str:
        """The name given, or $STRONGROOM_PROFILE, or else the first profile that was made."""
        if name := name or os.environ.get("STRONGROOM_PROFILE"):
            return name
        if not self._default.exists():
            raise StrongroomError(Code.NOT_SET_UP, f"There is no profile in {self._folder.parent}.")
        return decode(self._default.read_bytes(), str(self._default)).strip()

    def load(self, name: str | None) -> Credentials:
        path = self._path(name := self.resolve(name))
        if not path.exists():
            hint = f"The profiles here are: {', '.join(known)}." if (known := self.names()) else ""
            if close := difflib.get_close_matches(name, known, 1):
                hint = f"Did you mean '{close[0]}'? {hint}"
            raise StrongroomError(Code.NOT_SET_UP, f"There is no profile named '{name}'.", hint)
        try:
            fields = json.loads(decode(path.read_bytes(), str(path)))
            if fields.pop("format") != FORMAT:
                raise ValueError
            if "measurement" in fields:
                from strongroom._broker.first_profile import complete

                self.save(name, credentials := complete(**fields))
            elif "certificate_file" in fields:
                credentials = Credentials(certificate="", key="", **fields).read_again()
            elif "issuer" in fields or "token_file" in fields:
                saved = Saved(name, partial(self.load, name), partial(self.save, name))
                credentials = SignedIn(**fields, saved=saved)
            else:
                credentials = Credentials(**fields)
            check_credentials(credentials.ca, credentials.certificate, credentials.key)
        except (ValueError, TypeError, KeyError, AttributeError):
            message = f"The profile {path} is damaged, or from a newer Strongroom."
            hint = "Restore it from a backup, or log in again."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None
        return credentials

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.json"))

    def exists(self, name: str) -> bool:
        return self._path(name).exists()

    def reserve(self, name: str, replacing: bool = False) -> None:
        """Check that a new profile can be saved, before an invitation is spent on it."""
        if self.exists(name) and not replacing:
            message = f"There is already a profile named '{name}' in {self._folder}."
            hint = (
                f"If you no longer need that profile, delete {self._path(name).name} in that "
                "folder."
            )
            raise StrongroomError(Code.ALREADY_EXISTS, message, hint)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self._folder / ".probe", b"\n")
        (self._folder / ".probe").unlink(missing_ok=True)

    def save(self, name: str, credentials: Credentials) -> None:
        if credentials.certificate_file:  # a company's key stays where the company put it
            credentials = replace(credentials, certificate="", key="")
        fields = vars(credentials) | {"saved": None}
        self._write(name, {key: value for key, value in fields.items() if value})

    def save_first(self, name: str, address: str, key: str, measurement: str, root: str) -> None:
        """Of a sealed broker that has not yet started. Its first use completes it."""
        self._write(
            name, {"address": address, "key": key, "measurement": measurement, "root": root}
        )

    def _write(self, name: str, fields: dict[str, object]) -> None:
        document = json.dumps({"format": FORMAT, **fields}, indent=2)
        write_private(self._path(name), document.encode())
        if not self._default.exists():
            write_private(self._default, name.encode())

    def _path(self, name: str) -> Path:
        return self._folder / f"{check_name(name, 'profile')}.json"
