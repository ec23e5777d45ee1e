from strongroom._broker.connection import pages
from strongroom._policy import approvals
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import approval_pb2 as pb
from strongroom_tower import lists
from strongroom_tower.visit import Done, Page, Visit

_PART = 256 << 10  # characters on one page


def waiting(visit: Visit) -> list[pb.Approval]:
    if not visit.may("approvals"):
        return []
    found = pages(visit.broker.approvals.ListApprovals, pb.ListApprovalsRequest())
    return [approval for page in found for approval in page.approvals]


def show(visit: Visit, approval_id: str) -> Page:
    """The broker logs that this approver has seen it."""
    found = approvals.read(visit.broker, approval_id)
    content = found.content.decode(errors="surrogateescape")
    starts = range(0, len(content) or 1, _PART)
    shown, after = lists.page_of(visit, starts, 1)
    if not shown:
        raise StrongroomError(
            Code.NOT_FOUND, "The request has no such part.", "Open the request from your inbox."
        )
    return Page(
        "approval",
        f"Approve this {found.approval.action}?",
        approval=found.approval,
        size=len(found.content),
        content=content[shown[0] : shown[0] + _PART],
        part=starts.index(shown[0]) + 1,
        parts=len(starts),
        after=after,
    )


def answer(visit: Visit, approval_id: str) -> Done:
    """What is signed is what the page showed, whatever the broker might say now."""
    if visit.get("answer") not in ("approve", "deny"):
        raise StrongroomError(Code.INVALID_ARGUMENT, "The answer must be approve or deny.")
    shown = pb.Approval(
        id=approval_id,
        run_id=visit.get("run"),
        action=visit.get("action"),
        commitment=visit.get("commitment"),
    )
    approvals.answer(visit.broker, shown, approved := visit.get("answer") == "approve")
    verb = "approved" if approved else "denied"
    return Done(f"You {verb} the {shown.action} of {shown.run_id}.", ("inbox",))
