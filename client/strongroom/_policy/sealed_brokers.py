"""What an owner's client does before it gives anything away on a sealed broker.

Images are built outside the broker's enclave, by its operator, who could change their bytecode.
So each is built again here, from the source that its measurement covers.
"""

from collections.abc import Iterable

from strongroom._broker.connection import Connection
from strongroom._workspace import Workspace
from strongroom_proto.v1.agent_pb2 import GetAgentVersionRequest
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.destination_pb2 import ListDestinationsRequest
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest


def is_sealed(broker: Connection) -> bool:
    """The profile's word came from an invitation, which the operator could have edited."""
    return broker.credentials.sealed or broker.broker.GetStatus(GetStatusRequest()).sealed


def pin(broker: Connection, grant: CreateGrantRequest, workspace: Workspace) -> list[str]:
    """Has the grant name exactly one image, and the destinations that were shown.

    Gives the measurements to rebuild before it is made. A name that is not enough by itself is
    left as it is, for the broker to refuse.
    """
    grant.destinations[:] = [
        _pinned_destination(broker, name, workspace) for name in grant.destinations
    ]
    if not grant.agent or grant.mrsigner:
        return []
    version = broker.agents.GetAgentVersion(GetAgentVersionRequest(agent=grant.agent)).agent_version
    own_name = broker.broker.GetStatus(GetStatusRequest()).identity.name
    if "@" not in grant.agent and version.author != own_name:
        return []
    grant.agent = f"{version.name}@{version.mrenclave}"
    return [version.mrenclave] if grant.dataset else []  # with none, the operator is granting


def rebuild_for(broker: Connection, old_policy: str, new_policy: str, workspace: Workspace) -> None:
    """The images that the new policy's new permits name."""
    from strongroom_attestation.policy import permits

    require_rebuilt(broker, permits.images_in(permits.added(old_policy, new_policy)), workspace)


def require_rebuilt(broker: Connection, measurements: Iterable[str], workspace: Workspace) -> None:
    for measurement in sorted(measurements):
        from strongroom._images import rebuilds

        rebuilds.require_rebuilt(broker, measurement, workspace)


def _pinned_destination(broker: Connection, reference: str, workspace: Workspace) -> str:
    name, pinned, _ = reference.partition("@")
    (found,) = broker.destinations.ListDestinations(ListDestinationsRequest(name=name)).destinations
    facts = {
        "destination": found.name,
        "url": found.url,
        "headers": ", ".join(f"{header.name}: {header.value}" for header in found.headers),
        "token url": found.oauth.token_url,
        "credential owner": found.credential_owner or "nobody: it uses no secret",
        "digest": found.digest,
    }
    width = max(map(len, facts))
    workspace.notices(f"{fact:{width}}  {value}" for fact, value in facts.items() if value)
    if pinned or (found.name_reused and name != found.id):
        return reference
    return f"{name}@{found.digest}"
