"""Finds the shared libraries that ELF files need, by reading them and never by running them."""

import glob
import io
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from strongroom_proto.errors import Code, StrongroomError

_PAGE = 4096
_MOST_SEGMENTS = 64  # whose headers fit in the first page


class Libraries:
    """The closure of DT_NEEDED, searched for much as the dynamic linker does."""

    def __init__(self, program: Path, glibc: Path | None = None) -> None:
        """What is in the folder `glibc` is taken in place of the system's."""
        with program.open("rb") as file:
            elf = ELFFile(file)
            self._machine = elf["e_machine"], elf.elfclass
            linkers = [
                segment.data().rstrip(b"\0").decode() for segment in elf.iter_segments("PT_INTERP")
            ]
        if not linkers:
            message = f"{program} is statically linked, so it cannot load extension modules."
            raise StrongroomError(Code.UNSUPPORTED, message, "Use a dynamically linked Python.")
        self.linker = glibc / Path(linkers[0]).name if glibc else Path(linkers[0])
        self._first = [glibc] if glibc else []
        self.found: dict[str, Path] = {}
        self._folders = [*_dynamic(program)[1], *_system_folders()]
        self.add_needs_of(program)

    def add_needs_of(self, path: Path) -> None:
        names, folders = _dynamic(path)
        for name in names:
            if not self.add(name, folders):
                raise StrongroomError(
                    Code.UNSUPPORTED,
                    f"{path} needs {name}, which is not on this machine.",
                    "Install the package that has it, or use another Python.",
                )

    def add(self, name: str, folders: Iterable[Path] = ()) -> bool:
        name = Path(name).name
        if name in self.found or name == self.linker.name:
            return True
        for folder in (*self._first, *folders, *self._folders):
            if self._fits(folder / name):
                self.found[name] = (folder / name).resolve()
                self.add_needs_of(self.found[name])
                return True
        return False

    def _fits(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                elf = ELFFile(file)
                return (elf["e_machine"], elf.elfclass) == self._machine
        except (OSError, ELFError):
            return False


def stripped(path: Path) -> bytes:
    """Only what gets loaded. Gramine hashes a file whole, and debug sections are most of some."""
    data = bytearray(path.read_bytes())
    elf = ELFFile(io.BytesIO(data))
    if elf.elfclass == 64:
        end = max(segment["p_offset"] + segment["p_filesz"] for segment in elf.iter_segments())
        data[0x28:0x30], data[0x3C:0x40] = bytes(8), bytes(4)  # e_shoff, e_shnum and e_shstrndx
        del data[end:]
    return bytes(data)


def with_first_segment_last(library: bytes) -> bytes:
    """The same library with its first segment at the end of the file, which Gramine loads sooner.

    Gramine hashes a file twice when it is opened, and then whatever is mapped of it, as far as the
    end of the file. The dynamic linker maps the first segment over the library's whole span, and
    then the others on top. From the end of the file, that first map is short. Only offsets change,
    and the loaded bytes do not. Anything unusual is returned as it is.
    """
    try:
        elf = ELFFile(io.BytesIO(_without_sections(library)))
        segments = list(islice(elf.iter_segments(), _MOST_SEGMENTS))
        first, second, *_ = loaded = [
            segment for segment in segments if segment["p_type"] == "PT_LOAD"
        ]
    except Exception:  # pyelftools fails on a damaged file in many ways
        return library
    headers = elf.elfclass, elf["e_phoff"], elf["e_phentsize"], elf["e_phnum"], first["p_offset"]
    if (
        headers != (64, 64, 56, len(segments), 0)
        or any(segment["p_align"] != _PAGE for segment in loaded)
        or any(segment["p_offset"] > len(library) for segment in segments)
    ):
        return library
    # Sections point into the first segment, so then it is copied. Otherwise only its page of
    # headers stays in front.
    cut = _PAGE if elf["e_shnum"] else max(_PAGE, second["p_offset"] // _PAGE * _PAGE)
    changed = bytearray(library[:_PAGE] + library[cut:] + bytes(-len(library) % _PAGE))
    if 3 * (len(changed) + first["p_filesz"]) > 4 * len(library):  # three passes in place of four
        return library
    for number, segment in enumerate(segments):
        offset = segment["p_offset"]
        offset += len(changed) if offset < max(cut, first["p_filesz"]) else _PAGE - cut
        struct.pack_into("<Q", changed, 64 + 56 * number + 8, offset)
    return bytes(changed + library[: first["p_filesz"]])


def needs_of(content: bytes) -> list[str]:
    """The libraries that a file names, if it is ELF. It may be hostile, so the work is bounded."""
    if not content.startswith(b"\x7fELF\x02"):
        return []
    try:
        elf = ELFFile(io.BytesIO(_without_sections(content)))
        segment = next(elf.iter_segments("PT_DYNAMIC"))
        tags = islice(segment.iter_tags(), 1000)  # type: ignore[attr-defined]
        return [tag.needed[:255] for tag in tags if hasattr(tag, "needed")]
    except Exception:  # pyelftools fails on a damaged file in many ways
        return []


def _without_sections(content: bytes) -> bytes:
    """With e_shoff cleared, so that pyelftools does not read through a hostile file's sections."""
    return content[:0x28] + bytes(8) + content[0x30:]


def _dynamic(path: Path) -> tuple[list[str], list[Path]]:
    """The names that a file needs, and the folders that it says to look in."""
    names: list[str] = []
    folders: list[Path] = []
    with path.open("rb") as file:
        for segment in ELFFile(file).iter_segments("PT_DYNAMIC"):
            for tag in segment.iter_tags():  # type: ignore[attr-defined]
                names += [tag.needed] if hasattr(tag, "needed") else []
                search = getattr(tag, "runpath", "") or getattr(tag, "rpath", "")
                search = search.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(path.parent))
                folders += [Path(folder) for folder in search.split(":") if folder]
    return names, folders


def _system_folders() -> Iterator[Path]:
    """Where this process found its own libraries, then the linker's configuration."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    yield from dict.fromkeys(
        Path(mapping[mapping.index("/") :]).parent for mapping in maps if "/lib" in mapping
    )
    for configuration in ("/etc/ld.so.conf", *sorted(glob.glob("/etc/ld.so.conf.d/*.conf"))):
        if Path(configuration).is_file():
            lines = Path(configuration).read_text().splitlines()
            yield from (Path(line.strip()) for line in lines if line.startswith("/"))
    yield from map(Path, ("/lib64", "/usr/lib64", "/lib", "/usr/lib"))
