"""A PKCS#11 token. Each master key has an AES key there, which is made there and cannot leave."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pkcs11
from pkcs11 import Attribute, GCMParams, KeyType, Mechanism, MechanismFlag, ObjectClass

from strongroom_host.custody.credential import Credential
from strongroom_host.custody.interface import SECONDS, Protected, unavailable
from strongroom_host.custody.settings import Pkcs11Settings

_NONCE = 12
_CHECK = "Check the HSM, and [custody.pkcs11] in broker.toml."
_one_at_a_time = threading.Lock()  # a module, and who is logged in to it, belong to the process


class Hsm:
    def __init__(self, settings: Pkcs11Settings) -> None:
        self._settings = settings
        self._pin, self._refused = Credential("PIN", settings.pin_file, settings.pin_env), ""

    def protect(self, master: bytes, instead_of: str) -> Protected:
        name, nonce = os.urandom(8), os.urandom(_NONCE)
        label = f"{self._settings.key}-{name.hex()}"
        with self._session(write=True) as session:
            key = session.generate_key(
                KeyType.AES,
                256,
                id=name,
                label=label,
                store=True,
                capabilities=MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
                template={
                    Attribute.PRIVATE: True,
                    Attribute.SENSITIVE: True,
                    Attribute.EXTRACTABLE: False,
                },
            )
            return Protected(label, nonce + key.encrypt(master, **_gcm(nonce)))

    def recover(self, protected: Protected) -> bytes:
        nonce, sealed = protected.ciphertext[:_NONCE], protected.ciphertext[_NONCE:]
        with self._session() as session:
            try:
                key = session.get_key(ObjectClass.SECRET_KEY, KeyType.AES, protected.key)
            except pkcs11.NoSuchKey:
                message = f"The PKCS#11 token has no key labelled {protected.key}."
                raise unavailable(message, "Restore that key from the HSM's backup.") from None
            return bytes(key.decrypt(sealed, **_gcm(nonce)))

    def discard(self, before: str) -> None:
        """Older backups need them, so when they go is for the HSM's operators to say."""

    @contextmanager
    def _session(self, write: bool = False) -> Iterator[Any]:
        module, label, pin = self._settings.module, self._settings.token_label, self._pin.read()
        token = f"The PKCS#11 token '{label}'"
        wrong = unavailable(
            f"{token} refused the PIN.",
            "Correct the PIN. The broker does not retry a wrong one, which could lock the token.",
        )
        if not _one_at_a_time.acquire(timeout=SECONDS):
            raise unavailable(f"{token} does not answer.", _CHECK)
        try:
            if pin == self._refused:  # a few more tries would lock the token
                raise wrong
            with pkcs11.lib(module).get_token(token_label=label).open(write, pin) as session:
                yield session
        except (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange):
            self._refused = pin
            raise wrong from None
        except pkcs11.PKCS11Error as error:
            with suppress(pkcs11.PKCS11Error):  # a module finds a token anew only when it starts
                pkcs11.unload(module)
            if isinstance(error, pkcs11.NoSuchToken):
                raise unavailable(f"{module} has no token labelled '{label}'.", _CHECK) from None
            cause = f"{type(error).__name__} {error}".strip()
            raise unavailable(f"{token} cannot be used: {cause}.", _CHECK) from None
        finally:
            _one_at_a_time.release()


def _gcm(nonce: bytes) -> dict[str, object]:
    return {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce)}
