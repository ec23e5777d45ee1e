"""Changes to particular libraries, each made when the library is first imported."""

import os
from functools import partial
from typing import Any

from strongroom_enclave.importing import when_imported
from strongroom_enclave.index import Index
from strongroom_enclave.system.files import TMP
from strongroom_enclave.system.replacing import replace

_OFFICE = "application/vnd.openxmlformats-officedocument"
# Common report formats that Python would otherwise look up in the system's /etc/mime.types.
_MEDIA_TYPES = {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".xlsm": "application/vnd.ms-excel.sheet.macroEnabled.12",
    ".odp": "application/vnd.oasis.opendocument.presentation",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".7z": "application/x-7z-compressed",
    ".epub": "application/epub+zip",
    ".ics": "text/calendar",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".rtf": "application/rtf",
    ".webp": "image/webp",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


def install(index: Index) -> None:
    when_imported("socket", "strongroom_enclave.sockets")
    when_imported("ssl", "strongroom_enclave.tls")
    when_imported("mmap", "strongroom_enclave.system.maps")
    when_imported("multiprocessing", "strongroom_enclave.system.semaphores")
    when_imported("filecmp", _compare_contents)
    when_imported("mimetypes", _add_media_types)
    when_imported("ctypes.util", partial(_find_libraries_in, index))
    when_imported("_sqlite3", partial(_adapt_sqlite, index))
    when_imported("joblib.parallel", _run_jobs_in_threads)


def _compare_contents(filecmp: Any) -> None:
    """filecmp treats files of equal size and time as equal, but all image files have one time."""
    filecmp._sig = lambda found: (filecmp.stat.S_IFMT(found.st_mode), found.st_size, object())


def _add_media_types(mimetypes: Any) -> None:
    mimetypes.knownfiles = []  # some jails expose the host's mime.types
    mimetypes._types_map_default.update(_MEDIA_TYPES)


def _find_libraries_in(index: Index, util: Any) -> None:
    """Searches the image. The original `find_library` would run `ldconfig` or a compiler."""
    names = index.names_in(f"{index.root}/glibc") + index.names_in(f"{index.root}/lib")

    def find_library(name: str) -> str | None:
        return next((found for found in names if found.startswith(f"lib{name}.so")), None)

    util.find_library = find_library


def _adapt_sqlite(index: Index, sqlite: Any) -> None:
    """In WAL mode SQLite writes a file beside the database and shares a map of it.

    Neither works for a database in the image.
    """
    system_connect = sqlite.connect

    def connect(database: Any, *arguments: Any, uri: bool = False, **options: Any) -> Any:
        name, query = os.fsdecode(database), ""
        if uri and name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            name, query = unquote(urlsplit(name).path), urlsplit(name).query
        if name not in ("", ":memory:") and "mode=memory" not in query and "vfs=" not in query:
            database, uri = _sqlite_uri(index, os.path.abspath(name), query), True
        return system_connect(database, *arguments, uri=uri, **options)

    replace(sqlite, connect=connect)


def _sqlite_uri(index: Index, path: str, query: str) -> str:
    if f"{path}-wal" in index.files:  # the WAL has rows that are not in the database file yet
        import shutil
        import tempfile

        folder = tempfile.mkdtemp(dir=TMP)
        shutil.copy(f"{path}-wal", folder)
        path, query = shutil.copy(path, folder), "mode=ro"
    elif path in index.files:
        os.close(index.open(path))
        query += "&immutable=1"
    escaped = path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")
    return f"file:{escaped}?{query}&vfs=unix-excl"  # unix-excl keeps the WAL index in the heap


def _run_jobs_in_threads(joblib: Any) -> None:
    class Threads(joblib.ThreadingBackend):  # type: ignore[misc]
        def effective_n_jobs(self, n_jobs: int) -> int:
            return int(min(super().effective_n_jobs(n_jobs), os.cpu_count() or 1))

    joblib.BACKENDS.update(loky=Threads, multiprocessing=Threads)
