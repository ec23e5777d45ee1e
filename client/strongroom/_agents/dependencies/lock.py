"""Which of a project's files is its lock, and which files that asks for on a given base."""

import hashlib
import tempfile
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from strongroom._agents.dependencies import generated, pins, pylock, requirements, uv_lock
from strongroom._agents.dependencies.declared import (
    Declared,
    declared_by,
    in_requirements_txt,
    needs_translation,
    poetry_dependencies,
)
from strongroom._agents.dependencies.requirements import (
    file_name_in,
    is_dynamic,
    local_path,
    pyproject_of,
    read,
    requirements_of,
    table,
)
from strongroom._agents.dependencies.resolver import Unresolved, resolve, run_uv
from strongroom_proto import target
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.poetry import Dependency
from strongroom_proto.v1.agent_pb2 import Base


@dataclass(frozen=True)
class Wanted:
    """A wheel, or with no hash a folder of source."""

    name: str  # the wheel's file name, or the package's name
    sha256: str
    place: str  # a URL or a path

    @property
    def release(self) -> tuple[str, str]:
        """The package's name and version. A folder has no version here."""
        if not self.sha256:
            return canonicalize_name(self.name), ""
        name, version, *_ = parse_wheel_filename(self.name)
        return name, str(version)


@dataclass(frozen=True)
class Lock:
    folder: Path
    name: str
    text: str
    declared: Declared | None = None  # unless uv reads the project's dependencies itself
    member: str = ""  # the project's name in a uv.lock, which may be a whole workspace's
    written_now: bool = False

    @property
    def hint(self) -> str:
        if self.name.startswith("pylock."):
            return pylock.RELOCK
        usual = "Lock every package that is needed, with the hashes of all its files."
        return (pins.RELOCK | {uv_lock.NAME: uv_lock.RELOCK}).get(self.name, usual)


def has_dependencies(folder: Path) -> bool:
    document = pyproject_of(folder)
    files = table(document, "tool", "setuptools", "dynamic", "dependencies", "file")
    in_ours = files in (None, "requirements.txt", ["requirements.txt"])
    listed = (folder / requirements.NAME).is_file() or pylock.names_in(folder)
    if is_dynamic(document) and not (in_ours and listed):
        setup = [name for name in ("setup.py", "setup.cfg") if (folder / name).is_file()]
        where = f" in {' or '.join(setup)}" if setup else ""
        message = (
            "The dependencies are `dynamic`, and Strongroom does not run a build backend to find "
            f"them{where}."
        )
        hint = "List the dependencies under [project], or only in requirements.txt."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    own_lock = read(folder / generated.NAME)
    return bool(
        table(document, "project", "dependencies")
        or any(not dependency.optional for dependency in poetry_dependencies(folder))
        or requirements_of(folder).lines
        or pylock.names_in(folder)
        or ("--hash" in own_lock and not generated.is_ours(own_lock))
    )


def tool_locks(folder: Path) -> list[str]:
    """Poetry's, PDM's and the standard lock, of those that the project has."""
    standard = pylock.names_in(folder)
    return [name for name in pins.RELOCK if read(folder / name)] + standard * (len(standard) == 1)


def find_lock(folder: Path, base: Base) -> Lock:
    """The first lock that the project has, or else ours, which is written if need be."""
    markers, listed = target.markers(base), requirements_of(folder)
    declared = declared_by(folder, markers) if needs_translation(folder) else None
    for top in (folder, uv_lock.top_of(folder)):
        if text := read(top / uv_lock.NAME):
            member = uv_lock.require_fresh(top, text, folder, markers)
            return Lock(top, uv_lock.NAME, text, declared, member)
    if listed.hashed and len(listed.files) == 1:
        return Lock(folder, requirements.NAME, listed.text, declared)
    if (text := read(folder / generated.NAME)) and not generated.is_ours(text):
        if listed.hashed:
            message = (
                f"The project has two locks: {generated.NAME}, and the files that "
                "requirements.txt includes."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Delete one of them.")
        return Lock(folder, generated.NAME, text, declared)
    if not listed.hashed:
        for name in tool_locks(folder):
            return Lock(folder, name, read(folder / name), declared or declared_by(folder, markers))
        if names := pylock.names_in(folder):
            message = (
                "The project has several locks, and it is unclear which one is the agent's: "
                f"{', '.join(names)}."
            )
            hint = "Rename the agent's lock to pylock.toml or pylock.strongroom.toml."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    written = generated.refresh(folder, listed, declared, base)
    text = read(folder / generated.NAME)
    return Lock(folder, generated.NAME, text, declared, written_now=written)


def require_satisfied(lock: Lock, asked: list[Dependency], versions: dict[str, str]) -> None:
    """`versions` is what the lock has. A local folder has no version there."""
    for dependency in asked:
        version = versions.get(dependency.name)
        if version is None or (version and not dependency.allows(version)):
            wanted = dependency.name + " || ".join(dependency.ranges)
            has = f"has {version}" if version else "does not have it"
            message = f"{lock.name} is out of date: {wanted} is needed, and the lock {has}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, lock.hint)


def wanted_by(lock: Lock, base: Base) -> list[Wanted]:
    """May ask the index where files are. One whose hash is not in the lock is never chosen."""
    hashes: dict[str, str] = {}
    translated = lock.declared.dependencies if lock.declared else None
    if lock.member:
        options = "--frozen", "--no-default-groups", "--no-emit-project", "--format", "pylock.toml"
        listing = run_uv(lock.folder, base, "export", "--package", lock.member, *options)
        packages = _applying(listing, base)
    elif lock.name in pins.RELOCK:
        packages, hashes = _locate_pins(lock, translated or [], base)
    elif lock.name.startswith("pylock."):
        packages = pylock.packages_for(lock.name, lock.text, base)
    else:
        # Resolved in full, so that a dependency which the lock leaves out is noticed.
        locked = replace(requirements_of(lock.folder), lines=lock.text.splitlines())
        listing = resolve(lock.folder, locked, translated, base, "--format", "pylock.toml")
        packages = _applying(listing, base)
    wanted = [_choose(package, lock, hashes, base) for package in packages]
    for name, version in (file.release for file in wanted if file.sha256):
        target.check_shared(name, version, base, lock.name)
    return wanted


def _applying(listing: str, base: Base) -> list[dict[str, Any]]:
    markers = target.markers(base)
    return [
        package
        for package in tomllib.loads(listing).get("packages", [])
        if "marker" not in package or Marker(package["marker"]).evaluate(markers)
    ]


def _locate_pins(
    lock: Lock, translated: list[Dependency], base: Base
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """uv resolves the project within the lock's versions, which leaves out other groups."""
    asked = translated + in_requirements_txt(lock.folder, target.markers(base))
    pinned = pins.read_pins(lock.name, lock.text, asked, base)
    require_satisfied(lock, asked, pinned.versions)
    exact = {name: f"{name}==={version}" for name, version in pinned.versions.items()}
    listed = requirements_of(lock.folder)
    listed.constraints += exact.values()
    # Any index may supply a pinned version, as the lock's hashes decide what is accepted.
    options = ["--format", "pylock.toml", "--index-strategy", "unsafe-first-match"]
    pdm = table(pyproject_of(lock.folder), "tool", "pdm", "resolution")
    overridden = {*map(canonicalize_name, table(pdm, "overrides") or ())} & exact.keys()
    changes = {"--overrides": [*map(exact.get, overridden)], "--excludes": table(pdm, "excludes")}
    with tempfile.TemporaryDirectory() as scratch:
        for option, lines in changes.items():
            if lines:
                (file := Path(scratch, f"{option[2:]}.txt")).write_text("\n".join(lines), "utf-8")
                options += option, str(file)
        try:
            listing = resolve(lock.folder, listed, translated, base, *options, locked=True)
        except Unresolved as error:
            message = f"{error.message} The exact versions are those in {lock.name}."
            hint = (
                f"Each dependency needs a wheel for Linux. If the lock is out of date: {lock.hint}"
            )
            raise StrongroomError(error.code, message, hint) from None
    packages = _applying(listing, base)
    needed = [Dependency(package["name"]) for package in packages if "directory" not in package]
    require_satisfied(lock, needed, pinned.versions)
    return packages, pinned.hashes


def _choose(package: dict[str, Any], lock: Lock, hashes: dict[str, str], base: Base) -> Wanted:
    """`package` is in the form of pylock.toml. `hashes`, by file name, overrule those in it."""
    name = f"{package['name']} {package.get('version', '')}".strip()
    if path := table(package, "directory", "path"):
        below = package["directory"].get("subdirectory")
        return Wanted(package["name"], "", f"{path}/{below}" if below else path)
    ranks = {tag: rank for rank, tag in enumerate(target.tags(base))}
    fitting = []
    for file in (*package.get("wheels", ()), *filter(None, [package.get("archive")])):
        place = file.get("url") or file["path"]
        filename = file.get("name") or file_name_in(place)
        try:
            known = [ranks[tag] for tag in parse_wheel_filename(filename)[3] if tag in ranks]
        except InvalidWheelFilename:
            continue
        if known:
            sha256 = hashes.get(filename) or table(file, "hashes", "sha256")
            fitting.append((min(known), filename, sha256, place))
    if not fitting:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"{name} has no wheel for {target.describe(base)}.",
            "Strongroom installs only wheels, and never runs a package's build code. Choose "
            "another version, or build a wheel and depend on that file.",
        )
    for _, filename, sha256, place in sorted(fitting, key=lambda choice: choice[:2]):
        if not sha256 and (local := local_path(lock.folder, place)).is_file():
            sha256 = hashlib.sha256(local.read_bytes()).hexdigest()
        if sha256 and sha256 in lock.text:
            return Wanted(filename, sha256, place)
    message = f"No Linux wheel of {name} has a SHA-256 hash that is in {lock.name}."
    raise StrongroomError(Code.INVALID_ARGUMENT, message, lock.hint)
