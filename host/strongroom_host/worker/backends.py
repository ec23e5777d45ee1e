"""The three ways of running one image: the jail alone, Gramine without SGX, and Gramine on SGX.

Gramine's commands are shell scripts that obey GDB and PERF, and a jail has no shell. So its loader
is started as they would start it, `LOADER LIBPAL init NAME`, with nothing in its environment.
"""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from strongroom_attestation.measurement import require_known
from strongroom_host.gramine import INSTALL, Gramine, find_gramine
from strongroom_host.image.libraries import Libraries
from strongroom_host.image.manifest import NAME
from strongroom_host.jail import walls
from strongroom_host.jail.walls import JailKind, Program
from strongroom_host.worker.images import LocalImage
from strongroom_host.worker.options import Options
from strongroom_manifests.gramine import FILES, LOADER, MOUNT
from strongroom_proto.errors import Code, StrongroomError

DEVICE = "/dev/sgx_enclave"
AESM = "/var/run/aesmd/aesm.socket"

_ENCLAVE, _GRAMINE, _SIGNED = "/enclave", "/gramine", "/signed"
_LOADER_MEMORY = 128 << 20  # for the part of Gramine that is outside an enclave
_APPLICATION = NAME.removesuffix(".manifest")


class Backend(Protocol):
    @property
    def name(self) -> str: ...
    def program(self, image: LocalImage, sigstruct: bytes, cleanup: ExitStack) -> Program: ...


@dataclass(frozen=True)
class Process:
    jail: JailKind
    name: str = "process"

    def program(self, image: LocalImage, sigstruct: bytes, cleanup: ExitStack) -> Program:
        loader = image.manifest.document["loader"]
        extra = [] if self.jail == JailKind.BUBBLEWRAP else ["--shared-tmp"]
        sizes = image.manifest.sizes
        return Program(
            [*loader["argv"], *extra],
            loader["env"],
            {MOUNT: image.files.resolve()},
            footprint=sizes.footprints["process"],
            address_space=sizes.address_space,
        )


@dataclass(frozen=True)
class Direct:
    gramine: Gramine
    name: str = "direct"

    def program(self, image: LocalImage, sigstruct: bytes, cleanup: ExitStack) -> Program:
        _require_same_version(image, self.gramine)
        library = f"{_GRAMINE}/libpal.so"  # a program too, and its own loader
        mounts = {_ENCLAVE: image.folder, library: self.gramine.part("direct/libpal.so")}
        argv = [library, library, "init", _APPLICATION]
        sizes = image.manifest.sizes
        return Program(
            argv,
            {},
            mounts,
            folder=_ENCLAVE,
            gramine=True,
            footprint=sizes.footprints[self.name],
            address_space=sizes.address_space,  # its loader would allow more than an enclave has
        )


@dataclass(frozen=True)
class Sgx:
    gramine: Gramine
    host_files: dict[str, Path]  # the untrusted loader is an ordinary program, with libraries
    device: Path
    name: str = "sgx"

    @classmethod
    def of(cls, gramine: Gramine, device: Path = Path(DEVICE), aesm: Path = Path(AESM)) -> "Sgx":
        libraries = Libraries(loader := gramine.part("sgx/loader"))
        files = {f"{_GRAMINE}/lib/{name}": path for name, path in libraries.found.items()}
        files |= {f"{_GRAMINE}/loader": loader, str(libraries.linker): libraries.linker}
        # The folder and not the socket, which AESM makes again when it restarts.
        return cls(gramine, files | {str(Path(AESM).parent): aesm.parent}, device)

    def program(self, image: LocalImage, sigstruct: bytes, cleanup: ExitStack) -> Program:
        _require_same_version(image, self.gramine)
        # The loader adds suffixes to NAME, and finds the manifest's own files from its folder.
        signed = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="strongroom-")))
        (signed / f"{NAME}.sgx").write_bytes(image.manifest.data)
        (signed / f"{_APPLICATION}.sig").write_bytes(sigstruct)
        measured = f"{_ENCLAVE}/{FILES}/{LOADER}"  # the image's copy, not the installed one
        return Program(
            [f"{_GRAMINE}/loader", measured, "init", f"{_SIGNED}/{_APPLICATION}"],
            {"LD_LIBRARY_PATH": f"{_GRAMINE}/lib"},
            {_ENCLAVE: image.folder, _SIGNED: signed, **self.host_files},
            devices={DEVICE: self.device},
            folder=_ENCLAVE,
            gramine=True,
            # Pages that are evicted from the EPC are charged to the cgroup.
            footprint=image.manifest.sizes.footprints[self.name] + _LOADER_MEMORY,
        )


def default(simulated: bool = True, base_has_gramine: bool = True) -> str:
    if not simulated:
        return "sgx"
    return "direct" if base_has_gramine and find_gramine() else "process"


def made_ready(options: Options, simulated: bool, base_has_gramine: bool) -> Options:
    """With a backend chosen, once that and the jail have been seen to work here."""
    backend, jail = options.backend or default(simulated, base_has_gramine), JailKind(options.jail)
    require_fit(backend, simulated)
    prepare(backend, jail)
    walls.check(jail)
    return replace(options, backend=backend)


def require_fit(name: str, broker_is_simulated: bool) -> None:
    if broker_is_simulated == (name == "sgx"):
        root = "a simulated root" if broker_is_simulated else "Intel's root"
        message = f"This broker trusts only {root}, so it would refuse the {name} backend's quotes."
        raise StrongroomError(
            Code.UNSUPPORTED, message, "Choose another --backend, or use another broker."
        )


def prepare(name: str, jail: JailKind) -> Backend:
    """The backend that was asked for, or an error. Never another."""
    if name == "process":
        return Process(jail)
    if name == "sgx" and jail != JailKind.BUBBLEWRAP:
        message = f"The sgx backend needs the bubblewrap jail. Only a simulation can use {jail}."
        raise StrongroomError(Code.UNSUPPORTED, message, "Leave out --jail.")
    if not (gramine := find_gramine()):
        message = f"The {name} backend needs Gramine, which is not installed."
        raise StrongroomError(Code.UNSUPPORTED, message, INSTALL)
    require_known(gramine.version)
    if name == "direct":
        gramine.part("direct/libpal.so")
        return Direct(gramine)
    for path in (DEVICE, AESM):
        if not os.access(path, os.R_OK | os.W_OK):
            message = (
                f"The sgx backend needs {path}, which is missing, or which this user cannot open."
            )
            raise StrongroomError(Code.UNSUPPORTED, message, "See `strongroom doctor`.")
    require_executable(DEVICE)
    return Sgx.of(gramine)


def require_executable(device: str) -> None:
    """An enclave's code is mapped from the device, which a noexec mount forbids."""
    if os.statvfs(device).f_flag & os.ST_NOEXEC:
        message = f"{device} is on a file system that is mounted noexec, so no enclave could run."
        raise StrongroomError(Code.UNSUPPORTED, message, "Run `mount -o remount,exec /dev`.")


def _require_same_version(image: LocalImage, gramine: Gramine) -> None:
    if (wanted := image.manifest.description["gramine"]) != gramine.version:
        message = f"The image is for Gramine {wanted}, and this machine has {gramine.version}."
        raise StrongroomError(Code.UNSUPPORTED, message, INSTALL)
