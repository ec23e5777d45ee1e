"""A profile that came by single sign-on, and keeping its short-lived certificate current.

A workload gets the next one by itself, for the same key, when its file has a new token. A token
works once, so processes that share a profile take up whichever certificate one of them saved.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from strongroom._sso.exchange import Applicant, digest_of, read_token
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import Credentials

_LOOK_SECONDS, _RETRY_SECONDS = 1, 30  # while the present certificate still works
_RACE_SECONDS = 2  # for another process to save what it got for the same token


@dataclass(frozen=True)
class Saved:
    """Where a profile is kept."""

    name: str
    load: Callable[[], Credentials]
    save: Callable[[Credentials], None]


@dataclass(frozen=True)
class SignedIn(Credentials):
    issuer: str = ""  # a person's
    token_file: str = ""  # a workload's
    used_token: str = ""  # the SHA-256 of the last token in that file that was used
    saved: Saved | None = field(default=None, compare=False, repr=False)


class Renewal:
    """For one connection, which calls it before each request and from one thread at a time."""

    def __init__(self, own: SignedIn, saved: Saved) -> None:
        self._own, self._saved = own, saved
        self._expiry, self._next_look = pem.expiry_of(own.certificate), 0.0

    def current(self) -> Credentials:
        if self._has_expired or time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._take_saved()
            if self._own.token_file and pem.life_spent(self._own.certificate, _now()) > 0.5:
                self._renew()
        if self._has_expired:
            message = (
                f"The sign-in of '{self._saved.name}' ended at {self._expiry:%Y-%m-%d %H:%M} UTC."
            )
            hint = f"Run `strongroom login --sso --as {self._saved.name}`."
            if self._own.token_file:
                hint = f"Put a new token in {self._own.token_file}. Each token works only once."
            raise StrongroomError(Code.UNAUTHENTICATED, message, hint)
        return self._own

    @property
    def _has_expired(self) -> bool:
        return self._expiry <= _now()

    def _renew(self) -> None:
        try:
            self._exchange()
        except (StrongroomError, OSError) as error:
            self._next_look = time.monotonic() + _RETRY_SECONDS
            may_have_lost = getattr(error, "code", None) == Code.UNAUTHENTICATED
            give_up = time.monotonic() + _RACE_SECONDS * may_have_lost
            while self._has_expired and time.monotonic() < give_up:
                time.sleep(0.1)
                self._take_saved()
            if self._has_expired and isinstance(error, StrongroomError):
                raise

    def _exchange(self) -> None:
        own = self._own
        if digest_of(token := read_token(Path(own.token_file))) == own.used_token:
            return
        identity, new = Applicant(own.address, own.ca, own.sealed, own.key).sign_in_workload(token)
        if holder_of(new) != holder_of(own):
            message = (
                f"The token in {own.token_file} is now for another identity, '{identity.name}'."
            )
            raise StrongroomError(Code.CONFLICT, message, "Log in again, with a new token.")
        self._use(replace(own, ca=new.ca, certificate=new.certificate, used_token=digest_of(token)))
        with suppress(OSError, StrongroomError):  # and then this process alone has it
            if holder_of(self._saved.load()) == holder_of(own):
                self._saved.save(self._own)

    def _take_saved(self) -> None:
        """Never another identity's, which a program that is running must not become."""
        with suppress(StrongroomError, OSError):
            new = self._saved.load()
            is_same = (
                holder_of(new) == holder_of(self._own) and new.certificate != self._own.certificate
            )
            if (
                isinstance(new, SignedIn)
                and is_same
                and pem.expiry_of(new.certificate) >= self._expiry
            ):
                self._use(new)

    def _use(self, new: SignedIn) -> None:
        self._own, self._expiry = new, pem.expiry_of(new.certificate)


def holder_of(credentials: Credentials) -> x509.Name:
    return x509.load_pem_x509_certificate(credentials.certificate.encode()).subject


def _now() -> datetime:
    return datetime.now(UTC)
