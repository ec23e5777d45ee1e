"""Reading a broker's images, and saying how two differ."""

from collections.abc import Callable

from strongroom._broker.connection import Connection
from strongroom_host.image.diff import Change, Difference
from strongroom_host.image.manifest import Manifest
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2 as pb

_MOST_FILES = 12


def downloader(broker: Connection) -> Callable[[str], bytes]:
    def download(sha256: str) -> bytes:
        with broker.errors():
            pieces = broker.agents.DownloadImageFile(pb.DownloadImageFileRequest(sha256=sha256))
            return b"".join(piece.data for piece in pieces)

    return download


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


def before_and_after(change: Change) -> str:
    before, after = ("(none)" if side is None else side for side in (change.before, change.after))
    return f"{change.name}: {before} -> {after}"


def kind_of(change: Change) -> str:
    return "changed" if change.before and change.after else "added" if change.after else "removed"


def in_words(found: Difference) -> str:
    lines = []
    for title, changes in (("Settings", found.settings), ("Packages", found.packages)):
        lines += [f"\n{title}:"] * bool(changes)
        lines += [f"  {before_and_after(change)}" for change in changes]
    lines += ["\nSource:"] * bool(found.source)
    lines += [change.diff.removesuffix("\n") or f"{change.name} (empty)" for change in found.source]
    lines += [f"\nOther files ({len(found.files)}):"] * bool(found.files)
    lines += [f"  {kind_of(change)} {change.name}" for change in found.files[:_MOST_FILES]]
    return "\n".join(lines + ["  ... --json lists them all"] * (len(found.files) > _MOST_FILES))
