"""An image's CycloneDX bill of materials. It has no date or serial number, as it is measured."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from strongroom_host.image.base import Base
from strongroom_host.image.lock import Wheel
from strongroom_host.image.project import Project
from strongroom_manifests.gramine import GLIBC, GRAMINES_GLIBC


def write_sbom(
    project: Project,
    wheels: list[Wheel],
    local: Mapping[str, str],
    base: Base,
    sandbox: list[Wheel],
) -> bytes:
    """`local` maps each package that was given as source to its version."""
    components = [
        _component("wheel", wheel.name, wheel.version, "pypi", wheel.sha256) for wheel in wheels
    ]
    components += [
        _component("sandbox", wheel.name, wheel.version, "pypi", wheel.sha256) for wheel in sandbox
    ]
    components += [_component("source", name, local[name]) for name in sorted(local)]
    for name, version in sorted(base.packages.items()):
        components.append(_component("base", name, version, "" if name == "strongroom" else "pypi"))
    programs = {"python": base.python, "glibc": base.glibc, "gramine": base.gramine}
    components += [
        _component("base", name, version, "generic")
        for name, version in programs.items()
        if version
    ]
    for path, version in sorted(base.libraries.items()):
        component = _component("base", path.rpartition("/")[2], version, version and "generic")
        components.append(component | {"bom-ref": f"base:{path}"})
    # Not every shared library has a known name or version, so each also goes by file and hash.
    for path, sha256 in sorted(base.layer.files.items()):
        if path.startswith(("lib/", f"{GLIBC}/", f"{GRAMINES_GLIBC}/")):
            name = path.removeprefix("lib/").removeprefix(f"{GLIBC}/")
            components.append(_component("base", name, "", "", sha256))
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": _component("agent", project.name, project.version)
            | {"type": "application"}
        },
        "components": components,
    }
    return json.dumps(document, indent=1).encode()


def _component(
    origin: str, name: str, version: str, kind: str = "", sha256: str = ""
) -> dict[str, Any]:
    fields = {
        "type": "library",
        "bom-ref": f"{origin}:{name}",
        "name": name,
        "version": version,
        "purl": kind and f"pkg:{kind}/{name}@{quote(version)}",
        "hashes": sha256 and [{"alg": "SHA-256", "content": sha256}],
    }
    return {key: value for key, value in fields.items() if value}
