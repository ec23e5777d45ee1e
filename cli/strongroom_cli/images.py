"""Reading the images that commands name, from a folder or from a broker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strongroom._connection import Connection
from strongroom_cli.invocation import connect
from strongroom_host.image.folder import check_folder, read_folder
from strongroom_host.image.manifest import Manifest
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2 as pb


def downloader(broker: Connection) -> Callable[[str], bytes]:
    def download(sha256: str) -> bytes:
        with broker.errors():
            pieces = broker.agents.DownloadImageFile(pb.DownloadImageFileRequest(sha256=sha256))
            return b"".join(piece.data for piece in pieces)

    return download


@contextmanager
def broker_image(agent: str) -> Iterator[tuple[pb.AgentVersion, Manifest]]:
    with connect() as broker:
        yield measured_image(broker, agent, downloader(broker))


def measured_image(
    broker: Connection, agent: str, fetch: Callable[[str], bytes]
) -> tuple[pb.AgentVersion, Manifest]:
    """The broker is not taken at its word: the manifest must have the measurement asked for."""
    version = broker.agents.GetAgentVersion(pb.GetAgentVersionRequest(agent=agent)).agent_version
    image, asked = Manifest(fetch(version.image), fetch), agent.partition("@")[2].lower()
    if image.mrenclave.hex() != version.mrenclave or not version.mrenclave.startswith(asked):
        message = f"The broker's manifest does not have the measurement of {agent}."
        raise StrongroomError(Code.IMAGE_CHANGED, message, "Tell the operator.")
    return version, image


@contextmanager
def named_image(name: str) -> Iterator[Manifest]:
    """An image's folder, which must be as its manifest says, or else an agent at the broker."""
    if "/" in name or (Path(name) / "agent.manifest").exists():
        check_folder(image := read_folder(Path(name)), Path(name))
        yield image
    else:
        with broker_image(name) as (_, image):
            yield image
