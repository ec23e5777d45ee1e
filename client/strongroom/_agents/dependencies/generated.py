"""The lock that is written for a project that has none."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, replace
from itertools import islice, product
from pathlib import Path

from packaging.utils import canonicalize_name

from strongroom._agents.dependencies.declared import Declared, poetry_dependencies, unlisted
from strongroom._agents.dependencies.requirements import (
    Requirements,
    is_dynamic,
    local_path,
    pyproject_of,
    read,
    table,
)
from strongroom._agents.dependencies.resolver import Unresolved, resolve
from strongroom_proto import target
from strongroom_proto.poetry import Dependency
from strongroom_proto.v1.agent_pb2 import Base

NAME = "requirements.lock"

_HEADER = "# Written by strongroom; commit it. Delete it to upgrade.\n# inputs: "
_LOCAL_LINE = re.compile(r"(?:(?:-e|--editable)[\s=]*|[^@]*@\s*)?((?:[./]|file://)[^\s\[;]*)")
_MAX_ATTEMPTS = 16


def is_ours(text: str) -> bool:
    return "# inputs: " in text


def refresh(folder: Path, listed: Requirements, translated: Declared | None, base: Base) -> bool:
    """Writes the lock if it is missing or out of date, and says whether it did."""
    header, old = f"{_HEADER}{_inputs(folder, listed, translated, base)}\n", read(folder / NAME)
    if old.replace("\r\n", "\n").startswith(header):
        return False
    # A broker looks for hashes only in the lock, so those of included files are gathered in ours.
    text = listed.text if listed.hashed else _resolve(folder, listed, translated, base, old)
    (folder / NAME).write_bytes((header + text).encode())
    return True


def _resolve(
    folder: Path, listed: Requirements, translated: Declared | None, base: Base, old: str
) -> str:
    pins = [f"{name}=={base.packages[name]}" for name in target.SHARED]
    pinned, failures = replace(listed, constraints=listed.constraints + pins), []
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, NAME)
        output.write_text(old, "utf-8")  # uv keeps the versions in it where it can
        for dependencies in _attempts(translated.dependencies) if translated else [None]:
            try:
                resolve(folder, pinned, dependencies, base, "--generate-hashes", "-o", str(output))
                return output.read_text("utf-8")
            except Unresolved as failure:
                failures.append(failure)
    raise failures[0]


def _attempts(dependencies: list[Dependency]) -> Iterator[list[Dependency]]:
    """uv takes no choice of ranges, as in Poetry's "^1 || ^2", so each is tried, the last first."""
    choices = (
        [replace(dependency, ranges=(versions,)) for versions in reversed(dependency.ranges)]
        for dependency in dependencies
    )
    return map(list, islice(product(*choices), _MAX_ATTEMPTS))


def _inputs(folder: Path, listed: Requirements, translated: Declared | None, base: Base) -> str:
    """Changes when the lock may have to."""
    seen: dict[Path, object] = {}

    def visit(project: Path, needed: bool) -> None:
        if project.resolve() in seen or not project.is_dir():
            return
        document = pyproject_of(project)
        if needed and ("project" not in document or is_dynamic(document)):
            raise unlisted(project)
        asked = table(document, "project", "dependencies")
        if needed and not asked and poetry_dependencies(project):
            raise unlisted(project)
        sources = table(document, "tool", "uv", "sources")
        seen[project.resolve()] = asked, sources
        texts = asked if isinstance(asked, list) else ()
        names = {canonicalize_name(re.split(r"[^\w.-]", str(text).strip())[0]) for text in texts}
        for name, source in sources.items() if isinstance(sources, dict) else ():
            if isinstance(path := table(source, "path"), str):
                visit(project / path, canonicalize_name(name) in names)

    if translated:
        seen[folder.resolve()] = [*map(astuple, translated.dependencies)]
    visit(folder, False)
    for match in filter(None, map(_LOCAL_LINE.match, listed.lines)):
        visit(local_path(folder, match[1]), True)
    requirements = listed.lines + [f"-c {line}" for line in listed.constraints]
    sources = (table(pyproject_of(folder), "tool", tool, "source") for tool in ("poetry", "pdm"))
    shared = [base.packages[name] for name in target.SHARED]
    platform = base.python.rpartition(".")[0], base.machine, shared
    inputs = [[*seen.values()], requirements, platform, *filter(None, sources)]
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:16]
