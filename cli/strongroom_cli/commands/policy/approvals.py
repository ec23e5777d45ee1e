import base64
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom import _approvals
from strongroom._connection import pages
from strongroom_cli import output
from strongroom_cli.arguments.options import Json, Profile, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.text import visible
from strongroom_proto.v1.approval_pb2 import ListApprovalsRequest, ReadApprovalResponse

app = typer.Typer()

ApprovalId = Annotated[str, typer.Argument(metavar="APPROVAL")]


@app.command("list")
def list_(profile: Profile = None, as_json: Json = False) -> None:
    """List what awaits you.

    Examples:
        strongroom approvals list --as compliance
    """
    with connect(profile) as broker:
        found = pages(broker.approvals.ListApprovals, ListApprovalsRequest())
        rows = [output.plain(approval) for page in found for approval in page.approvals]
    columns = ("id", "action", "caller", "agent", "datasets", "outputs", "simulated", "expire_time")
    output.listing(as_json, "approvals", rows, columns)


@app.command()
def show(
    approval_id: ApprovalId,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Save its exact bytes.")] = None,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Print the exact task, call or result.

    Examples:
        strongroom approvals show APPROVAL
        strongroom approvals show APPROVAL --out request.bin
    """
    with connect(profile) as broker:
        found = _approvals.read(broker, approval_id)
    if out:
        write_private(out, found.content)
    output.answer(as_json, _fields(found), _text(found))


@app.command()
def approve(approval_id: ApprovalId, profile: Profile = None, as_json: Json = False) -> None:
    """Sign for this request alone. At a terminal, it is shown first.

    Examples:
        strongroom approvals approve APPROVAL
    """
    _answer(approval_id, True, profile, as_json)


@app.command()
def deny(approval_id: ApprovalId, profile: Profile = None, as_json: Json = False) -> None:
    """Refuse it now, and not by silence.

    Examples:
        strongroom approvals deny APPROVAL
    """
    _answer(approval_id, False, profile, as_json)


def _answer(approval_id: str, approved: bool, profile: str | None, as_json: bool) -> None:
    with connect(profile) as broker:
        approval = (found := _approvals.read(broker, approval_id)).approval
        if approved and sys.stdin.isatty() and not as_json:
            output.say(_text(found))
            if not typer.confirm("Approve exactly this?", err=True):
                raise StrongroomError(Code.CANCELLED, "Nothing was signed.", "`deny` refuses it.")
        _approvals.answer(broker, approval, approved)
    text = f"{'Approved' if approved else 'Denied'} the {approval.action} of {approval.run_id}."
    output.answer(
        as_json,
        output.plain(approval) | {"approved": approved},
        f"{text} {output.SIMULATED * approval.simulated}".strip(),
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
