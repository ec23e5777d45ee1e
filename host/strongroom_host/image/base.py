"""A base: an interpreter with its libraries, the runtime, and Gramine. It is known by digest."""

import json
from dataclasses import asdict, dataclass, field

from strongroom_attestation.measurement import require_known
from strongroom_host.blobs import Blobs, is_digest
from strongroom_host.image.layer import Layer
from strongroom_manifests.gramine import LIBOS, LOADER
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_path
from strongroom_proto.v1 import agent_pb2 as pb

# A base's format fixes how images are built on it and launched, so that a measurement can be
# reproduced by any later release.
FORMAT = 2


@dataclass(frozen=True)
class Base:
    python: str
    machine: str
    glibc: str
    gramine: str | None  # its version; without it, only a simulation can run the base
    packages: dict[str, str]  # name to version
    layer: Layer
    # Native libraries by their usual names, or HOLDER/NAME for a built-in copy, to version or "".
    libraries: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT
    runtime: str = ""  # a digest of the runtime's source. A base of format 1 has none
    sandbox: dict[str, str] = field(default_factory=dict)  # its wheels' names, to their SHA-256

    def save(self, blobs: Blobs) -> str:
        return blobs.put(json.dumps(asdict(self), sort_keys=True).encode())

    @classmethod
    def parse(cls, data: bytes) -> "Base":
        try:
            fields = json.loads(data)
            if fields["format"] not in range(1, FORMAT + 1):
                raise ValueError
            base = cls(**fields | {"layer": Layer(**fields["layer"])})
            files = base.layer.files
            if not all(check_path(path) and is_digest(digest) for path, digest in files.items()):
                raise ValueError
            if not (LIBOS in files) == (LOADER in files) == bool(base.gramine):
                raise ValueError
        except (ValueError, TypeError, KeyError, AttributeError):
            message = "That is not a base, or was made by a newer Strongroom."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "See `strongroom base list`."
            ) from None
        if base.gramine:
            require_known(base.gramine)
        return base

    @classmethod
    def load(cls, blobs: Blobs, digest: str) -> "Base":
        try:
            return cls.parse(blobs.read(digest))
        except FileNotFoundError:
            message = f"The base {digest} is not in the store."
            raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom base use`.") from None

    def message(self, digest: str) -> pb.Base:
        return pb.Base(
            digest=digest,
            python=self.python,
            machine=self.machine,
            glibc=self.glibc,
            gramine=self.gramine or "",
            packages=self.packages,
            sandbox_wheels=self.sandbox,
        )
