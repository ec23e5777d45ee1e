"""What `tower --sso` does."""

import re
import ssl
import tempfile
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path

from strongroom._broker.connection import Connection
from strongroom._sso.exchange import Applicant
from strongroom._sso.provider import Provider
from strongroom_cli import output
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto import pem
from strongroom_tower.shared import SharedTower
from strongroom_tower.visit import Tower

_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9.-]+)"


@dataclass(frozen=True)
class Place:
    origin: str  # as a browser writes it
    host: str
    port: int
    tls: ssl.SSLContext

    @classmethod
    def of(cls, url: str, listen: str, certificate: Path, key: Path) -> "Place":
        if not (public := re.fullmatch(rf"https://{_HOST}(?::([0-9]{{1,5}}))?/?", url.lower())):
            raise wrong_usage("--url must be like https://tower.example.com, with no path.")
        address = f"{public[1]}:{public[2] or 443}"
        own = re.fullmatch(rf"{_HOST}:([0-9]{{1,5}})", listen.lower() or address)
        if not own or not 0 < int(own[2]) < 65536:
            raise wrong_usage("--listen must be like 0.0.0.0:8443, with a port from 1 to 65535.")
        origin = f"https://{address.removesuffix(':443')}"
        return cls(origin, own[1].strip("[]"), int(own[2]), _tls(certificate, key))


def serving(
    place: Place,
    broker: Applicant,
    issuer_name: str,
    secret_file: Path | None,
    open_tower: Callable[[Connection], Tower],
) -> Coroutine[None, None, None]:
    secret = read_text(str(secret_file), 4096, "The secret").strip() if secret_file else ""
    issuer = broker.issuer(issuer_name)
    provider = Provider(issuer, issuer.tower_client_id or issuer.client_id, secret)

    def ready() -> None:
        output.notice(f"The provider must allow the redirect URI {place.origin}/callback")
        output.answer({"link": place.origin}, place.origin)

    tower = SharedTower(place.origin, broker, provider, open_tower)
    return tower.serve(place.host, place.port, place.tls, ready)


def _tls(certificate: Path, key: Path) -> ssl.SSLContext:
    """`read_pair` takes DER and Windows' files too, and says what is wrong with them."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.TemporaryDirectory() as folder:  # Python reads a key only from a file
        (both := Path(folder, "tls.pem")).write_text("".join(pem.read_pair(certificate, key)))
        context.load_cert_chain(both)
    return context
