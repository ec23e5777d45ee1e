"""What a command does before it gives anything away on a sealed broker.

Images are built outside the broker's enclave, by its operator, who could change their bytecode.
So each is built again here, from the source that its measurement covers.
"""

from collections.abc import Iterable

from strongroom._connection import Connection
from strongroom_cli import output
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.agent_pb2 import GetAgentVersionRequest
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.destination_pb2 import ListDestinationsRequest
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest


def is_sealed(broker: Connection) -> bool:
    """The profile's word came from an invitation, which the operator could have edited."""
    return broker.credentials.sealed or broker.broker.GetStatus(GetStatusRequest()).sealed


def pin(broker: Connection, grant: CreateGrantRequest) -> None:
    """Has the grant name exactly the destinations that were shown, and the image that was rebuilt.

    A name that is not enough by itself is left as it is, for the broker to refuse.
    """
    grant.destinations[:] = [_pinned_destination(broker, name) for name in grant.destinations]
    if not grant.agent or grant.mrsigner:
        return
    version = broker.agents.GetAgentVersion(GetAgentVersionRequest(agent=grant.agent)).agent_version
    own_name = broker.broker.GetStatus(GetStatusRequest()).identity.name
    if "@" in grant.agent or version.author == own_name:
        if grant.dataset:  # or the operator is granting
            require_rebuilt(broker, [version.mrenclave])
        grant.agent = f"{version.name}@{version.mrenclave}"


def rebuild_for(broker: Connection, old_policy: str, new_policy: str) -> None:
    """The images that the new policy's new permits name."""
    from strongroom_attestation.policy import permits

    require_rebuilt(broker, permits.images_in(permits.added(old_policy, new_policy)))


def require_rebuilt(broker: Connection, measurements: Iterable[str]) -> None:
    from strongroom_cli import images

    for measurement in sorted(measurements):
        if images.was_rebuilt(measurement):
            continue
        version, claimed = images.measured_image(
            broker, f"@{measurement}", images.downloader(broker)
        )
        agent = f"{version.name}@{measurement}"
        output.notice(f"Rebuilding {agent}, which {version.author} uploaded.")

        from strongroom_cli.commands.agents import building

        try:
            building.reproduce(measurement, claimed)
        except StrongroomError as error:
            if error.code == Code.MEASUREMENT_MISMATCH:
                message = f"The broker's image of {agent} is not what its source builds."
                hint = "Permit nothing to that measurement, and tell the stewards."
            else:
                message = f"{agent} must be rebuilt on this machine first. {error.message}"
                hint = f"Run `strongroom image verify {agent}`, which has more options."
            raise StrongroomError(error.code, message, hint) from None


def _pinned_destination(broker: Connection, reference: str) -> str:
    name, pinned, _ = reference.partition("@")
    (found,) = broker.destinations.ListDestinations(ListDestinationsRequest(name=name)).destinations
    facts = {
        "destination": found.name,
        "url": found.url,
        "headers": [f"{header.name}: {header.value}" for header in found.headers],
        "token url": found.oauth.token_url,
        "credential owner": found.credential_owner or "nobody: it uses no secret",
        "digest": found.digest,
    }
    output.notices(output.details(facts).split("\n"))
    if pinned or (found.name_reused and name != found.id):
        return reference
    return f"{name}@{found.digest}"
