"""What `login --sso` does."""

import threading
import webbrowser
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom._sso.exchange import Applicant, digest_of, read_token
from strongroom._sso.profile import SignedIn, holder_of
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import visible
from strongroom_proto.transport import Credentials
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.identity_pb2 import Identity


@dataclass(frozen=True)
class Way:
    """Of getting a token."""

    issuer: str
    device: bool
    port: int
    token_file: Path | None


def log_in(name: str, applicant: Applicant | None, way: Way) -> tuple[str, Identity]:
    """Gives the profile's name. With no applicant, a saved profile says where to sign in."""
    profiles, before = Profiles(), None
    if not applicant:
        if not (before := _signed_in(profiles, name := _resolved(profiles, name))):
            message = "The first login needs --address and --ca."
            raise wrong_usage(message, "To log in again, name the profile with --as.")
        applicant = Applicant(before.address, before.ca, before.sealed)
    applicant.require_trust(_was_sealed(profiles, applicant))
    if name:  # before a token is used
        _make_room(profiles, name, applicant)
    token_file, issuer, used = way.token_file or (before and before.token_file), "", ""
    if token_file:
        token_file = str(Path(token_file).absolute())  # not resolved: a pod's is a link that moves
        used = digest_of(token := read_token(Path(token_file)))
        if known := _already_logged_in(profiles, name, applicant, used):
            return known
        identity, own = applicant.sign_in_workload(token)
    else:
        issuer, token = _persons_token(
            applicant, way.issuer or (before.issuer if before else ""), way
        )
        identity, own = applicant.sign_in(token)
        _require_same_person(profiles, name, identity, own)
    _make_room(profiles, name := name or identity.name, applicant)
    profiles.save(
        name, SignedIn(**vars(own), issuer=issuer, token_file=token_file or "", used_token=used)
    )
    return name, identity


def _was_sealed(profiles: Profiles, applicant: Applicant) -> bool:
    """By an earlier sign-in, which a false broker with the same name in its CA could replace."""
    saved = filter(None, (_signed_in(profiles, name) for name in profiles.names()))
    return any(own.sealed and pem.broker_of(own.ca) == pem.broker_of(applicant.ca) for own in saved)


def _make_room(profiles: Profiles, name: str, applicant: Applicant) -> None:
    """Only a sign-in to the same broker is replaced, as another sign-in can make it again."""
    old = _signed_in(profiles, name)
    is_same = old and pem.broker_of(old.ca) == pem.broker_of(applicant.ca)
    profiles.reserve(name, replacing=bool(is_same))


def _require_same_person(
    profiles: Profiles, name: str, identity: Identity, own: Credentials
) -> None:
    """The browser may be signed in as someone else. After a restore, only the name may match."""
    old = _signed_in(profiles, name)
    if old and holder_of(old) != holder_of(own) and identity.name != name:
        message = f"You signed in as '{identity.name}', but the profile '{name}' is someone else's."
        hint = "Sign out at the provider and try again, or give --address, --ca and another --as."
        raise StrongroomError(Code.CONFLICT, message, hint)


def _persons_token(applicant: Applicant, issuer_name: str, way: Way) -> tuple[str, str]:
    from strongroom._sso import browser  # slow to load
    from strongroom._sso.provider import Provider

    issuer = applicant.issuer(issuer_name)
    provider = Provider(issuer, issuer.client_id)
    if way.device:
        return issuer.name, provider.by_device(applicant.nonce, _show_code)
    return issuer.name, browser.id_token(provider, applicant, way.port, _open)


def _show_code(url: str, code: str) -> None:
    output.notice(f"On any device, open {visible(url)} and enter the code {visible(code)}")


def _open(url: str) -> None:
    output.notice(f"Sign in with your browser. If it does not open, go to:\n{visible(url)}")
    # Some browsers return only when they are closed.
    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


def _resolved(profiles: Profiles, name: str) -> str:
    with suppress(StrongroomError):
        return profiles.resolve(name)
    return ""


def _signed_in(profiles: Profiles, name: str) -> SignedIn | None:
    with suppress(StrongroomError):
        if name and isinstance(own := profiles.load(name), SignedIn):
            return own
    return None


def _already_logged_in(
    profiles: Profiles, name: str, applicant: Applicant, used: str
) -> tuple[str, Identity] | None:
    """So that a container that restarts can run the same command."""
    for known in [name] if name else profiles.names():
        own = _signed_in(profiles, known)
        is_same = own and (own.address, own.used_token) == (applicant.address, used)
        if own and is_same and pem.expiry_of(own.certificate) > datetime.now(UTC):
            with Connection(own) as broker:
                return known, broker.broker.GetStatus(GetStatusRequest()).identity
    return None
