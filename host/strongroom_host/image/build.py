"""Builds an image: a function of the uploaded files and the base, and of nothing else."""

import json
import logging
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import tomli_w

from strongroom_attestation.measurement import measure
from strongroom_host.blobs import Blobs
from strongroom_host.image import sandbox, wheels
from strongroom_host.image.base import Base
from strongroom_host.image.built import Image, packages_in
from strongroom_host.image.compiling import JailedCompiler, zipped
from strongroom_host.image.layer import INDEX, Layer
from strongroom_host.image.lock import check_wheels
from strongroom_host.image.manifest import DESCRIPTION, SBOM
from strongroom_host.image.packages import install_metadata, read_packages
from strongroom_host.image.project import Limits
from strongroom_host.image.sbom import write_sbom
from strongroom_host.image.secret_scan import refuse_secrets
from strongroom_host.image.upload import check_source
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_manifests import gramine
from strongroom_manifests.gramine import APP
from strongroom_manifests.memory import sizes
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.target import SANDBOX, WHEELS, is_lock
from strongroom_proto.text import decode

log = logging.getLogger("strongroom.build")

MAX_WARNINGS = 100

# As POSIX has it, like "JST-9" or "CET-1CEST,M3.5.0,M10.5.0/3".
_TIME_ZONE_RULE = re.compile(r"([A-Za-z]{3,}|<[\w+-]{3,}>)[+-]?\d[\w<>:,./+-]*")


@dataclass
class LocalBuilder:
    """A `built.Builder` on this machine."""

    blobs: Blobs
    jail_kind: JailKind

    @cached_property
    def _jail(self) -> Jail:
        """Looked at when first needed: a broker without a worker may never build."""
        return Jail.prepare(self.jail_kind)

    def name_of(self, files: Mapping[str, Path]) -> str:
        return check_source(files).name

    def refuse_secrets(self, files: Mapping[str, Path]) -> None:
        refuse_secrets(files)

    def build(self, upload: Mapping[str, str], base: str) -> Image:
        return build(upload, base, self.blobs, self._jail)


def build(
    upload: Mapping[str, str],
    base_digest: str,
    blobs: Blobs,
    jail: Jail,
    notice: Callable[[str], None] = log.info,
) -> Image:
    """`upload` maps the agent's paths to digests in `blobs`, which also holds the base."""
    project = check_source({path: blobs.path(digest) for path, digest in upload.items()})
    settings, base = project.settings, Base.load(blobs, base_digest)
    _check_time_zone(settings.env.get("TZ", "UTC"), base)
    compiler = JailedCompiler(jail, base, blobs)
    source = {path: digest for path, digest in upload.items() if not path.startswith(WHEELS)}
    given = {path.removeprefix(WHEELS): upload[path] for path in upload.keys() - source.keys()}

    packages = read_packages(source, base, blobs)
    own_package, *local_packages = packages
    project = replace(
        project,
        version=own_package.metadata.version,
        dependencies=own_package.metadata.dependencies,
    )
    local = {package.name: package.metadata.version for package in local_packages}
    lock = "\n".join(decode(blobs.read(source[name]), name) for name in source if is_lock(name))
    apart = {name for name in given if settings.sandbox and name.startswith(SANDBOX)}
    locked = {name: given[name] for name in given.keys() - apart}
    chosen = check_wheels(locked, lock, project, set(local), base.message(base_digest))
    pinned = []
    if settings.sandbox:
        pinned = sandbox.check_wheels(
            {name.removeprefix(SANDBOX): given[name] for name in apart}, base
        )
    site = wheels.install(chosen, settings.unpacked, base_digest, compiler)
    metadata, warnings = install_metadata(packages, {wheel.name for wheel in chosen}, base, blobs)

    import_path = [
        f"{APP}/{top}{layout}".rstrip("/")
        for top in (package.top for package in packages)
        for layout in ("src/", "")
        if any(path.startswith(top + layout) for path in source)
    ]
    if chosen or metadata.files:
        import_path += [wheels.site_of(base), *site.import_path]
    description = {
        "format": base.format,
        "base": base_digest,
        "gramine": base.gramine,
        "entrypoint": settings.entrypoint,
        "import_path": import_path,
        "limits": settings.model_dump(include=set(Limits.model_fields)),
        "unpacked": settings.unpacked,
        "wheels": given,
        **({"sandbox": True} if pinned else {}),
    }
    warnings += sandbox.warnings(chosen, lambda: bool(pinned) and _names_executor(source, blobs))
    warnings += site.warnings + _review(source, compiler)
    sbom = write_sbom(project, chosen, local, base, pinned)
    own = {f"{APP}/{path}": digest for path, digest in source.items()}
    own[DESCRIPTION] = blobs.put(json.dumps(description, indent=1, sort_keys=True).encode())
    own[SBOM] = blobs.put(sbom)
    layer = base.layer | site.layer | metadata | Layer(own)
    if pinned:  # last, as it may take minutes
        layer |= sandbox.install(pinned, base_digest, compiler, notice)
    files = layer.files | {INDEX: blobs.put(layer.index(blobs, base.format))}
    manifest = tomli_w.dumps(gramine.manifest(files, settings, base.format)).encode()
    return Image(
        digest=blobs.put(manifest),
        mrenclave=measure(manifest, blobs.read(files[gramine.LOADER]) if base.gramine else None),
        base=base_digest,
        simulation_only=not base.gramine,
        project=project,
        sizes=sizes(
            settings.memory, settings.threads, settings.edmm, base.format, settings.sandbox
        ),
        packages=packages_in(sbom),
        warnings=warnings[:MAX_WARNINGS],
    )


def _names_executor(source: Mapping[str, str], blobs: Blobs) -> bool:
    modules = (digest for path, digest in source.items() if path.endswith(".py"))
    return any(b"SandboxExecutor" in blobs.read(digest) for digest in modules)


def _review(source: Mapping[str, str], compiler: JailedCompiler) -> list[str]:
    modules = {
        path: compiler.blobs.read(digest) for path, digest in source.items() if path.endswith(".py")
    }
    members = compiler.run(zipped(modules), "The agent's source", "", "--review")
    warnings = [
        f"{member.path}:{line}: {text}" for member in members for line, text in member.findings
    ]
    for path in sorted(source):
        top = path.removeprefix("src/").removesuffix("/__init__.py").removesuffix(".py")
        if path.endswith(".py") and top in sys.stdlib_module_names:
            warnings.append(f"{path}: it hides the standard module {top}")
        elif path.endswith(".so"):
            warnings.append(f"{path}: native code is measured, but cannot be reviewed as source")
    return warnings


def _check_time_zone(zone: str, base: Base) -> None:
    """glibc would take a name that it does not know for UTC."""
    is_known = f"python/lib/tzdata/zoneinfo/{zone.removeprefix(':')}" in base.layer.packed
    if base.format > 1 and not is_known and not _TIME_ZONE_RULE.fullmatch(zone):
        message = f"env.TZ is {quoted(zone)}, which is not the name of a time zone."
        hint = 'Use an IANA name, like "Europe/London".'
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
