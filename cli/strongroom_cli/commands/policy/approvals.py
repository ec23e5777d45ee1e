import base64
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom._broker.connection import pages
from strongroom._policy import approvals
from strongroom_cli import output
from strongroom_cli.arguments import consent
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.text import visible
from strongroom_proto.v1.approval_pb2 import ListApprovalsRequest, ReadApprovalResponse

ApprovalId = Annotated[str, typer.Argument(metavar="APPROVAL")]


@command(PROFILE, JSON)
def list_() -> None:
    """List the requests that are waiting for your approval.

    Examples:
        strongroom approvals list --as compliance
    """
    with connect() as broker:
        found = pages(broker.approvals.ListApprovals, ListApprovalsRequest())
        rows = [output.plain(approval) for page in found for approval in page.approvals]
    columns = ("id", "action", "caller", "agent", "datasets", "outputs", "simulated", "expire_time")
    output.listing("approvals", rows, columns)


@command(PROFILE, JSON)
def show(
    approval_id: ApprovalId,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Save the request's exact bytes in this file."),
    ] = None,
) -> None:
    """Print the exact task, call or result that needs approval.

    Examples:
        strongroom approvals show APPROVAL
        strongroom approvals show APPROVAL --out request.bin
    """
    with connect() as broker:
        found = approvals.read(broker, approval_id)
    if out:
        write_private(out, found.content)
    output.answer(_fields(found), _text(found))


@command(PROFILE, JSON)
def approve(approval_id: ApprovalId) -> None:
    """Approve this one request. At a terminal, the request is shown first.

    Examples:
        strongroom approvals approve APPROVAL
    """
    _answer(approval_id, True)


@command(PROFILE, JSON)
def deny(approval_id: ApprovalId) -> None:
    """Deny a request now, instead of letting it expire.

    Examples:
        strongroom approvals deny APPROVAL
    """
    _answer(approval_id, False)


def _answer(approval_id: str, approved: bool) -> None:
    with connect() as broker:
        approval = (found := approvals.read(broker, approval_id)).approval
        if approved and consent.can_ask():
            output.say(_text(found))
            if not typer.confirm("Approve exactly this?", err=True):
                raise StrongroomError(
                    Code.CANCELLED,
                    "Nothing was signed.",
                    "To refuse the request, run `strongroom approvals deny`.",
                )
        approvals.answer(broker, approval, approved)
    text = f"{'Approved' if approved else 'Denied'} the {approval.action} of {approval.run_id}."
    output.answer(
        output.plain(approval) | {"approved": approved}, output.marked(text, approval.simulated)
    )


def _fields(found: ReadApprovalResponse) -> dict[str, Any]:
    exact = base64.b64encode(found.content).decode()
    return output.plain(found.approval) | {
        "content": _visible(found.content),
        "content_base64": exact,
    }


def _text(found: ReadApprovalResponse) -> str:
    """Each line is marked, so that the agent's text cannot pass for ours."""
    lines = (f"| {line}" for line in _visible(found.content).split("\n"))
    about = [output.details(output.plain(found.approval))]
    if outputs := ", ".join(found.approval.outputs):
        about.append(f"The run may also write to {outputs}. You are not shown what it writes.")
    return "\n".join([*about, "", *lines])


def _visible(content: bytes) -> str:
    return "\n".join(map(visible, content.decode(errors="backslashreplace").split("\n")))
