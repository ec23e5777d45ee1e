"""ApprovalService: the requests on which runs have paused."""

from strongroom_host.broker.api.rpc import Handler, Rpc, transactional, uninterrupted, with_keys
from strongroom_host.broker.core.runs import approvals
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import approval_pb2 as pb


@uninterrupted
async def answer_approval(rpc: Rpc, request: pb.AnswerApprovalRequest) -> pb.AnswerApprovalResponse:
    await rpc.transact(approvals.answer, request, rpc.certificate)
    rpc.broker.runner.desk.wake(request.id)
    return pb.AnswerApprovalResponse()


def read_approval(
    tx: StoreTransaction, keys: Keys, request: pb.ReadApprovalRequest
) -> pb.ReadApprovalResponse:
    opened = keys.open(tx, (approval := approvals.show(tx, request.id)).place)
    return pb.ReadApprovalResponse(
        approval=approvals.describe(tx, approval), salt=opened[:32], content=opened[32:]
    )


HANDLERS: dict[str, Handler] = {
    "ListApprovals": transactional(approvals.list_approvals),
    "ReadApproval": with_keys(read_approval),
    "AnswerApproval": answer_approval,
}
