from typing import Annotated

import typer

from strongroom import _review
from strongroom_attestation.mandate import sha256
from strongroom_cli import output
from strongroom_cli.arguments.options import Json, OnlyDataset, Profile, connect
from strongroom_cli.commands.policy import proposing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.review_pb2 import MergeProposalsRequest, WithdrawProposalRequest

app = typer.Typer()

ProposalId = Annotated[str, typer.Argument(metavar="PROPOSAL")]


@app.command("list")
def list_(dataset: OnlyDataset = "", profile: Profile = None, as_json: Json = False) -> None:
    """List the open proposals for your datasets.

    Examples:
        strongroom proposals list --as bob
    """

    with connect(profile) as broker:
        found = _review.proposals(broker, dataset)
    rows = []
    for proposal in found:
        awaits = "awaits others" if proposal.signed else "awaits you"
        state = proposal.problem or f"{len(proposal.signers)} of {proposal.quorum}, {awaits}"
        rows.append(
            {k: v for k, v in output.plain(proposal).items() if k != "motion"} | {"state": state}
        )
    output.listing(as_json, "proposals", rows, ("id", "dataset", "proposer", "summary", "state"))


@app.command()
def show(proposal: ProposalId, profile: Profile = None, as_json: Json = False) -> None:
    """Show exactly what would change, and the digest to sign.

    Examples:
        strongroom proposals show PROPOSAL
    """
    from strongroom_cli.reviewing import Reader

    with connect(profile) as broker:
        fields, text = Reader(broker).proposal(_review.fetch(broker, proposal))
    command = f"To sign: strongroom proposals sign {fields['digest']}"
    output.answer(as_json, fields, f"{text}\n\n{command}")


@app.command()
def sign(
    digest: Annotated[str, typer.Argument(help="As `show` gave it.")],
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Sign for exactly what was shown. The last signature needed makes the change.

    Examples:
        strongroom proposals sign DIGEST
    """

    digest = proposing.check_digest(digest)
    with connect(profile) as broker:
        found = (
            proposal.id
            for proposal in _review.proposals(broker)
            if sha256(proposal.motion) == digest
        )
        proposed = next((_review.fetch(broker, proposal) for proposal in found), None)
        if not proposed or proposed.motion.digest != digest:
            message = "No open proposal has that digest, so nothing was signed."
            hint = (
                "It is closed, or the dataset has a new version. See `strongroom proposals list`."
            )
            raise StrongroomError(Code.CONFLICT, message, hint)
        signed = _review.sign(broker, proposed)
    output.answer(as_json, *proposing.outcome(signed))


@app.command()
def merge(
    proposals: Annotated[list[str], typer.Argument(metavar="PROPOSAL")],
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Make one proposal of several additions to a policy, so that each owner signs once.

    Examples:
        strongroom proposals merge PROPOSAL ANOTHER
    """
    with connect(profile) as broker:
        made = broker.review.MergeProposals(MergeProposalsRequest(ids=proposals)).proposal
    show(made, profile, as_json)  # not signed unseen, as the parts may be other owners'


@app.command()
def withdraw(proposal: ProposalId, profile: Profile = None, as_json: Json = False) -> None:
    """Close your own proposal, or take your signature off another's.

    Examples:
        strongroom proposals withdraw PROPOSAL
    """
    with connect(profile) as broker:
        closed = broker.review.WithdrawProposal(WithdrawProposalRequest(id=proposal)).closed
    text = f"Withdrew {proposal}." if closed else f"Your signature is off {proposal}."
    output.answer(as_json, {"proposal": proposal, "closed": closed}, text)
