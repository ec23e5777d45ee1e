from typing import Annotated

import typer

from strongroom._policy import decisions, reviews
from strongroom_cli import output
from strongroom_cli.arguments.options import Identities, OnlyDataset
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.v1.review_pb2 import MergeProposalsRequest

ProposalId = Annotated[str, typer.Argument(metavar="PROPOSAL")]


@command(PROFILE, JSON)
def list_(dataset: OnlyDataset = "") -> None:
    """List the open proposals for your datasets.

    Examples:
        strongroom proposals list --as bob
    """
    with connect() as broker:
        found = reviews.proposals(broker, dataset)
    rows = []
    for proposal in found:
        awaits = "awaits others" if proposal.signed else "awaits you"
        state = proposal.problem or f"{len(proposal.signers)} of {proposal.quorum}, {awaits}"
        row = output.plain(proposal) | {"state": state}
        del row["motion"]
        rows.append(row)
    output.listing("proposals", rows, ("id", "dataset", "proposer", "summary", "state"))


@command(PROFILE, JSON)
def show(proposal: ProposalId) -> None:
    """Show exactly what would change, and the digest to sign.

    Examples:
        strongroom proposals show PROPOSAL
    """
    from strongroom_cli.reviewing import Reader

    with connect() as broker:
        proposed = reviews.fetch(broker, proposal)
        fields, text = Reader(broker).proposal(proposed)
    identities = proposing.identity_options(proposed.given.needs_fingerprints.values())
    advice = f"To sign: strongroom proposals sign {fields['digest']}{identities}"
    output.answer(fields, f"{text}\n\n{advice}")


@command(PROFILE, JSON)
def sign(
    digest: Annotated[str, typer.Argument(help="The digest that `proposals show` printed.")],
    identities: Identities = None,
) -> None:
    """Sign a proposal exactly as it was shown. The change applies once it has enough signatures.

    Examples:
        strongroom proposals sign DIGEST
    """
    digest = proposing.check_digest(digest)
    with connect() as broker:
        signed = decisions.sign(broker, digest, terminal(), identities or ())
    output.answer(*proposing.outcome(signed))


@command(PROFILE, JSON)
def merge(proposals: Annotated[list[str], typer.Argument(metavar="PROPOSAL")]) -> None:
    """Combine several proposals that add to one policy, so that each owner signs only once.

    Examples:
        strongroom proposals merge PROPOSAL ANOTHER
    """
    with connect() as broker:
        made = broker.review.MergeProposals(MergeProposalsRequest(ids=proposals)).proposal
    show(made)  # not signed unseen, as the parts may be other owners'


@command(PROFILE, JSON)
def withdraw(proposal: ProposalId) -> None:
    """Close your own proposal, or remove your signature from someone else's.

    Examples:
        strongroom proposals withdraw PROPOSAL
    """
    with connect() as broker:
        closed = decisions.withdraw(broker, proposal)
    text = f"Withdrew {proposal}." if closed else f"Removed your signature from {proposal}."
    output.answer({"proposal": proposal, "closed": closed}, text)
