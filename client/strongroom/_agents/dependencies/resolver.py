"""Running uv, which resolves dependencies and says where their files are."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from strongroom._agents.dependencies.indexes import DEFAULT, EXPLICIT, EXTRA, Index, indexes_of
from strongroom._agents.dependencies.requirements import Requirements, is_dynamic, pyproject_of
from strongroom_proto import target
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.poetry import Dependency
from strongroom_proto.v1.agent_pb2 import Base

_PIP_VARIABLES = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}
_GLIBCS = (17, 28, *range(31, 41))  # those that uv has a name for
_ITSELF = re.compile(r"(-e|--editable)?[\s=]*(file:)?\./?")


class Unresolved(StrongroomError):
    def __init__(self, said: str, base: Base) -> None:
        """`said` is uv's explanation, which does not know that some pins are the base's."""
        message = f"The dependencies cannot be resolved: {said}."
        hint = "Each dependency needs a wheel for Linux."
        pins = (f"{name}=={base.packages[name]}" for name in target.SHARED)
        if conflicting := " and ".join(pin for pin in pins if pin in said):
            message += (
                f" The pin {conflicting} comes from the base: the runtime has already loaded that "
                "version, so an agent cannot use another."
            )
            hint = "Allow that version, or choose another base with --base."
        elif "Python version" in said:
            message += f" The base has Python {base.python}."
        super().__init__(Code.INVALID_ARGUMENT, message, hint)


def resolve(
    folder: Path,
    listed: Requirements,
    translated: Sequence[Dependency] | None,
    base: Base,
    *arguments: str,
    locked: bool = False,
) -> str:
    """Resolves `listed` together with the project's pyproject.toml, or with its translation."""
    glibc = max(known for known in _GLIBCS if known <= max(17, int(base.glibc.split(".")[1])))
    platform = "--python-platform", f"{base.machine}-manylinux_2_{glibc}"
    options = "--python-version", base.python, *platform, "--no-annotate"
    indexes = indexes_of(folder, locked=locked)
    lines = [f"{index.kind} {index.url}" for index in indexes if index.kind != EXPLICIT]
    # A variable such as UV_DEFAULT_INDEX overrules the option, so that index is also added as an
    # extra one. Otherwise a private package's name could be looked up in a public index first.
    lines += [f"{EXTRA} {index.url}" for index in indexes if index.kind == DEFAULT]
    lines += listed.indexes
    with tempfile.TemporaryDirectory() as scratch:
        (constraints := Path(scratch, "c.txt")).write_text("\n".join(listed.constraints), "utf-8")
        inputs = ["-", "-c", str(constraints)]
        if translated is None:
            lines += listed.lines
            inputs += [] if is_dynamic(pyproject_of(folder)) else ["pyproject.toml"]
        else:
            lines += [line for line in listed.lines if not _ITSELF.fullmatch(line)]
            lines += map(_line, translated)
            (sources := Path(scratch, "pyproject.toml")).write_bytes(_sources(translated, indexes))
            inputs.append(str(sources))
        command = "pip", "compile", *inputs, *arguments, *options
        return run_uv(folder, base, *command, stdin="\n".join(lines))


def _line(dependency: Dependency) -> str:
    if dependency.place:
        return f"{dependency.with_extras} @ {dependency.place.replace(' ', '%20')}"
    return dependency.requirement


def _sources(dependencies: Sequence[Dependency], indexes: list[Index]) -> bytes:
    """A pyproject.toml that ties packages to indexes, which a line of requirements cannot do."""
    named = {index.name.lower(): f"source-{number}" for number, index in enumerate(indexes)}
    sources = {}
    for dependency in dependencies:
        if (name := dependency.index.lower()) in named:
            sources[dependency.name] = {"index": named[name]}
        elif name not in ("", "pypi"):
            message = f"{dependency.name} comes from the source {quoted(dependency.index)}."
            hint = "Define that source under [[tool.poetry.source]] in the agent's pyproject.toml."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    explicit = [
        {"name": named[index.name.lower()], "url": index.url, "explicit": True} for index in indexes
    ]
    document = {
        "project": {"name": "the-agent", "version": "0", "dependencies": [*sources]},
        "tool": {"uv": {"sources": sources, "index": explicit}},
    }
    return tomli_w.dumps(document).encode()


def run_uv(folder: Path, base: Base, *arguments: str, stdin: str = "") -> str:
    from uv import find_uv_bin

    inherited = {
        ours: os.environ[pips] for pips, ours in _PIP_VARIABLES.items() if pips in os.environ
    }
    always = "--no-build", "--no-header", "--no-python-downloads", "--python", sys.executable
    done = subprocess.run(
        [find_uv_bin(), *arguments, *always, "--color", "never", "--no-progress"],
        cwd=folder,
        env=inherited | dict(os.environ),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        said = re.sub("(?m)^warning: .*|[\u00d7\u2500-\u25ff]", "", done.stderr)
        raise Unresolved(" ".join(said.split())[-600:].rstrip(".").removeprefix("error: "), base)
    return done.stdout
