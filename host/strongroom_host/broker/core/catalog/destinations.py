"""Stored destinations. They never change: registering one again gives it a new id."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, identities, names, secrets
from strongroom_host.broker.core.records.catalog import Secret, StoredDestination
from strongroom_host.broker.core.transaction import Transaction, new_id, require_room
from strongroom_host.gateway import credentials
from strongroom_host.gateway.addresses import MAX_URL, Origin
from strongroom_host.gateway.destination import Destination, checked
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import destination_pb2 as pb
from strongroom_wire.statement import canonical

_KIND = names.Kind.DESTINATION
MAX_DESTINATIONS = 10_000


def resolve_for_grant(tx: Transaction, reference: str) -> StoredDestination:
    """The destination that an owner wants to permit.

    The grant stores its id, and an id always has the same digest on a sealed broker.
    """
    stored = resolve(tx, reference)
    if tx.settings.sealed and "@" not in reference:
        message = (
            "An admin of a sealed broker can replace a destination, so a grant must give the "
            f"digest of '{stored.name}'."
        )
        hint = f"Check it with `strongroom destination show {reference}`, and give NAME@DIGEST."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    return stored


def resolve(tx: Transaction, reference: str) -> StoredDestination:
    """Finds a destination by NAME, NAME@DIGEST or id. Refuses a bare name that was reused."""
    name, pinned, digest = reference.partition("@")
    stored, check = _find(tx, name), f"Check it with `strongroom destination show {name}`"
    if pinned and digest.lower() != _digest_of(tx, stored):
        message = f"The destination '{stored.name}' does not have that digest."
        hint = f"It may have been replaced. {check}, and give the whole digest."
        raise StrongroomError(Code.CONFLICT, message, hint)
    if not pinned and name != stored.id and names.is_reused(tx, _KIND, name):
        changed = "It was registered again" if tx.settings.sealed else "Its URL has changed"
        raise names.reused(
            _KIND, name, f"{changed}. {check}, and give its id in place of the name."
        )
    return stored


def describe(tx: Transaction, stored: StoredDestination) -> pb.Destination:
    described = pb.Destination.FromString(stored.settings)
    described.digest = _digest_of(tx, stored)
    described.name_reused = names.is_reused(tx, _KIND, stored.name)
    if stored.secret_ids:  # all belong to the identity that registered the destination
        owner_id = tx.get(Secret, stored.secret_ids[0]).owner_id
        described.credential_owner = identities.with_fingerprint(tx, owner_id)
    return described


def _digest_of(tx: Transaction, stored: StoredDestination) -> str:
    used = (tx.get(Secret, secret_id) for secret_id in stored.secret_ids)
    credentials = [[secret.id, secret.version, secret.owner_id] for secret in used]
    settings = hashlib.sha256(stored.settings).hexdigest()
    return hashlib.sha256(canonical(["destination", 1, settings, credentials])).hexdigest()


def require_private(tx: Transaction, settings: pb.Destination) -> None:
    """On a sealed broker, requires https and measured CAs.

    The operator controls the network and the proxy, so only TLS keeps a call secret. This is also
    checked on each call, because a later release may measure fewer CAs.
    """
    if not tx.settings.sealed:
        return
    for url in filter(None, (settings.url, settings.oauth.token_url)):
        if not url.startswith("https://"):
            message = (
                f"On a sealed broker, {url} cannot be used, because the operator could read plain "
                "http."
            )
            raise StrongroomError(Code.DESTINATION_REFUSED, message, "Use https.")
    if {*re.split("(?=-----BEGIN )", settings.ca)} - {""} - tx.process.destination_cas:
        raise StrongroomError(
            Code.DESTINATION_REFUSED,
            f"On a sealed broker, '{settings.name}' cannot trust a CA that is not measured, as "
            "whoever has its key could read the calls.",
            "List it in `sealed.destination_cas`, run `strongroom upgrade`, and have the stewards "
            "approve that release.",
        )


def _find(tx: Transaction, name: str) -> StoredDestination:
    if names.is_id(_KIND, name):
        found = tx.find(StoredDestination, name)
    else:
        found = tx.find_by(StoredDestination, name=name)
    if found:
        return found
    raise names.unknown(tx, StoredDestination, "destination", name)


def name_of(tx: Transaction, destination_id: str) -> str:
    return found.name if (found := tx.find(StoredDestination, destination_id)) else ""


def for_a_command(tx: Transaction, destination_id: str) -> str:
    """How a command must name this destination: by name, or by id if that name has been reused."""
    name = name_of(tx, destination_id)
    return destination_id if names.is_reused(tx, _KIND, name) else name


class Registered:
    """A snapshot of the destinations. A lookup does not get slower as more are registered."""

    def __init__(self, authority: Authority) -> None:
        self._authority = Authority(authority)

    def holding(self, origin: Origin, path: str) -> Destination | None:
        """The destination whose URL is the longest prefix of this address."""
        url = f"{origin}{path}/"[: MAX_URL + 1]
        starts = (url[:end] for end in reversed(range(len(url))) if url[end] == "/")
        found = (self._authority.find_by(StoredDestination, url=start) for start in starts)
        return next((_load(stored.settings) for stored in found if stored), None)

    def with_tool(self, name: str) -> Destination | None:
        """The destination that offers this tool.

        A destination's name may itself contain "__", so two can match. The newer one wins.
        """
        starts = (name[:end] for end in range(len(name)) if name.startswith("__", end))
        found = (self._authority.find_by(StoredDestination, name=start) for start in starts)
        fitting = [server for server in _oldest_first(found) if name in server.tools]
        return fitting[-1] if fitting else None

    def with_tools(self, among: Iterable[str] | None = None) -> list[Destination]:
        """The destinations that offer tools, limited to the ids in `among` if that is given."""
        if among is None:
            return _oldest_first(self._authority.where(StoredDestination, has_tools=True))
        found = _oldest_first(
            self._authority.find(StoredDestination, destination_id) for destination_id in among
        )
        return [server for server in found if server.tools]


def _oldest_first(found: Iterable[StoredDestination | None]) -> list[Destination]:
    return [_load(stored.settings) for stored in sorted(filter(None, found), key=attrgetter("seq"))]


def secrets_of(tx: Transaction, destination_id: str) -> list[Secret]:
    secret_ids = tx.get(StoredDestination, destination_id).secret_ids
    blocks.require_confirmed(tx, secret_ids)
    return [tx.get(Secret, secret_id) for secret_id in secret_ids]


def propose(tx: Transaction, given: pb.Destination) -> tuple[Destination, list[Secret]]:
    """Validates a new destination, and returns it with its secrets.

    The actor must own them, or they could send someone else's secret to any server.
    """
    destination = checked(given)
    require_private(tx, destination.settings)
    _require_new(tx, destination.settings)
    destination.settings.id = new_id("dest")
    return destination, [secrets.owned(tx, name) for name in sorted(destination.secret_names)]


def require_fit(destination: Destination, values: dict[str, bytes]) -> None:
    for key, value in values.items():
        if key in destination.placeholders:
            credentials.require_fit(key, value, Code.INVALID_ARGUMENT)


def register(tx: Transaction, destination: Destination) -> pb.CreateDestinationResponse:
    _require_new(tx, settings := destination.settings)
    require_room(tx.count(StoredDestination), MAX_DESTINATIONS, "destinations")
    url = settings.url.removesuffix("/")
    # On a sealed broker, registering a name again always counts as reuse: the same URL could come
    # with another account's key.
    names.record(tx, _KIND, settings.name, settings.id if tx.settings.sealed else url)
    settings.create_time.FromDatetime(tx.now)
    stored = settings.SerializeToString(deterministic=True)
    used = tuple(secrets.owned(tx, name).id for name in sorted(destination.secret_names))
    added = tx.put(StoredDestination(settings.id, tx.tail.size, settings.name, url, stored, used))
    tx.log(
        "destination.added",
        destination=settings.id,
        name=settings.name,
        url=settings.url,
        secrets=used,
        sha256=hashlib.sha256(stored).hexdigest(),
    )
    return pb.CreateDestinationResponse(destination=describe(tx, added))


def delete(tx: Transaction, name: str) -> str:
    tx.drop(stored := _find(tx, name))
    tx.log("destination.deleted", destination=stored.id, name=stored.name)
    return stored.id


def list_destinations(
    tx: Transaction, request: pb.ListDestinationsRequest
) -> pb.ListDestinationsResponse:
    listed = [_find(tx, request.name)] if request.name else tx.values(StoredDestination)
    found, token = paging.page(listed, request)
    settings = [describe(tx, stored) for stored in found]
    return pb.ListDestinationsResponse(destinations=settings, next_page_token=token)


def _require_new(tx: Transaction, settings: pb.Destination) -> None:
    same_url = tx.find_by(StoredDestination, url=settings.url.removesuffix("/"))
    if stored := tx.find_by(StoredDestination, name=settings.name) or same_url:
        message = f"There is already the destination '{stored.name}', for {stored.url}."
        hint = "To change it, remove it and add it again. Its grants will not carry over."
        raise StrongroomError(Code.ALREADY_EXISTS, message, hint)


@lru_cache(1024)
def _load(stored: bytes) -> Destination:
    return Destination(pb.Destination.FromString(stored))
