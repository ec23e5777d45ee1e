"""All that is uploaded for an agent: its source, its local dependencies and its locked wheels."""

from collections.abc import Callable
from pathlib import Path

from strongroom._agents import source_files
from strongroom._agents.dependencies import agreement, generated, other_tools, sandbox, wheels
from strongroom._agents.dependencies.declared import unused_in_poetry_table
from strongroom._agents.dependencies.lock import Wanted, find_lock, has_dependencies, tool_locks
from strongroom._agents.dependencies.requirements import requirements_of
from strongroom._agents.source_files import Source
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.target import LOCAL, SANDBOX, WHEELS
from strongroom_proto.v1.agent_pb2 import Base


def gather(folder: Path, base: Callable[[], Base], cache: Path) -> Source:
    folder = folder.parent if folder.name == "pyproject.toml" else folder
    source = source_files.select(folder)
    settings = {path.resolve() for path in (folder / "uv.toml", *requirements_of(folder).files)}
    for path in source.files.values():
        if path.resolve() in settings:
            source_files.refuse_passwords(path)
    if has_dependencies(folder):
        _add_dependencies(source, folder, base(), cache)
        source_files.check_size(source.files)
    else:
        other_tools.refuse_if_only_there(folder)
    for wheel in sandbox.fetch(folder, base(), cache) if sandbox.is_wanted(folder) else ():
        source.files[WHEELS + SANDBOX + wheel.name] = Path(wheel.place)
        source.digests[WHEELS + SANDBOX + wheel.name] = wheel.sha256
    return source


def _add_dependencies(source: Source, folder: Path, base: Base, cache: Path) -> None:
    lock = find_lock(folder, base)
    if lock.written_now:
        source.notes.append(f"Locked the dependencies in {generated.NAME}. Commit it.")
    if lock.name in tool_locks(folder) and generated.NAME in source.files:
        del source.files[generated.NAME]
        source.notes.append(
            f"{generated.NAME} is not used when the project has {lock.name}. Delete it."
        )
    source.files[lock.name] = lock.folder / lock.name
    source_files.refuse_passwords(source.files[lock.name])

    folders = lock.declared.folders if lock.declared else {}
    fetched = wheels.fetch_all(lock, base, cache)
    wanted = [file for file in fetched if file.release[0] not in folders]
    wanted += [Wanted(name, "", str((folder / path).resolve())) for name, path in folders.items()]
    installed = dict(file.release for file in wanted)
    agreement.require_fresh(lock, wanted, base)
    agreement.require_agreement(folder, lock, installed)
    source.notes += other_tools.compare(folder, installed)
    if unused := lock.declared and set(unused_in_poetry_table(folder)) - installed.keys():
        source.notes.append(
            "As with Poetry, these are not installed, because [project] dependencies does not "
            f"list them: {', '.join(sorted(unused))}."
        )

    for file in wanted:
        if file.sha256:
            source.files[WHEELS + file.name] = Path(file.place)
            source.digests[WHEELS + file.name] = file.sha256
        elif (local := lock.folder / file.place).resolve() != folder.resolve():
            if not (local / "pyproject.toml").is_file():
                message = f"The local dependency {file.place} is missing, or has no pyproject.toml."
                raise StrongroomError(Code.INVALID_ARGUMENT, message)
            own = source_files.select(local)
            source.files |= {f"{LOCAL}{file.name}/{name}": path for name, path in own.files.items()}
            source.secrets += [f"{file.place}/{name}" for name in own.secrets]
            source.ignored += [f"{file.place}/{name}" for name in own.ignored]
