"""Reading an image back, from wherever its files are."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from strongroom_attestation.manifest import read_manifest
from strongroom_attestation.measurement import measure, require_known
from strongroom_host.image.base import FORMAT
from strongroom_host.image.layer import INDEX
from strongroom_host.image.project import Limits
from strongroom_manifests.gramine import APP, FILES, LOADER
from strongroom_manifests.memory import Sizes, sizes
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_path
from strongroom_proto.target import WHEELS

NAME = "agent.manifest"
DESCRIPTION = "image.json"  # what Gramine has no key for; measured as every file is
SBOM = "sbom.cdx.json"


@dataclass(frozen=True)
class Manifest:
    data: bytes
    fetch: Callable[[str], bytes]  # by SHA-256, and not trusted

    @cached_property
    def document(self) -> dict[str, Any]:
        return read_manifest(self.data)

    @cached_property
    def files(self) -> dict[str, str]:
        """From path in the image to SHA-256."""
        try:
            files = {
                check_path(entry["uri"].removeprefix(f"file:{FILES}/")): entry["sha256"]
                for entry in self.document["sgx"]["trusted_files"]
            }
            return files | {DESCRIPTION: files[DESCRIPTION]}
        except (KeyError, TypeError, AttributeError):
            raise StrongroomError(
                Code.INVALID_ARGUMENT, "That is not a Strongroom image."
            ) from None

    @cached_property
    def description(self) -> dict[str, Any]:
        found = dict(json.loads(self.read(self.files[DESCRIPTION])))
        if found.get("format") not in range(1, FORMAT + 1):
            message = "That image was made by a newer Strongroom."
            raise StrongroomError(Code.UNSUPPORTED, message, "Upgrade Strongroom here.")
        return found

    @cached_property
    def mrenclave(self) -> bytes:
        if version := self.description["gramine"]:
            require_known(version)
        return measure(self.data, self.read(self.files[LOADER]) if version else None)

    @property
    def limits(self) -> Limits:
        return Limits.model_validate(self.description["limits"])

    @property
    def sizes(self) -> Sizes:
        limits, edmm = self.limits, self.document["sgx"]["edmm_enable"]
        image_format, sandbox = self.description["format"], bool(self.description.get("sandbox"))
        return sizes(limits.memory, limits.threads, edmm, image_format, sandbox)

    @property
    def folders(self) -> set[str]:
        """Those that must exist for native code, though all that they hold may be packed."""
        if self.description["format"] == 1:
            return set()
        lines = self.read(self.files[INDEX]).decode().split("\n")
        folders = {line.partition("\t")[0].rpartition("/")[0] for line in lines}
        return {check_path(folder) for folder in folders if folder}

    @property
    def source(self) -> dict[str, str]:
        """The agent's own files."""
        own = (path for path in self.files if path.startswith(f"{APP}/"))
        return {path.removeprefix(f"{APP}/"): self.files[path] for path in own}

    @property
    def upload(self) -> dict[str, str]:
        """What it says that it was built from."""
        wheels = self.description["wheels"]
        return self.source | {check_path(WHEELS + name): wheels[name] for name in wheels}

    @property
    def blobs(self) -> set[str]:
        """All that is needed to launch it, review it and build it again."""
        own = hashlib.sha256(self.data).hexdigest(), self.description["base"]
        return {*own, *self.files.values(), *self.upload.values()}

    def read(self, sha256: str) -> bytes:
        if hashlib.sha256(data := self.fetch(sha256)).hexdigest() != sha256:
            name = next((path for path, digest in self.files.items() if digest == sha256), sha256)
            message = f"{name!r} does not match the image's manifest."
            raise StrongroomError(Code.IMAGE_CHANGED, message, "Get a fresh copy of the image.")
        return data
