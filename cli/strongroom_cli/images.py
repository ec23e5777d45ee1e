"""Reading the images that commands name, from a folder or from a broker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from strongroom._broker.connection import Connection
from strongroom._images.manifests import downloader, measured_image
from strongroom_cli.invocation import connect
from strongroom_host.image.diff import compare
from strongroom_host.image.folder import check_folder, read_folder
from strongroom_host.image.manifest import SBOM, Manifest
from strongroom_proto.v1 import agent_pb2 as pb


@contextmanager
def broker_image(agent: str) -> Iterator[tuple[pb.AgentVersion, Manifest]]:
    with connect() as broker:
        yield measured_image(broker, agent, downloader(broker))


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
