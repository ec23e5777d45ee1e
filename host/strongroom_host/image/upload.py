"""What an agent's upload may hold."""

from collections.abc import Mapping
from pathlib import Path

from strongroom_host.image.project import (
    MAX_PYPROJECT,
    Project,
    read_project,
)
from strongroom_manifests.gramine import APP
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most, check_path, check_upload
from strongroom_proto.target import is_lock

MAX_CODE = 64 << 20  # of the agent's own modules and locks, which are read whole


def check_source(source: Mapping[str, Path]) -> Project:
    """What can be refused before anything is stored."""
    if "pyproject.toml" not in source:
        message = "The agent has no pyproject.toml in its top folder."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Add one, or start a project with `strongroom new`."
        )
    sizes = {path: file.stat().st_size for path, file in source.items()}
    check_upload(sizes)
    code = (path for path in sizes if path.endswith(".py") or is_lock(path))
    check_at_most(sum(sizes[path] for path in code), MAX_CODE, "The code")
    for path in source:
        check_path(f"{APP}/{path}")
        if path.endswith("pyproject.toml"):
            check_at_most(sizes[path], MAX_PYPROJECT, path)
        folder, slash, name = path.rpartition("/")
        if path.endswith((".pyc", ".so")) and (
            path.endswith(".pyc") or f"{folder}{slash}{name.partition('.')[0]}.py" in source
        ):
            message = f"{path} is compiled, and would run in place of source that can be reviewed."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "Delete the file, or list it in .gitignore."
            )
    project = read_project(source["pyproject.toml"].read_bytes())
    module = project.settings.entrypoint.partition(":")[0].replace(".", "/")
    places = {f"{top}{module}{end}" for top in ("", "src/") for end in (".py", "/__init__.py")}
    if places.isdisjoint(source):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"The entrypoint names {module}.py, which is not among the agent's files.",
            "Correct `entrypoint`, or list the file in `include` if .gitignore hides it.",
        )
    return project
