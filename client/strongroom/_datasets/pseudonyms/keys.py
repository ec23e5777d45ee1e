"""The key that makes tokens. It never goes to a broker, which knows only its id."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from strongroom._broker.profiles import default_home
from strongroom._files import file_errors
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.text import decode
from strongroom_proto.v1.dataset_pb2 import Dataset

_PREFIX = "STRONGROOM-PSEUDONYM-KEY-1-"
_KEY = re.compile(rf"\s*{_PREFIX}([0-9a-fA-F]{{64}})\s*")

Home = str | os.PathLike[str] | None  # where the profiles are, if not in the usual place


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> "Key":
        return cls(os.urandom(32))

    @classmethod
    def read(cls, path: Path) -> "Key":
        with file_errors(), path.open("rb") as file, suppress(StrongroomError):
            if found := _KEY.fullmatch(decode(file.read(1024), str(path))):
                return cls(bytes.fromhex(found[1]))
        message = f"{path} is not a pseudonym key, which is one line that starts with {_PREFIX}."
        hint = (
            "Whoever has the key can save a copy with `strongroom dataset pseudonym-key DATASET "
            "FILE`."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)

    @property
    def id(self) -> str:
        (mac := self.mac_of_kind("")).update(b"key id")  # no token has an empty kind
        return mac.finalize()[:16].hex()

    def mac_of_kind(self, kind: str) -> HMAC:
        """It awaits the value."""
        (mac := HMAC(self.secret, SHA256())).update(kind.encode() + b"\0")
        return mac

    def write(self, path: Path) -> None:
        write_private(path, f"{_PREFIX}{self.secret.hex()}\n".encode())

    def keep(self, home: Home = None) -> Path:
        """Where `of_dataset` will find it."""
        _folder(home).mkdir(mode=0o700, parents=True, exist_ok=True)
        self.write(path := _folder(home) / f"{self.id}.key")
        return path


def of_dataset(dataset: Dataset, given: Path | None, home: Home = None) -> Key:
    """The one in the file that is given, or else in any that is kept on this machine."""
    if not (wanted := dataset.pseudonyms.key_id):
        message = f"'{dataset.name}' is not pseudonymised, so it has no tokens and no key for them."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "See `dataset add --pseudonymise`.")
    for path in [given] if given else sorted(_folder(home).glob("*.key")):
        try:
            if (key := Key.read(path)).id == wanted:
                return key
        except StrongroomError:
            if given:
                raise
    where = f"{given} is a different key" if given else f"that key is not in {_folder(home)}"
    raise StrongroomError(
        Code.WRONG_KEY,
        f"The tokens of '{dataset.name}' are made with the key {wanted}, and {where}.",
        "Get the key from your backup or from another owner, and give it with --pseudonym-key "
        "FILE. The broker never had it. If the key is lost, runs and --reveal still work on the "
        "existing versions, but new data must go in a new dataset, whose tokens will differ.",
    )


def _folder(home: Home) -> Path:
    return Path(home or default_home(), "pseudonym-keys")
