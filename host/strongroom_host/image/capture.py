"""Makes a base from the Python that is running. The same installation gives the same digest."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from strongroom_attestation.measurement import require_known
from strongroom_host.blobs import Blobs, digest_of
from strongroom_host.gramine import Gramine
from strongroom_host.image import glibc, natives, sandbox
from strongroom_host.image.base import Base
from strongroom_host.image.compiling import compile_here, zipped
from strongroom_host.image.layer import Layer, Member, pack
from strongroom_host.image.libraries import Libraries, stripped, with_first_segment_last
from strongroom_manifests.gramine import (
    FIXED_ENV,
    GLIBC,
    GRAMINES_GLIBC,
    INTERPRETER,
    LIBOS,
    LOADER,
    MOUNT,
)

PACKAGES = ("cffi", "cryptography", "strongroom", "tzdata")

# For terminals, windows, installing packages and testing Python itself.
_LEFT_OUT = """
    __pycache__ config- curses dist-packages ensurepip idlelib lib-dynload lib2to3
    pydoc_data site-packages sitecustomize test tkinter turtle turtledemo venv
"""
_MODULES_LEFT_OUT = "_ctypes_test _curses _dbm _gdbm _test _tkinter _xx nis ossaudiodev readline xx"
# glibc opens the first by itself. Wheels expect the others of a system: most are promised by the
# manylinux standards, whose libraries for graphics are left out.
_EXPECTED = """
    libgcc_s.so.1 libatomic.so.1 libcrypt.so.1 libexpat.so.1 libgomp.so.1 libstdc++.so.6 libz.so.1
"""
_LIBRARY, _BOOT = "python/lib", "python/boot"


def capture_base(blobs: Blobs, gramine: Gramine | None) -> str:
    """Store a base in `blobs` and return its digest."""
    if gramine:
        require_known(gramine.version)
    files = dict(_binaries(gramine))
    files |= glibc.locale_files()
    glibcs = {
        folder: glibc.version(files[libc])
        for folder in (GLIBC, GRAMINES_GLIBC)
        if (libc := f"{folder}/libc.so.6") in files
    }
    modules = {name: module.read_bytes() for name, module in _modules() if module.suffix == ".py"}
    files |= _boot_files(modules, files)
    # What every enclave imports comes first, so that it starts from as few packs as can be.
    starting = {*_imported_by("runtime", "system.libraries", "system.process")}
    first = {name.replace(".", "/") for name in starting - {*_imported_by("image")}}
    members = sorted(
        compile_here(modules, f"{MOUNT}/{_LIBRARY}"),
        key=lambda member: member.path.removesuffix(".py").removesuffix("/__init__") not in first,
    )
    layer = pack(members, _LIBRARY, "python", blobs)
    zones = (Member(name, path.read_bytes()) for name, path in _package("tzdata"))
    layer |= pack(zones, _LIBRARY, "tzdata", blobs, wanted=bool)
    return Base(
        python=platform.python_version(),
        machine=platform.machine(),
        glibc=glibc.oldest(glibcs.values()),
        gramine=gramine.version if gramine else None,
        packages={name: importlib.metadata.version(name) for name in PACKAGES},
        layer=layer | Layer({path: blobs.put(content) for path, content in files.items()}),
        libraries=natives.versions(file[4:] for file in files if file.startswith("lib/"))
        | {folder: version for folder, version in glibcs.items() if folder == GRAMINES_GLIBC},
        runtime=runtime_digest(),
        sandbox=sandbox.pins(platform.machine()),
    ).save(blobs)


def _boot_files(modules: dict[str, bytes], binaries: dict[str, bytes]) -> dict[str, bytes]:
    """Copies of what is imported before the runtime can read packs, which differs between Pythons.

    Gramine hashes all of a zip that is opened and of a folder that is listed, so these are small.
    """
    names = _imported_by("image")
    stems = [name.replace(".", "/") for name in (*names, "strongroom_enclave.__main__")]
    paths = {stem + ending for stem in stems for ending in (".py", "/__init__.py")} & modules.keys()
    compiled = {}
    for outcome in compile_here({path: modules[path] for path in paths}, f"{MOUNT}/{_LIBRARY}"):
        # A .pyc that is trusted unchecked (PEP 552), so that no file time enters an image.
        header = (
            importlib.util.MAGIC_NUMBER
            + b"\x01\0\0\0"
            + importlib.util.source_hash(outcome.content)
        )
        compiled[f"{outcome.path}c"] = header + outcome.bytecode
    extensions = {
        path.replace(_LIBRARY, _BOOT): content
        for path, content in binaries.items()
        if path.removeprefix(f"{_LIBRARY}/").partition(".")[0] in names
    }
    # The ._pth file fixes sys.path, and makes Python ignore its environment and site-packages.
    return extensions | {
        f"{_BOOT}.zip": zipped(compiled).read(),
        f"{INTERPRETER}._pth": b"boot.zip\nboot\n",
    }


def _imported_by(*modules: str) -> list[str]:
    """All that a new interpreter loads from files for these modules of the runtime."""
    packages = "strongroom_enclave", "strongroom_wire", "cryptography", "_cffi_backend"
    found = (next(_package(package)) for package in packages)
    tops = {str(path).removesuffix(name) for name, path in found}
    imports = ", ".join(f"strongroom_enclave.{module}" for module in modules)
    code = f"import runpy, sys; sys.path += sys.argv[1:]; import {imports}, _imp; "
    code += "print(*(name for name in sys.modules if not _imp.is_frozen(name)))"
    argv = [sys.executable, "-ISBXutf8", "-c", code, *sorted(tops)]
    return subprocess.check_output(argv, text=True, env=os.environ | FIXED_ENV).split()


def runtime_digest() -> str:
    """Identifies this installation's runtime by its source, wherever that is installed."""
    hashes = [(name, digest_of(path)) for name, path in runtime_files()]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()


def runtime_files() -> Iterator[tuple[str, Path]]:
    yield from _package("strongroom_enclave", ["testing"])
    # The broker reads age headers. An enclave is given file keys.
    yield from _package("strongroom_wire", ["armor", "files", "header", "keys"])


def _modules() -> Iterator[tuple[str, Path]]:
    yield from _walk(Path(sysconfig.get_path("stdlib")), _LEFT_OUT.split())
    for folder in (Path(entry) for entry in sys.path if entry.endswith("lib-dynload")):
        unwanted = tuple(_MODULES_LEFT_OUT.split())
        yield from (
            (child.name, child)
            for child in sorted(folder.iterdir())
            if not child.name.startswith(unwanted)
        )
    yield from _package("cryptography")
    yield from _package("_cffi_backend")
    yield from runtime_files()


def _binaries(gramine: Gramine | None) -> Iterator[tuple[str, bytes]]:
    program = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    libraries, binaries = Libraries(program), {INTERPRETER: program}
    for name, path in _modules():
        if path.suffix == ".so":
            libraries.add_needs_of(path)
            binaries[f"{_LIBRARY}/{name}"] = path
    for name in (*_EXPECTED.split(), *sorted(glibc.LIBRARIES)):
        libraries.add(name)
    of_glibc = {"ld.so": libraries.linker}
    for name, path in libraries.found.items():
        if name in glibc.LIBRARIES:
            of_glibc[name] = path
        else:
            binaries[f"lib/{name}"] = path
    if gramine and (patched := gramine.glibc):
        glibc.require_new_enough(patched, binaries.values())
        for name in of_glibc:
            file = libraries.linker.name if name == "ld.so" else name
            binaries[f"{GRAMINES_GLIBC}/{name}"] = gramine.part(f"runtime/glibc/{file}")
    binaries |= {f"{GLIBC}/{name}": path for name, path in of_glibc.items()}
    for place, path in binaries.items():
        is_program = place == INTERPRETER or place.endswith("/ld.so")
        yield place, stripped(path) if is_program else with_first_segment_last(stripped(path))
    if gramine:
        yield LIBOS, gramine.part("libsysdb.so").read_bytes()
        yield LOADER, gramine.part("sgx/libpal.so").read_bytes()


def _package(name: str, left_out: Collection[str] = ()) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(name)
    origin = Path(spec.origin if spec and spec.origin else name)
    if origin.name != "__init__.py":
        yield origin.name, origin
        return
    for relative, path in _walk(origin.parent, ("__pycache__", *left_out)):
        yield f"{name}/{relative}", path


def _walk(top: Path, left_out: Collection[str]) -> Iterator[tuple[str, Path]]:
    def wanted(name: str) -> bool:
        return not any(
            name.removesuffix(".py") == pattern
            or (pattern.endswith("-") and name.startswith(pattern))
            for pattern in left_out
        )

    for folder, folders, names in os.walk(top):
        folders[:] = sorted(filter(wanted, folders))
        for path in (Path(folder, name) for name in sorted(names) if wanted(name)):
            yield path.relative_to(top).as_posix(), path
