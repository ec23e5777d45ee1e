from collections.abc import Iterable
from typing import Annotated, Any

import typer

from strongroom import _review, _sealed
from strongroom._connection import Connection
from strongroom._review import Review
from strongroom_cli import output
from strongroom_cli.arguments import consent
from strongroom_cli.arguments.options import Identities, OnlyDataset, wrong_usage
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import review_pb2 as pb

RequestId = Annotated[str, typer.Argument(metavar="REQUEST")]
BaseOnly = Annotated[bool, typer.Option("--base-only", help="Those that change the base alone.")]


@command(PROFILE, JSON)
def list_(
    closed: Annotated[bool, typer.Option("--all", help="Also those that are closed.")] = False,
    dataset: OnlyDataset = "",
) -> None:
    """List your requests, and those for your datasets.

    Examples:
        strongroom requests list
        strongroom requests list --all --dataset ledger
    """
    with connect() as broker:
        rows = rows_of(_review.requests(broker, dataset=dataset, closed=closed))
    columns = ["id", "dataset", "asker", "caller", "agent", "mrenclave", "base_only", "state"]
    output.listing("requests", rows, columns + ["reason"] * closed)


@command(PROFILE, JSON)
def show(
    request: Annotated[str, typer.Argument(help="[default: all]")] = "",
    base_only: BaseOnly = False,
    dataset: OnlyDataset = "",
) -> None:
    """Show who asks for what, and what changed since the version last granted.

    Examples:
        strongroom requests show REQUEST
        strongroom requests show --base-only
    """
    from strongroom_cli.reviewing import Reader

    with connect() as broker:
        found = _reviews(broker, base_only, id=request, dataset=dataset)
        shown = [*map(Reader(broker).review, found)]
    advice = f"To approve: strongroom requests approve {' '.join(each.digest for each in found)}"
    if any("lifts" in request.fields for request in found):
        advice += "\nThat is refused where limits would be lifted, unless you add --replace."
    text = "\n\n".join([*(review for _, review in shown), advice])
    output.answer({"reviews": [request for request, _ in shown]}, text)


@command(PROFILE, JSON)
def approve(
    digests: Annotated[
        list[str] | None, typer.Argument(metavar="DIGEST", help="As `show` gave them.")
    ] = None,
    base_only: BaseOnly = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Revoke the grants whose limits they lift.")
    ] = False,
    dataset: OnlyDataset = "",
    identities: Identities = None,
) -> None:
    """Sign for exactly what was shown. Those for one dataset take effect together.

    Examples:
        strongroom requests approve DIGEST
        strongroom requests approve --base-only
    """
    wanted = {proposing.check_digest(digest) for digest in digests or ()}
    if not wanted and not base_only:
        message = "Give the digests to approve, or --base-only."
        raise wrong_usage(message, "See `strongroom requests show`.")
    with connect() as broker:
        found = _reviews(broker, base_only, dataset=dataset)
        if missing := wanted - {request.digest for request in found}:
            message = f"No open request has the digest {min(missing)}, so nothing was approved."
            hint = "It is closed, or what was shown has changed. See `strongroom requests show`."
            raise StrongroomError(Code.CONFLICT, message, hint)
        if wanted:
            found = [request for request in found if request.digest in wanted]
        else:
            _confirm(broker, found)
        if _sealed.is_sealed(broker):
            for request in found:
                _sealed.rebuild_for(broker, "", request.fields["cedar"], terminal())
        by_dataset: dict[str, list[Review]] = {}
        for request in found:
            by_dataset.setdefault(request.fields["dataset"]["name"], []).append(request)
        done = []
        for name, reviews in by_dataset.items():
            for approved, signed in _review.approve(
                broker, name, reviews, replace, identities or ()
            ):
                fields, text = proposing.outcome(signed)
                done.append(
                    fields | {"requests": [request.fields["request"] for request in approved]}
                )
                # Said now, as a later dataset's may fail.
                (output.notice if output.as_json else output.say)(text)
    if output.as_json:
        output.document({"proposals": done})


@command(PROFILE, JSON)
def decline(
    request: RequestId,
    reason: Annotated[str, typer.Option(help="For the author.")] = "",
    dataset: OnlyDataset = "",
) -> None:
    """Refuse a request for your datasets.

    Examples:
        strongroom requests decline REQUEST --reason 'It returns whole rows'
    """
    asked = pb.DeclineGrantRequestRequest(id=request, dataset=dataset, reason=reason)
    with connect() as broker:
        rows = rows_of(broker.review.DeclineGrantRequest(asked).requests)
    text = f"Declined {request} for {', '.join(row['dataset'] for row in rows)}."
    output.answer({"requests": rows}, text)


@command(PROFILE, JSON)
def withdraw(request: RequestId) -> None:
    """Take back what is still open of your own request.

    Examples:
        strongroom requests withdraw REQUEST
    """
    asked = pb.WithdrawGrantRequestRequest(id=request)
    with connect() as broker:
        rows = rows_of(broker.review.WithdrawGrantRequest(asked).requests)
    text = f"Withdrew {request} for {', '.join(row['dataset'] for row in rows)}."
    output.answer({"requests": rows}, text)


def rows_of(requests: Iterable[pb.GrantRequest]) -> list[dict[str, Any]]:
    """With no digest: that comes from reading the review."""
    rows = [output.plain(request) for request in requests]
    for row in rows:
        review = row.pop("review")
        row["base_only"] = Review(review).fields["base_only"] if review else None
    return rows


def _reviews(broker: Connection, base_only: bool, **which: str) -> list[Review]:
    found = [
        Review(request.review) for request in _review.requests(broker, **which) if request.review
    ]
    if found := [request for request in found if request.fields["base_only"] or not base_only]:
        return found
    message = f"No such open{' base-only' * base_only} request is yours to review."
    raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom requests list --all`.")


def _confirm(broker: Connection, reviews: list[Review]) -> None:
    """Reading them also checks the broker's label against the images."""
    from strongroom_cli.reviewing import Reader

    for _, text in map(Reader(broker).review, reviews):
        (output.notice if output.as_json else output.say)(f"{text}\n")
    if consent.can_ask() and not typer.confirm("Approve all these?", err=True):
        raise StrongroomError(Code.CANCELLED, "Nothing was signed.", "Approve some by digest.")
