"""Destinations as stored. They never change: one that is registered again has a new id."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, names, secrets
from strongroom_host.broker.core.records import Secret, StoredDestination
from strongroom_host.broker.core.transaction import Transaction, new_id, require_room
from strongroom_host.gateway import credentials
from strongroom_host.gateway.addresses import MAX_URL, Origin
from strongroom_host.gateway.destination import Destination, checked
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import destination_pb2 as pb

_KIND = names.Kind.DESTINATION
MAX_DESTINATIONS = 10_000


def named(tx: Transaction, name: str) -> StoredDestination:
    """The destination that someone means to permit, by its name or its id."""
    stored = _find(tx, name)
    if name != stored.id and names.is_reused(tx, _KIND, name):
        hint = (
            f"Its URL has changed. Check it with `strongroom destination show {name}`, and give "
            "its id in place of the name."
        )
        raise names.reused(_KIND, name, hint)
    return stored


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
    """What `named` takes for this destination: its name, or its id if that name has been reused."""
    name = name_of(tx, destination_id)
    return destination_id if names.is_reused(tx, _KIND, name) else name


class Registered:
    """The destinations as they are now. Finding one costs no more for there being others."""

    def __init__(self, authority: Authority) -> None:
        self._authority = Authority(authority)

    def holding(self, origin: Origin, path: str) -> Destination | None:
        """The one with the longest URL that this is under."""
        url = f"{origin}{path}/"[: MAX_URL + 1]
        starts = (url[:end] for end in reversed(range(len(url))) if url[end] == "/")
        found = (self._authority.find_by(StoredDestination, url=start) for start in starts)
        return next((_load(stored.settings) for stored in found if stored), None)

    def with_tool(self, name: str) -> Destination | None:
        """A destination's own name may have "__" in it too. If two fit, the newer has the tool."""
        starts = (name[:end] for end in range(len(name)) if name.startswith("__", end))
        found = (self._authority.find_by(StoredDestination, name=start) for start in starts)
        fitting = [server for server in _oldest_first(found) if name in server.tools]
        return fitting[-1] if fitting else None

    def with_tools(self, among: Iterable[str] | None = None) -> list[Destination]:
        """`among` has ids."""
        if among is None:
            return _oldest_first(self._authority.where(StoredDestination, has_tools=True))
        found = _oldest_first(self._authority.find(StoredDestination, each) for each in among)
        return [server for server in found if server.tools]


def _oldest_first(found: Iterable[StoredDestination | None]) -> list[Destination]:
    return [_load(stored.settings) for stored in sorted(filter(None, found), key=attrgetter("seq"))]


def secrets_of(tx: Transaction, destination_id: str) -> list[Secret]:
    secret_ids = tx.get(StoredDestination, destination_id).secret_ids
    blocks.require_confirmed(tx, secret_ids)
    return [tx.get(Secret, secret_id) for secret_id in secret_ids]


def propose(tx: Transaction, given: pb.Destination) -> tuple[Destination, list[Secret]]:
    """With its secrets. Whoever could name another's could send it anywhere."""
    destination = checked(given)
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
    names.record(tx, _KIND, settings.name, url := settings.url.removesuffix("/"))
    settings.create_time.FromDatetime(tx.now)
    stored = settings.SerializeToString(deterministic=True)
    used = tuple(secrets.owned(tx, name).id for name in sorted(destination.secret_names))
    tx.put(StoredDestination(settings.id, tx.tail.size, settings.name, url, stored, used))
    tx.log(
        "destination.added",
        destination=settings.id,
        name=settings.name,
        url=settings.url,
        secrets=used,
        sha256=hashlib.sha256(stored).hexdigest(),
    )
    return pb.CreateDestinationResponse(destination=settings)


def delete(tx: Transaction, name: str) -> str:
    tx.drop(stored := _find(tx, name))
    tx.log("destination.deleted", destination=stored.id, name=stored.name)
    return stored.id


def list_destinations(
    tx: Transaction, request: pb.ListDestinationsRequest
) -> pb.ListDestinationsResponse:
    listed = [_find(tx, request.name)] if request.name else tx.values(StoredDestination)
    found, token = paging.page(listed, request)
    settings = [_load(stored.settings).settings for stored in found]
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
