"""Finds the Gramine that is installed on this machine."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from strongroom_proto.errors import Code, StrongroomError

INSTALL = "Install Gramine 1.9 from its own packages: see gramineproject.io."


@dataclass(frozen=True)
class Gramine:
    version: str
    folder: Path  # has libsysdb.so, direct/, sgx/ and runtime/

    @property
    def glibc(self) -> Path | None:
        """Gramine's patched build, whose system calls are much cheaper than trapped ones."""
        folder = self.folder / "runtime/glibc"
        return folder if (folder / "libc.so.6").exists() else None

    def part(self, name: str) -> Path:
        if not (self.folder / name).exists():
            message = f"The Gramine in {self.folder} has no {name}."
            raise StrongroomError(Code.UNSUPPORTED, message, INSTALL)
        return self.folder / name


def find_gramine() -> Gramine | None:
    """Its commands are shell scripts that name the loader, which is all that we run."""
    if not (command := shutil.which("gramine-direct") or shutil.which("gramine-sgx")):
        return None
    script = Path(command).read_text(errors="replace")
    library = re.search(r"""^LIBPAL_PATH=["']?([^"'\n]+)""", script, re.MULTILINE)
    version = re.search(r'echo "Gramine (\S+)', script)
    if not library or not version:
        message = f"{command} is not a Gramine launcher that Strongroom recognises."
        raise StrongroomError(Code.UNSUPPORTED, message, INSTALL)
    return Gramine(version[1], Path(library[1]).parent.parent)
