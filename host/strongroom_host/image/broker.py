"""The image of a sealed broker. It is built as an agent's is, from wheels, a lock and a base.

The wheels are packed from this installation, so building needs no network, and a steward who
rebuilds it compares the operator's image with code that the steward installed itself.
"""

import importlib.metadata
import importlib.util
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

import tomli_w
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from strongroom_host.blobs import Blobs
from strongroom_host.image.base import Base
from strongroom_host.image.build import build
from strongroom_host.image.manifest import Manifest
from strongroom_host.jail.walls import Jail
from strongroom_proto import target
from strongroom_proto.errors import Code, StrongroomError

ENTRYPOINT = "sealed_broker:main"  # by which the runtime knows that this is no agent

_ENTRY = b"""from pathlib import Path

from strongroom_host.broker.app import sealed


def main():
    sealed.main(Path(__file__).parent)
"""
THREADS = 256
_LIBRARIES = """
    aiohttp bech32 cachetools cedarpy google-re2 googleapis-common-protos grpcio
    grpcio-health-checking grpcio-reflection h11 jsonschema-rs msgspec packaging
    prometheus-client protobuf pydantic pyelftools pyjwt rpds-py sqlalchemy tomli-w
"""
_PACKAGES = "attestation host manifests proto wire"
# All that opens a state from outside, believes old tables, or runs another program.
_LEFT_OUT = """
    broker/app/cluster_move broker/app/default_base broker/app/initialise broker/app/installation
    broker/app/recovery broker/app/restore broker/app/serve broker/app/upgrade
    broker/store/bucket broker/store/copying broker/store/migrations broker/store/postgresql
    broker/store/schema custody/hsm custody/vault jail launcher steward worker
"""
_INSTALLERS = "INSTALLER", "RECORD", "REQUESTED", "direct_url.json", "uv_cache.json"


def build_broker(
    own_files: Mapping[str, bytes],
    options: Mapping[str, object],
    base: str,
    blobs: Blobs,
    jail: Jail,
) -> Manifest:
    """`options` are the [sealed] table's, and `blobs` holds the base."""
    fitting = [*map(str, target.tags(Base.load(blobs, base).message(base)))]
    wanted = [*_LIBRARIES.split(), *["mcp"] * bool(options["mcp"])]
    wheels = [
        _own_wheel(),
        *(_wheel_of(distribution, fitting) for distribution in _with_dependencies(wanted)),
    ]
    upload, lock = {}, []
    for name, files in wheels:
        upload[target.WHEELS + name] = digest = blobs.put(_zipped(files))
        lock.append("{}=={} --hash=sha256:{digest}\n".format(*name.split("-"), digest=digest))
    limits = {"memory": options["memory"], "edmm": options["edmm"], "threads": THREADS}
    project = {
        "project": {"name": "strongroom-broker", "version": _version()},
        "tool": {"strongroom": {"entrypoint": ENTRYPOINT, **limits}},
    }
    source = {
        "pyproject.toml": tomli_w.dumps(project).encode(),
        "requirements.lock": "".join(sorted(lock)).encode(),
        "sealed_broker.py": _ENTRY,
        **own_files,
    }
    upload |= {path: blobs.put(content) for path, content in source.items()}
    return Manifest(blobs.read(build(upload, base, blobs, jail).digest), blobs.read)


def _version() -> str:
    return importlib.metadata.version("strongroom")


def _own_wheel() -> tuple[str, dict[str, bytes]]:
    """From the packages themselves, so that an editable installation gives the same."""
    files, left_out = {}, {PurePath("strongroom_host", name) for name in _LEFT_OUT.split()}
    for package in _PACKAGES.split():
        spec = importlib.util.find_spec(f"strongroom_{package}")
        top = Path(spec.origin if spec and spec.origin else "").parent
        for path in top.rglob("*"):
            name = path.relative_to(top.parent)
            is_wanted = left_out.isdisjoint([name.with_suffix(""), *name.parents])
            if is_wanted and path.suffix in (".py", ".cedarschema"):
                files[name.as_posix()] = path.read_bytes()
    metadata = f"Metadata-Version: 2.1\nName: strongroom\nVersion: {_version()}\n"
    files[f"strongroom-{_version()}.dist-info/METADATA"] = metadata.encode()
    return f"strongroom-{_version()}-py3-none-any.whl", files


def _with_dependencies(names: list[str]) -> Iterator[importlib.metadata.Distribution]:
    """But not those that the base has."""
    seen, waiting = {*target.SHARED}, [Requirement(name) for name in names]
    while waiting:
        if (name := canonicalize_name((wanted := waiting.pop()).name)) in seen:
            continue
        seen.add(name)
        try:
            yield (distribution := importlib.metadata.distribution(name))
        except importlib.metadata.PackageNotFoundError:
            message = f"The broker's image needs the package {name}, which is not installed."
            raise StrongroomError(
                Code.UNSUPPORTED,
                message,
                f"Install {name} where Strongroom is installed.",
            ) from None
        for needed in map(Requirement, distribution.requires or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                waiting.append(needed)


def _wheel_of(
    distribution: importlib.metadata.Distribution, fitting: list[str]
) -> tuple[str, dict[str, bytes]]:
    """Without what an installer adds, so that pip and uv give the same."""
    files = {
        path.as_posix(): path.read_binary()
        for path in distribution.files or ()
        if path.parts[0] != ".." and path.suffix != ".pyc"
        if not (path.parent.suffix == ".dist-info" and path.name in _INSTALLERS)
    }
    tags = [
        line.removeprefix("Tag: ") for line in (distribution.read_text("WHEEL") or "").split("\n")
    ]
    name = canonicalize_name(distribution.name).replace("-", "_")
    if not files or not (tag := next((tag for tag in fitting if tag in tags), "")):
        message = f"The {name} that is installed here is not from a wheel that fits the base."
        raise StrongroomError(Code.UNSUPPORTED, message, "Install it from its wheel.")
    return f"{name}-{distribution.version}-{tag}.whl", files


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """Not compressed, as zlib's output differs between versions."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return buffer.getvalue()
