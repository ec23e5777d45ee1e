"""Finding what a name means, and offering names at a Tab."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import typer

from strongroom_proto.errors import Code, StrongroomError, quoted

if TYPE_CHECKING:
    from strongroom._broker.connection import Connection

Row = dict[str, Any]

_PATIENCE = 2  # seconds, at a Tab


def pick(rows: Iterable[Row], wanted: str, noun: str, *keys: str) -> Row:
    """The last row with that value under one of the keys, or the only one that starts with it."""
    known = {row[key]: row for row in rows for key in keys}
    if wanted in known:
        return known[wanted]
    starting = [candidate for candidate in known if candidate.startswith(wanted)]
    if len(wanted) >= 8 and len(starting) == 1:
        return known[starting[0]]
    close = difflib.get_close_matches(wanted[:100], known, 1)
    hint = f"Did you mean '{close[0]}'?" if close else f"See `strongroom {noun} list`."
    raise StrongroomError(Code.NOT_FOUND, f"There is no {quoted(wanted)} in `{noun} list`.", hint)


def profiles() -> list[str]:
    from strongroom._broker.profiles import Profiles

    return Profiles().names()


def agents(ctx: typer.Context) -> list[str]:
    from strongroom_proto.v1.agent_pb2 import ListAgentVersionsRequest

    request = ListAgentVersionsRequest(page_size=500)
    return _offer(
        ctx, lambda broker: broker.agents.ListAgentVersions(request, _PATIENCE).agent_versions
    )


def datasets(ctx: typer.Context) -> list[str]:
    from strongroom_proto.v1.dataset_pb2 import ListDatasetsRequest

    request = ListDatasetsRequest(page_size=500)
    return _offer(ctx, lambda broker: broker.datasets.ListDatasets(request, _PATIENCE).datasets)


def named_datasets(ctx: typer.Context, incomplete: str) -> list[str]:
    """For [NAME=]DATASET."""
    name = re.match("([a-z0-9._-]+=)?", incomplete)
    return [f"{name and name[0]}{dataset}" for dataset in datasets(ctx)]


def mend_words_of_bash() -> None:
    """Bash splits NAME=DATASET in three, and completes the last part alone."""
    words, at = os.environ.get("COMP_WORDS", "").split("\n"), os.environ.get("COMP_CWORD", "")
    if at.isdigit() and "=" in words:
        typed = "\n".join(words[: int(at) + 1])
        typed = re.sub(r"(?<=\n--input\n)[^\n]+\n=\n?|(?<=\n--output\n)[^\n]+\n=\n?", "", typed)
        os.environ |= {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count("\n"))}


def _offer(ctx: typer.Context, ask: Callable[["Connection"], Iterable[Any]]) -> list[str]:
    """Nothing if the broker is down. A shell may evaluate these, so only well-formed names pass."""
    from strongroom._broker.connection import Connection
    from strongroom._broker.profiles import Profiles

    try:
        with Connection(Profiles().load(ctx.params.get("profile"))) as broker:
            found = {item.name for item in ask(broker)}
    except StrongroomError:
        return []
    return sorted(name for name in found if re.fullmatch("[a-z0-9._-]+", name))
