"""Running compiler.py, and reading what it prints without trusting it."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from strongroom_host.blobs import Blobs
from strongroom_host.image import compiler, glibc
from strongroom_host.image.base import Base
from strongroom_host.image.layer import INDEX, Layer, Member
from strongroom_host.image.project import Limits
from strongroom_host.jail.cell import Cell
from strongroom_host.jail.walls import Jail, Program
from strongroom_manifests.gramine import FIXED_ENV, MOUNT, python
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_path

_LIMITS = Limits.model_validate({"memory": "4GiB", "timeout": "10m"})
_SCRIPT = Path(compiler.__file__).read_text()


@dataclass(frozen=True)
class JailedCompiler:
    jail: Jail
    base: Base
    blobs: Blobs

    def __post_init__(self) -> None:
        libc = self.base.layer.files.get("lib/libc.so.6")  # where only format 1 has it
        if libc and glibc.runs_only_in_gramine(self.blobs.read(libc)):
            raise StrongroomError(
                Code.UNSUPPORTED,
                "This base has only Gramine's glibc, which cannot run outside Gramine, so nothing "
                "can be built on it.",
                "Restart the broker, which then makes a new base. If this one was chosen, leave "
                "out --base, or first run `strongroom base follow` on the broker's machine.",
            )

    def run(self, archive: IO[bytes], name: str, *arguments: str) -> Iterator[Member]:
        return self.run_script(_SCRIPT, archive, name, arguments, _LIMITS, Layer())

    def run_script(
        self,
        script: str,
        archive: IO[bytes],
        name: str,
        arguments: Sequence[str],
        limits: Limits,
        beside: Layer,
    ) -> Iterator[Member]:
        """The script prints as compiler.py does. It sees the base, and the files `beside` it."""
        layer = self.base.layer | beside
        start = "from strongroom_enclave.image import Image; Image()\n"
        with self.blobs.staging() as folder:
            self.blobs.lay_out(layer.files, folder)
            (folder / INDEX).write_bytes(layer.index(self.blobs, self.base.format))
            argv = [*python(self.base.format), "-c", start + script]
            # The prefix goes into the bytecode, so it must not become this machine's folder.
            program = Program(argv, FIXED_ENV, {MOUNT: folder}, verbatim=arguments)
            try:
                cell = Cell(self.jail, program, limits)
            except OSError as error:
                raise _stopped(name, str(error)) from None
            with cell:
                with suppress(ProcessLookupError, FileNotFoundError):  # reading will tell why
                    cell.confine()  # before it has any input
                with suppress(BrokenPipeError), cell.stdin:
                    shutil.copyfileobj(archive, cell.stdin)
                yield from _members(cell.stdout, name, cell)


def compile_here(files: Mapping[str, bytes], prefix: str) -> Iterator[Member]:
    """For this interpreter's own files. Bytecode varies with a process's past, so use a new one."""
    argv = [sys.executable, "-I", "-S", "-B", "-c", _SCRIPT, prefix]
    done = subprocess.run(argv, input=zipped(files).read(), stdout=subprocess.PIPE, check=True)
    return _members(io.BytesIO(done.stdout), "the standard library", None)


def zipped(files: Mapping[str, bytes]) -> IO[bytes]:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])  # with a fixed date
    buffer.seek(0)
    return buffer


def _members(output: IO[bytes], name: str, cell: Cell | None) -> Iterator[Member]:
    room = 2 * compiler.MAX_UNPACKED
    for _ in range(compiler.MAX_FILES + 1):
        if not (line := output.readline(1 << 20)).endswith(b"\n"):
            break
        match json.loads(line):
            case {"done": True}:
                return
            case {"error": str(problem)}:
                raise StrongroomError(
                    Code.INVALID_ARGUMENT, f"{name} cannot be unpacked: {problem}."
                )
            case {"path": str(path), "findings": findings, "sizes": [int(size), int(code_size)]}:
                room -= size + code_size
                if room < 0 or not all(
                    0 <= length <= compiler.MAX_FILE for length in (size, code_size)
                ):
                    break
                notes = [(int(number), str(text)[:300]) for number, text in findings]
                yield Member(check_path(path), output.read(size), output.read(code_size), notes)
    raise _stopped(name, cell.launch_errors() if cell else "")


def _stopped(name: str, errors: str) -> StrongroomError:
    said = f": {errors.splitlines()[-1]}" if errors else ""
    message = f"The base's interpreter stopped while unpacking {name}{said}."
    return StrongroomError(Code.UNSUPPORTED, message, "See `strongroom doctor`.")
