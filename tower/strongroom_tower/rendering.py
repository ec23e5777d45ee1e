"""Templates. Every value is escaped, and no character in one is left invisible."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from google.protobuf.timestamp_pb2 import Timestamp
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from strongroom_proto.text import format_size, lines_of, visible
from strongroom_proto.v1.run_pb2 import RunState
from strongroom_tower import remedies
from strongroom_tower.gate import FormGate
from strongroom_tower.outages import is_outage
from strongroom_tower.readable import exact, readable
from strongroom_tower.visit import Page, Tower


@dataclass(frozen=True)
class Frame:
    """What the layout shows around a page."""

    section: str = ""
    given: Mapping[str, str] = field(default_factory=dict)
    notice: str = ""
    as_of: datetime = field(default_factory=lambda: datetime.now(UTC))


class Renderer:
    def __init__(self, tower: Tower, gate: FormGate, actions_done: Callable[[], int]) -> None:
        self._root = gate.root
        self._templates = Environment(
            loader=PackageLoader("strongroom_tower"),
            autoescape=True,
            finalize=_shown,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.globals |= {
            "url": self.url,
            "token": gate.token,
            "can_sign_out": gate.can_sign_out,
            "actions_done": actions_done,
            "simulated": tower.simulated,
            "may": tower.may,
            "me": tower.identity.name,
            "roles": tower.roles,
            "address": tower.broker.credentials.address,
        }
        self._templates.filters |= {
            "moment": _moment,
            "size": format_size,
            "count": "{:,}".format,
            "state": lambda state: RunState.Name(state).removeprefix("RUN_STATE_").lower(),
            "lines_of": lines_of,
            "exact": exact,
            "readable": readable,
            "is_outage": is_outage,
            "reworded": remedies.reworded,
            "advice": remedies.advice,
            "warning": remedies.warning,
            "remedy": remedies.remedy,
        }

    def url(self, /, *path: str, **query: object) -> str:
        asked = urlencode({name: value for name, value in query.items() if value})
        return (
            self._root + "/".join(quote(part, safe="") for part in path) + (asked and f"?{asked}")
        )

    def page(self, page: Page, frame: Frame | None = None) -> str:
        template = self._templates.get_template(f"{page.template}.html")
        return template.render(page.values, **vars(frame or Frame()))


def _shown(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _moment(value: Timestamp | datetime | str) -> datetime:
    if isinstance(value, Timestamp):
        return value.ToDatetime(UTC)
    return datetime.fromisoformat(value) if isinstance(value, str) else value
