"""Reads pylock.toml, the standard lock. It says which files to install, and where they are."""

import tomllib
from pathlib import Path
from typing import Any

from strongroom_proto import target
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.agent_pb2 import Base

RELOCK = "Create the lock again with the tool that wrote it, for Linux and the base's Python."

_PREFERRED = "pylock.strongroom.toml", "pylock.toml"


def names_in(folder: Path) -> list[str]:
    """The project's pylock file. If there are several names, nothing says which is meant."""
    found = sorted(path.name for path in folder.glob("pylock*.toml") if target.is_lock(path.name))
    return [name for name in _PREFERRED if name in found][:1] or found


def packages_for(name: str, text: str, base: Base) -> list[dict[str, Any]]:
    """The entries that the standard selects for the base, with the default groups and no extras."""
    from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
    from packaging.pylock import Pylock, PylockSelectError, PylockValidationError

    try:
        document = tomllib.loads(text)
        if document.get("environments") == []:  # PDM writes this to mean any
            del document["environments"]
        lock = Pylock.from_dict(document)
        environment: Any = target.markers(base)
        selected = lock.select(environment=environment, tags=target.tags(base))
        chosen = {id(package) for package, _ in selected}
    except (PylockSelectError, UndefinedComparison, UndefinedEnvironmentName) as error:
        message = f"{name} does not suit the base, which has {target.describe(base)}: {error}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, RELOCK) from None
    except (ValueError, RecursionError, PylockValidationError) as error:
        problem = str(error).partition("\n")[0]
        message = f"{name} cannot be read: {problem}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, RELOCK) from None
    entries = zip(lock.packages, document["packages"], strict=True)
    return [entry for package, entry in entries if id(package) in chosen]
