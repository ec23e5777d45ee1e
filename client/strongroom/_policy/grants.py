"""Describing and making a grant that `grant_terms.draft` has drafted, and revoking one.

The command, the SDK and the tower all come through here, so each has the same guards.
"""

from dataclasses import dataclass

from strongroom._broker.connection import Connection
from strongroom._policy import sealed_brokers
from strongroom._policy.reviews import Signed, sign_own
from strongroom._workspace import Workspace
from strongroom_proto.v1 import policy_pb2 as pb


@dataclass(frozen=True)
class Made:
    response: pb.CreateGrantResponse
    signed: Signed | None  # if the dataset's quorum made a proposal of it


def describe(
    broker: Connection, request: pb.CreateGrantRequest, workspace: Workspace
) -> pb.PreviewGrantResponse:
    """Asks the broker what the grant would permit. Nothing is built or granted.

    It changes `request` to name the measurement that was described, and on a sealed broker the
    destinations too. So give `make` that same request.
    """
    with broker.errors():
        if sealed_brokers.is_sealed(broker):
            sealed_brokers.pin(broker, request, workspace)
        preview = broker.policies.PreviewGrant(pb.PreviewGrantRequest(terms=request))
    if request.agent and preview.grant.mrenclave and not request.mrsigner:
        request.agent = f"{preview.grant.agent}@{preview.grant.mrenclave}"
    return preview


def make(broker: Connection, request: pb.CreateGrantRequest, workspace: Workspace) -> Made:
    """Creates the grant, and signs the proposal if it became one."""
    response = create(broker, request, workspace)
    signed = sign_own(broker, response.proposal, workspace) if response.proposal else None
    return Made(response, signed)


def create(
    broker: Connection, request: pb.CreateGrantRequest, workspace: Workspace
) -> pb.CreateGrantResponse:
    """On a sealed broker this first rebuilds the image, which may take minutes."""
    with broker.errors():
        if sealed_brokers.is_sealed(broker):
            sealed_brokers.require_rebuilt(
                broker, sealed_brokers.pin(broker, request, workspace), workspace
            )
        return broker.policies.CreateGrant(request)


def revoke(
    broker: Connection, request: pb.RevokeGrantsRequest, workspace: Workspace
) -> tuple[pb.RevokeGrantsResponse, Signed | None]:
    with broker.errors():
        response = broker.policies.RevokeGrants(request)
    return response, sign_own(broker, response.proposal, workspace) if response.proposal else None


def summary(grant: pb.Grant) -> dict[str, str]:
    return {
        "permits": "; ".join(grant.permits),
        "limits": "; ".join(grant.limits) or "none",
        "unlimited": "; ".join(grant.unlimited) or "nothing",
    }
