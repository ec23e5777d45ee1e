"""A base's two builds of glibc.

Gramine's own build jumps into the LibOS for every system call, which is some twenty times cheaper
than a trap, but crashes anywhere else. So a base has the system's in `glibc/`, for builds and the
`process` backend, and Gramine's beside it, which the manifest mounts at that same path.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

from strongroom_proto.errors import Code, StrongroomError

LIBRARIES = frozenset(
    {"libanl.so.1", "libc.so.6", "libdl.so.2", "libm.so.6", "libmvec.so.1", "libnsl.so.1"}
    | {"libpthread.so.0", "libresolv.so.2", "librt.so.1", "libutil.so.1"}
)

_LOCALES = [Path("/usr/lib/locale", name) for name in ("C.utf8", "C.UTF-8")]
_JUMP_TO_GRAMINE = bytes.fromhex("65ff242518000000")  # jmp *%gs:24, in gramine_entry_api.h


def version(libc: bytes) -> str:
    if not (match := re.search(rb"GNU C Library [^\n]* version (\d+\.\d+)", libc)):
        message = "This Python is not built on glibc, which Gramine and Linux wheels need."
        raise StrongroomError(
            Code.UNSUPPORTED, message, "Use a Python that is built on glibc, such as Debian's."
        )
    return match[1].decode()


def oldest(versions: Iterable[str]) -> str:
    return min(versions, key=lambda text: tuple(map(int, text.split("."))))


def runs_only_in_gramine(binary: bytes) -> bool:
    return _JUMP_TO_GRAMINE in binary


def require_new_enough(gramines: Path, binaries: Iterable[Path]) -> None:
    """The system's libraries may have been built for a later glibc than Gramine has."""
    provided = {
        name
        for library in LIBRARIES
        if (gramines / library).exists()
        for name in _versions(gramines / library, ".gnu.version_d")
    }
    for binary in binaries:
        needed = {name for name in _versions(binary, ".gnu.version_r") if name.startswith("GLIBC_")}
        if missing := needed - provided:
            raise StrongroomError(
                Code.UNSUPPORTED,
                f"{binary} needs {max(missing)}, which Gramine's glibc does not have.",
                "Make the base on a system that Gramine has packages for, such as Debian 12.",
            )


def locale_files() -> Iterator[tuple[str, bytes]]:
    """C.UTF-8, which glibc does not have built in."""
    for folder in [folder for folder in _LOCALES if folder.is_dir()][:1]:
        for path in sorted(folder.rglob("LC_*")) + sorted(folder.rglob("SYS_*")):
            if path.is_file():
                yield f"locale/C.UTF-8/{path.relative_to(folder)}", path.read_bytes()


def _versions(binary: Path, section_name: str) -> set[str]:
    with binary.open("rb") as file:
        section = ELFFile(file).get_section_by_name(section_name)
        versions = section.iter_versions() if section else ()  # type: ignore[attr-defined]
        return {entry.name for _, entries in versions for entry in entries}
