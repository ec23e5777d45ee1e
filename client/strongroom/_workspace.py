"""Where work on this machine keeps its files, and whom it tells what it is doing."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from strongroom_proto.errors import Code, StrongroomError

SIMULATED = "SIMULATED: no hardware protects the data."


@dataclass(frozen=True)
class Workspace:
    """A command's prints and draws progress bars. The SDK's collects the notices in a list."""

    home: Path
    notice: Callable[[str], None]  # takes a line for a person
    working: Callable[[str], AbstractContextManager[object]] = nullcontext  # around a long step

    def notices(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.notice(line)


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        message = "Brokers, workers and building images need Linux."
        hint = "Use `strongroom login` to connect to a broker on a Linux machine."
        raise StrongroomError(Code.UNSUPPORTED, message, hint)
