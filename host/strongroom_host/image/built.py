"""An image that has been built, and how a broker has one built."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import tomli_w

from strongroom_host.blobs import Blobs
from strongroom_host.image.base import Base
from strongroom_host.image.manifest import SBOM, Manifest
from strongroom_host.image.project import Project, read_project
from strongroom_manifests import gramine
from strongroom_manifests.memory import Sizes
from strongroom_proto.errors import Code, StrongroomError


@dataclass(frozen=True)
class Image:
    digest: str  # of its manifest
    mrenclave: bytes
    base: str
    simulation_only: bool
    project: Project
    sizes: Sizes
    packages: list[tuple[str, str]]  # name and version
    warnings: list[str]


class Builder(Protocol):
    """Each method blocks. Files are given by their paths in the upload."""

    def name_of(self, files: Mapping[str, Path]) -> str:
        """The agent's, unless its upload can be refused before anything is stored."""

    def refuse_secrets(self, files: Mapping[str, Path]) -> None: ...

    def build(self, upload: Mapping[str, str], base: str) -> Image: ...


def packages_in(sbom: bytes) -> list[tuple[str, str]]:
    return [
        (component["name"], component.get("version", ""))
        for component in json.loads(sbom)["components"]
    ]


def built_elsewhere(
    digest: str, upload: Mapping[str, str], base_digest: str, blobs: Blobs, warnings: list[str]
) -> Image:
    """Measures an image whose builder is not trusted. `blobs` must check what it reads.

    The source, the base and every setting of the enclave must be as asked. What was compiled or
    unpacked cannot be checked without building, which is why owners rebuild before they grant.
    """
    manifest, base = Manifest(blobs.read(digest), blobs.read), Base.load(blobs, base_digest)
    project = read_project(blobs.read(upload["pyproject.toml"]))
    honest = tomli_w.dumps(gramine.manifest(manifest.files, project.settings, base.format))
    described = manifest.description
    for what, is_as_asked in {
        "source": manifest.upload == upload,
        "base": manifest.files.items() >= base.layer.files.items()
        and (described["base"], described["gramine"]) == (base_digest, base.gramine),
        "settings": manifest.data == honest.encode()
        and described["entrypoint"] == project.settings.entrypoint
        and described.get("sandbox", False) == project.settings.sandbox,
    }.items():
        if not is_as_asked:
            message = f"The launcher built an image with other {what} than it was given."
            raise StrongroomError(Code.IMAGE_CHANGED, message, "Tell the stewards.")
    sbom = manifest.read(manifest.files[SBOM])
    version = str(json.loads(sbom)["metadata"]["component"].get("version", ""))
    return Image(
        digest=digest,
        mrenclave=manifest.mrenclave,
        base=base_digest,
        simulation_only=not base.gramine,
        project=replace(project, version=version),
        sizes=manifest.sizes,
        packages=packages_in(sbom),
        warnings=warnings,
    )
