from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from strongroom import _deciding, _review, _sealed
from strongroom._connection import Connection
from strongroom._review import Review
from strongroom_cli import output
from strongroom_cli.arguments import consent
from strongroom_cli.arguments.options import Identities, OnlyDataset, wrong_usage
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest

RequestId = Annotated[str, typer.Argument(metavar="REQUEST")]
BaseOnly = Annotated[
    bool, typer.Option("--base-only", help="Only requests that change nothing but the base.")
]


@command(PROFILE, JSON)
def list_(
    closed: Annotated[bool, typer.Option("--all", help="Include closed requests.")] = False,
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
    request: Annotated[str, typer.Argument(help="A request's id. [default: all open ones]")] = "",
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
        found = _deciding.open_reviews(broker, base_only, id=request, dataset=dataset)
        shown = [*map(Reader(broker).review, found)]
        unknown = _need_fingerprints(broker, found)
    advice = (
        f"To approve: strongroom requests approve {' '.join(request.digest for request in found)}"
    )
    advice += proposing.identity_options(unknown)
    if any("lifts" in request.fields for request in found):
        advice += "\nThat is refused where limits would be lifted, unless you add --replace."
    text = "\n\n".join([*(review for _, review in shown), advice])
    output.answer({"reviews": [request for request, _ in shown]}, text)


@command(PROFILE, JSON)
def approve(
    digests: Annotated[
        list[str] | None,
        typer.Argument(metavar="DIGEST", help="The digests that `requests show` printed."),
    ] = None,
    base_only: BaseOnly = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Revoke earlier grants whose limits these would lift.")
    ] = False,
    dataset: OnlyDataset = "",
    identities: Identities = None,
) -> None:
    """Approve exactly what was shown. The requests for one dataset take effect together.

    Examples:
        strongroom requests approve DIGEST
        strongroom requests approve --base-only
    """
    wanted = {proposing.check_digest(digest) for digest in digests or ()}
    if not wanted and not base_only:
        message = "Give the digests to approve, or --base-only."
        raise wrong_usage(message, "See `strongroom requests show`.")
    with connect() as broker:
        found = _deciding.open_reviews(broker, base_only, dataset=dataset)
        if wanted:
            found = _deciding.with_digests(found, wanted)
        else:
            _confirm(broker, found)
        done = []
        for approved, signed in _deciding.approve(
            broker, found, terminal(), replace, identities or ()
        ):
            fields, text = proposing.outcome(signed)
            # Print it now, because a later step may fail.
            (output.notice if output.as_json else output.say)(text)
            replaced, kept = _review.earlier_grants(broker, approved)
            fields |= {"requests": [request.fields["request"] for request in approved]}
            done.append(fields | {"replaces": replaced, "keeps": kept})
            output.notices(_effects(signed, replaced, kept))
    if output.as_json:
        output.document({"proposals": done})


@command(PROFILE, JSON)
def decline(
    request: RequestId,
    reason: Annotated[str, typer.Option(help="Why. The author sees it.")] = "",
    dataset: OnlyDataset = "",
) -> None:
    """Refuse a request for your datasets.

    Examples:
        strongroom requests decline REQUEST --reason 'It returns whole rows'
    """
    with connect() as broker:
        rows = rows_of(_deciding.decline(broker, request, dataset, reason))
    text = f"Declined {request} for {', '.join(row['dataset'] for row in rows)}."
    output.answer({"requests": rows}, text)


@command(PROFILE, JSON)
def withdraw(request: RequestId) -> None:
    """Withdraw your own request, for the datasets whose owners have not decided yet.

    Examples:
        strongroom requests withdraw REQUEST
    """
    asked = pb.WithdrawGrantRequestRequest(id=request)
    with connect() as broker:
        rows = rows_of(broker.review.WithdrawGrantRequest(asked).requests)
    text = f"Withdrew {request} for {', '.join(row['dataset'] for row in rows)}."
    output.answer({"requests": rows}, text)


def rows_of(requests: Iterable[pb.GrantRequest]) -> list[dict[str, Any]]:
    """Leaves out the digest, so that an owner gets it only by reading the review."""
    rows = [output.plain(request) for request in requests]
    for row in rows:
        review = row.pop("review")
        row["base_only"] = Review(review).fields["base_only"] if review else None
    return rows


def _effects(
    signed: pb.SignProposalResponse, replaced: list[str], kept: list[str]
) -> Iterator[str]:
    if replaced:
        yield f"That {'replaces' if signed.passed else 'will replace'} {', '.join(replaced)}."
    if kept:
        yield (
            f"Earlier grants stay in force, even wider ones: {', '.join(kept)}. "
            f"To remove one{' once this has passed' * (not signed.passed)}: "
            f"strongroom revoke {signed.proposal.dataset} --grant ID"
        )


def _need_fingerprints(broker: Connection, reviews: list[Review]) -> list[str]:
    """On a sealed broker, the names of the others to whom these requests would give access."""
    if not _sealed.is_sealed(broker):
        return []
    you = broker.broker.GetStatus(GetStatusRequest()).identity.id
    people = (
        person
        for review in reviews
        for person in (review.fields["caller"], *review.fields["approvers"])
    )
    # A warning may follow the name.
    return sorted({person["name"].partition(" ")[0] for person in people if person["id"] != you})


def _confirm(broker: Connection, reviews: list[Review]) -> None:
    """Shows each review, which also checks its base-only label against the images."""
    from strongroom_cli.reviewing import Reader

    for _, text in map(Reader(broker).review, reviews):
        (output.notice if output.as_json else output.say)(f"{text}\n")
    if consent.can_ask() and not typer.confirm("Approve all these?", err=True):
        raise StrongroomError(Code.CANCELLED, "Nothing was signed.", "Approve some by digest.")
