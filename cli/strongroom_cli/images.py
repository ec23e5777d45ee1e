"""Reading the images that commands name, from a folder or from a broker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from strongroom._connection import Connection
from strongroom._profiles import default_home
from strongroom_cli.invocation import connect
from strongroom_host.blobs import is_digest
from strongroom_host.image.diff import Change, Difference, compare
from strongroom_host.image.folder import check_folder, read_folder
from strongroom_host.image.manifest import SBOM, Manifest
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2 as pb

_MOST_FILES = 12
_REBUILT = "rebuilt"  # a folder of empty files, named by measurement


def was_rebuilt(measurement: str) -> bool:
    return is_digest(measurement) and (default_home() / _REBUILT / measurement).exists()


def note_rebuilt(measurement: str) -> None:
    (folder := default_home() / _REBUILT).mkdir(mode=0o700, exist_ok=True)
    (folder / measurement).touch()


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


class BrokerImages:
    """For comparing versions, which have most of their files in common."""

    def __init__(self, broker: Connection) -> None:
        self._broker, self._fetch = broker, lru_cache(64)(downloader(broker))

    def manifest(self, agent: str) -> Manifest:
        return measured_image(self._broker, agent, self._fetch)[1]

    def contents(self, agent: str) -> dict[str, Any]:
        image = self.manifest(agent)
        return {
            "sbom": image.read(image.files[SBOM]),
            "limits": image.description["limits"],
            "source": image.source,
            "files": len(image.files),
        }

    def difference(self, old: str, new: str) -> dict[str, Any]:
        return asdict(compare(self.manifest(old), self.manifest(new)))


@contextmanager
def named_image(name: str) -> Iterator[Manifest]:
    """An image's folder, which must be as its manifest says, or else an agent at the broker."""
    if "/" in name or (Path(name) / "agent.manifest").exists():
        check_folder(image := read_folder(Path(name)), Path(name))
        yield image
    else:
        with broker_image(name) as (_, image):
            yield image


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
