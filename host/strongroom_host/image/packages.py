"""The packages that an upload gives as source: the agent's own, and its local dependencies."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from strongroom_host.blobs import Blobs
from strongroom_host.image.base import Base
from strongroom_host.image.dist_info import UNKNOWN_VERSION, dist_info, version_of
from strongroom_host.image.layer import Layer
from strongroom_host.image.metadata import FullMetadata, Metadata, read_full_metadata, read_metadata
from strongroom_host.image.upload import MAX_CODE
from strongroom_host.image.wheels import site_of
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.target import LOCAL


@dataclass(frozen=True)
class Package:
    top: str  # its folder in the upload, with a final slash, or "" for the agent's own
    paths: list[str]  # of its files, below that folder
    metadata: Metadata  # which is full metadata unless the base has format 1

    @property
    def name(self) -> str:
        return canonicalize_name(self.metadata.name)


def read_packages(source: Mapping[str, str], base: Base, blobs: Blobs) -> list[Package]:
    """`source` maps paths to digests. The agent's own package comes first."""

    def read(path: str) -> bytes:
        if path not in source:
            return b""
        with blobs.path(source[path]).open("rb") as file:
            return file.read(MAX_CODE)

    paths: dict[str, list[str]] = {}
    for path in source:
        top = "/".join(path.split("/")[:2]) + "/" if path.startswith(LOCAL) else ""
        paths.setdefault(top, []).append(path.removeprefix(top))

    packages = []
    for top in sorted(paths):
        if (path := f"{top}pyproject.toml") not in source:
            message = f"The local dependency {top} has no pyproject.toml."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "Add one, or remove the dependency."
            )
        old = base.format == 1
        metadata = read_metadata(read(path), path) if old else read_full_metadata(top, read)
        if not SpecifierSet(metadata.python).contains(base.python, prereleases=True):
            message = f"{path} requires Python {metadata.python}, and the base has {base.python}."
            hint = "Change `requires-python`, or choose another base with --base."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        packages.append(Package(top, paths[top], metadata))
    return packages


def install_metadata(
    packages: list[Package], wheels: Set[str], base: Base, blobs: Blobs
) -> tuple[Layer, list[str]]:
    """Returns the packages' .dist-info folders, and warnings. `wheels` are the names in use."""
    layer, warnings, taken = Layer(), list[str](), set(wheels)
    # The agent comes last, so that a dependency with the same name keeps its own metadata.
    for package in reversed(packages):
        if isinstance(package.metadata, FullMetadata) and package.name not in taken:
            taken.add(package.name)
            for path, content in dist_info(package.metadata, package.top, package.paths).items():
                layer.files[f"{site_of(base)}/{path}"] = blobs.put(content)
            if package.top and version_of(package.metadata) == UNKNOWN_VERSION:
                warnings.append(
                    f"{package.top}pyproject.toml: no version can be read from it, so its "
                    f"metadata says {UNKNOWN_VERSION}"
                )
    return layer, warnings
