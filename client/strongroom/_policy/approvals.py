"""Reading a request that awaits approval, and signing an answer to exactly that."""

from strongroom._broker.connection import Connection
from strongroom_attestation.approval import Answer
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import approval_pb2 as pb
from strongroom_wire.statement import commit


def read(broker: Connection, approval_id: str) -> pb.ReadApprovalResponse:
    found = broker.approvals.ReadApproval(pb.ReadApprovalRequest(id=approval_id))
    if len(found.salt) != 32 or commit(found.salt, found.content) != found.approval.commitment:
        message = "The content that the broker shows is not what would be signed."
        raise StrongroomError(Code.PROOF_INVALID, message)
    return found


def answer(broker: Connection, shown: pb.Approval, approved: bool) -> None:
    said = Answer(shown.id, shown.run_id, shown.action, shown.commitment, approved)
    signature = said.sign(broker.credentials.key)
    broker.approvals.AnswerApproval(
        pb.AnswerApprovalRequest(id=shown.id, approved=approved, signature=signature)
    )
