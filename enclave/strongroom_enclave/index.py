"""The measured list of an image's files, and reading those files.

Gramine checks a file's content, but lets the host say which files exist, and fail any read. Without
changing the measurement, a host could hide a blocklist, or hide a module so that
`try: import checks` fails. So only this list says what exists, and a listed file that cannot be
read ends the enclave. Raising an exception would not be safe: an agent that caught it would answer
without the file.

The list is also faster. Gramine hashes every file in a folder when the folder is listed, and each
file slows its start. So libraries' modules are stored together in a few packs.
"""

import errno
import os
from bisect import bisect_left
from posix import open as open_on_host  # the name in `os` is about to be replaced


class Index:
    """All paths here are absolute and normalised."""

    def __init__(self, root: str) -> None:
        self.root = root
        with open(f"{root}/index.tsv", encoding="utf-8", newline="\n") as file:
            lines = (f"{root}/{line[:-1]}".partition("\t") for line in file)
            # For a real file, the value is its size. For a packed file, it is the pack, offset and
            # size of the content, and then the same for the bytecode.
            self.files = {path: place for path, _, place in lines}
        self._sorted = list(self.files)

    def covers(self, path: str) -> bool:
        """Whether the path is inside the image's folder, even if no file is there."""
        return f"{path}/".startswith(f"{self.root}/")

    def is_folder(self, path: str) -> bool:
        return bool(self._between(f"{path}/", f"{path}0"))  # "0" sorts right after "/"

    def is_packed(self, path: str) -> bool:
        return "\t" in self.files[path]

    def files_below(self, folder: str) -> list[str]:
        return [self._sorted[at] for at in self._between(f"{folder}/", f"{folder}0")]

    def names_in(self, folder: str) -> list[str]:
        start = len(folder) + 1
        return sorted({path[start:].partition("/")[0] for path in self.files_below(folder)})

    def number(self, path: str) -> int:
        """A unique number for a file or folder, used as its inode."""
        first = path if path in self.files else f"{path}/"
        return bisect_left(self._sorted, first) << 10 | path.count("/")

    def size(self, path: str) -> int:
        return int(self.files[path].split("\t")[2] if self.is_packed(path) else self.files[path])

    def read(self, path: str, *, bytecode: bool = False) -> bytes:
        """With `bytecode`, returns empty bytes for a file that is not packed."""
        if self.is_packed(path):
            pack, offset, size = self.files[path].split("\t")[3 * bytecode :][:3]
            return self._read(f"{self.root}/{pack}", int(offset), int(size)) if int(size) else b""
        return b"" if bytecode else self._read(path, 0, self.size(path))

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        """A descriptor for a real file or folder of the image."""
        try:
            return open_on_host(path, flags)
        except OSError as error:
            if error.errno == errno.EMFILE:
                # Raises if descriptors really ran out; the host cannot fake this.
                os.close(os.dup(0))
            os._exit(1)

    def _read(self, path: str, offset: int, size: int) -> bytes:
        descriptor = self.open(path)
        try:
            if len(data := os.pread(descriptor, size, offset)) == size:
                return data
        except OSError:
            pass
        finally:
            os.close(descriptor)
        os._exit(1)

    def _between(self, first: str, end: str) -> range:
        return range(bisect_left(self._sorted, first), bisect_left(self._sorted, end))
