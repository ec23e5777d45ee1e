"""Installs an agent's wheels, as if into a virtual environment at `env/`."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from packaging.utils import canonicalize_name

from strongroom_host.blobs import Blobs
from strongroom_host.image.base import Base
from strongroom_host.image.compiling import JailedCompiler
from strongroom_host.image.layer import Layer, Member, pack
from strongroom_host.image.libraries import needs_of, with_first_segment_last
from strongroom_host.image.lock import Wheel
from strongroom_manifests.gramine import MOUNT
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_installed

_CACHE_FORMAT = 3
# Bytecode that nobody compiled from the source, and what only an installer or a compiler uses.
_UNUSED = re.compile(r".*\.pyc|[^/]*\.data/.*")
_DATA = re.compile(r"[^/]*\.data/data/(?P<path>.*(?<!\.pyc))")
_LIBRARY = re.compile(r".*\.so(\.[\d.]+)?")
# Only Python ever opens these, and it can do so in a pack. Native code may open any other file.
_PACKED = re.compile(
    r".*\.(py|pyi|typed|pyx|pxd|pxi|c|cc|cpp|cu|cuh|h|hpp|f|f90|pyf)"
    r"|[^/]*\.dist-info/.*|(tzdata|pytz)/zoneinfo/.*|.*/tests/(?!.*\.so\b).*"
)


@dataclass(frozen=True)
class Installed:
    layer: Layer
    import_path: list[str]  # the folders that .pth files add
    warnings: list[str]


def site_of(base: Base) -> str:
    python = ".".join(base.python.split(".")[:2])
    return "site" if base.format == 1 else f"env/lib/python{python}/site-packages"


def install(
    wheels: list[Wheel], loose: list[str], base_digest: str, compiler: JailedCompiler
) -> Installed:
    blobs, loose = compiler.blobs, [canonicalize_name(name) for name in loose]
    if unknown := set(loose) - {wheel.name for wheel in wheels}:
        message = f"`unpacked` names {quoted(min(unknown))}, which is not a dependency."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "Add it to `dependencies`, or remove it from `unpacked`.",
        )

    whole, owners, needs = Layer(), dict[str, str](), dict[str, list[str]]()
    with ThreadPoolExecutor(4) as pool:
        unpacked = pool.map(
            lambda wheel: _unpack(wheel, wheel.name in loose, base_digest, compiler), wheels
        )
        for wheel, (layer, libraries) in zip(wheels, unpacked, strict=True):
            for path in layer.files.keys() | layer.packed.keys():
                if path in owners and _content(path, whole, blobs) != _content(path, layer, blobs):
                    message = f"{owners[path]} and {wheel.name} both install {quoted(path)}."
                    raise StrongroomError(
                        Code.INVALID_ARGUMENT, message, "Depend on only one of them."
                    )
                owners[path] = wheel.name
            whole |= layer
            needs[wheel.name] = libraries
    check_installed(owners)
    import_path, warnings = _path_files(whole, compiler.base, blobs)
    return Installed(whole, import_path, _missing(needs, whole | compiler.base.layer) + warnings)


def _unpack(
    wheel: Wheel, loose: bool, base_digest: str, compiler: JailedCompiler
) -> tuple[Layer, list[str]]:
    """Its files, and the shared libraries that they need. This is done once for each base."""
    blobs, site, needs = compiler.blobs, site_of(compiler.base), set[str]()
    first_format = compiler.base.format == 1

    def placed(members: Iterable[Member]) -> Iterator[Member]:
        for member in members:
            if not first_format and (data := _DATA.fullmatch(member.path)):
                yield replace(member, path=f"../../../{data['path']}", bytecode=b"")
            elif not _UNUSED.fullmatch(member.path):
                needs.update(needs_of(member.content))
                if not first_format and _LIBRARY.fullmatch(member.path):
                    member = replace(member, content=with_first_segment_last(member.content))
                yield member

    def wanted(path: str) -> bool:
        return path.endswith(".py") if first_format else bool(_PACKED.fullmatch(path))

    recipe = json.dumps([_CACHE_FORMAT, base_digest, wheel.name, wheel.sha256, loose])
    key = hashlib.sha256(recipe.encode()).hexdigest()
    if not (digest := blobs.recall(key)):
        with blobs.path(wheel.sha256).open("rb") as archive:
            members = placed(compiler.run(archive, wheel.filename, f"{MOUNT}/{site}"))
            layer = pack(members, site, f"wheel-{wheel.name}", blobs, loose=loose, wanted=wanted)
        digest = blobs.put(json.dumps(asdict(layer) | {"needs": sorted(needs)}).encode())
        blobs.remember(key, digest)
    stored = json.loads(blobs.read(digest))
    return Layer(stored["files"], stored["packed"]), stored["needs"]


def _missing(needs: dict[str, list[str]], image: Layer) -> list[str]:
    """Warnings and not errors, as many wheels have optional parts, for a GPU or a screen."""
    present = {posixpath.basename(path) for path in image.files}
    warnings = []
    for wheel, libraries in needs.items():
        names = {posixpath.basename(name) for name in libraries if not name.startswith("ld-")}
        if absent := sorted(names - present):
            warnings.append(
                f"{wheel} needs {', '.join(map(quoted, absent[:5]))}, which neither the base nor "
                f"a wheel has, so the parts of {wheel} that use it will fail to load"
            )
    return warnings


def _path_files(layer: Layer, base: Base, blobs: Blobs) -> tuple[list[str], list[str]]:
    """The folders that .pth files name, and warnings of the code in them, which is never run."""
    site, folders, warnings = site_of(base), [], []
    for path in sorted(layer.files):
        if path.endswith(".pth") and posixpath.dirname(path) == site:
            lines = blobs.read(layer.files[path]).decode(errors="replace").splitlines()
            code = {line for line in lines if line.startswith(("import ", "import\t"))}
            named = (line.strip() for line in lines if line not in code and line[:1] != "#")
            folders += [posixpath.normpath(f"{site}/{name}") for name in named if name]
            if code or base.format == 1:
                warnings.append(f"{posixpath.basename(path)}: code in .pth files is not run")
    return [folder for folder in folders if folder.startswith("env/")], warnings


def _content(path: str, layer: Layer, blobs: Blobs) -> bytes:
    if path in layer.files:
        return blobs.read(layer.files[path])
    name, offset, size = layer.packed[path].split("\t")[:3]
    return blobs.read(layer.files[name])[int(offset) :][: int(size)]
