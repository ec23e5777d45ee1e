"""Declaring a command, and the two options that nearly all of them take.

`--as` and `--json` hold for a whole invocation, so a command's function is not given them.
`connect` acts as that profile, and `output.answer` prints in that form.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from strongroom._workspace import Workspace
from strongroom_cli import output, progress
from strongroom_cli.arguments import names

if TYPE_CHECKING:
    from strongroom._broker.connection import Connection

_Function = TypeVar("_Function", bound=Callable[..., None])

_Profile = Annotated[
    str | None,
    typer.Option(
        "--as", metavar="NAME", help="The profile to act as.", autocompletion=names.profiles
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

PROFILE = Parameter("profile", Parameter.KEYWORD_ONLY, default=None, annotation=_Profile)
JSON = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=_Json)

# With no default, so that no thread acts as the default profile by mistake.
chosen_profile = ContextVar[str | None]("chosen_profile")
# What Typer is to call, by module and then by name.
declared = defaultdict[str, dict[str, Callable[..., None]]](dict)


def command(*shared: Parameter) -> Callable[[_Function], _Function]:
    """Makes a function a command, with PROFILE, JSON, both or neither. `list_` is named `list`."""

    def declare(function: _Function) -> _Function:
        @wraps(function)
        def callback(**given: Any) -> None:
            chosen_profile.set(given.pop(PROFILE.name) if PROFILE in shared else None)
            output.as_json = given.pop(JSON.name, False)
            function(**given)

        own = signature(function).parameters.values()
        callback.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
        declared[function.__module__][function.__name__.rstrip("_").replace("_", "-")] = callback
        return function

    return declare


@contextmanager
def connect() -> Iterator["Connection"]:
    from strongroom._broker.witness import Witness

    with dial() as broker, Witness(broker).watching():
        yield broker


def dial() -> "Connection":
    """Without checking the log: for a broker that may be down, or whose log is being examined."""
    from strongroom._broker.connection import Connection
    from strongroom._broker.profiles import Profiles
    from strongroom._sso.profile import SignedIn
    from strongroom_proto.pem import expiry_of

    credentials = Profiles().load(chosen_profile.get())
    expiry = expiry_of(credentials.certificate)
    is_short_lived = credentials.certificate_file or isinstance(credentials, SignedIn)
    if not is_short_lived and expiry - datetime.now(UTC) < timedelta(days=30):
        output.notice(
            f"This profile's certificate expires on {expiry:%Y-%m-%d}: run `strongroom identity "
            "renew`."
        )
    return Connection(credentials)


def terminal() -> Workspace:
    """For the SDK's functions, so that their notices and progress are shown."""
    from strongroom._broker.profiles import default_home

    return Workspace(default_home(), output.notice, progress.bar)
