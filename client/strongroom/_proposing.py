"""Signing a proposal that one's own change has just become."""

from collections.abc import Sequence
from dataclasses import dataclass

from strongroom import _review
from strongroom._connection import Connection
from strongroom._workspace import Workspace
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.review_pb2 import SignProposalResponse


@dataclass(frozen=True)
class Signed:
    proposed: _review.Proposed  # with the new signature among its signers
    response: SignProposalResponse


def sign_own(
    broker: Connection, proposal: str, workspace: Workspace, identities: Sequence[str] = ()
) -> Signed:
    try:
        with broker.errors():
            response = _review.sign(broker, proposed := _review.fetch(broker, proposal), identities)
    except StrongroomError:
        workspace.notice(
            "The change was proposed, but your signature may be missing. Check: strongroom "
            f"proposals show {proposal}"
        )
        raise
    proposed.given.proposal.CopyFrom(response.proposal)
    return Signed(proposed, response)
