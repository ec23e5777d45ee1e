"""What a page is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom_attestation.receipt.documents import Trust
from strongroom_proto.v1.access_pb2 import Role
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_tower.causes import Causes
from strongroom_tower.names import Names

PAGE_SIZE = 50
# The roles that the broker admits. It checks them itself: these only spare a page a logged refusal.
_ROLES = {
    "runs": "admin owner author caller auditor",
    "receipts": "owner caller auditor",
    "sessions": "admin caller auditor",
    "log": "admin owner auditor",
    "policies": "owner auditor",
    "images": "owner author approver auditor",
    "approvals": "approver",
    "cancel": "admin owner caller",
    "suspend": "admin author",
    "resume": "admin",
}


class Images(Protocol):
    """Reading an image takes the host's code, which a client may not import.

    An agent is NAME@MRENCLAVE, and what is read has been checked against that measurement.
    """

    def contents(self, agent: str) -> Mapping[str, Any]: ...

    def difference(self, old: str, new: str) -> Mapping[str, Any]: ...


class Tower:
    def __init__(self, broker: Connection, images: Images, trust: Trust | None) -> None:
        self.broker, self.images, self.trust = broker, images, trust
        self.witness = Witness(broker)
        status = broker.broker.GetStatus(GetStatusRequest())
        self.simulated = status.simulated or bool(trust and trust.simulated_root)
        self.identity = status.identity
        self.roles = [
            Role.Name(role).removeprefix("ROLE_").lower() for role in status.identity.roles
        ]
        self.may = {what for what, roles in _ROLES.items() if {*roles.split()} & {*self.roles}}
        self.names = Names(broker, with_identities="log" in self.may)
        self.causes = Causes(broker, self.identity.name, self.roles)


@dataclass(frozen=True)
class Visit:
    tower: Tower
    given: Mapping[str, str]  # the query, or the form
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def broker(self) -> Connection:
        return self.tower.broker

    def get(self, name: str) -> str:
        return self.given.get(name, "").strip()

    def may(self, what: str) -> bool:
        return what in self.tower.may

    @property
    def paging(self) -> dict[str, Any]:
        """`page` has the tokens of the pages that led here, so that each has a way back."""
        return {"page_size": PAGE_SIZE, "page_token": self.get("page").rpartition(".")[2]}


class Page:
    def __init__(self, template: str, title: str, *, live: int = 0, **values: object) -> None:
        """`live` is the seconds after which the browser asks for it again."""
        self.template, self.values = template, values | {"title": title, "live": live}


class Download(NamedTuple):
    name: str  # ours, and never a user's text
    data: bytes


class Done(NamedTuple):
    notice: str
    path: tuple[str, ...]
