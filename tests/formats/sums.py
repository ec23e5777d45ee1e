"""Shows that no file of a folder has changed, and unpacks those that are archives."""

import hashlib
import tarfile


def digest_of(folder):
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    sums = (
        f"{name} {hashlib.sha256((folder / name).read_bytes()).hexdigest()}\n"
        for name in names
        if (folder / name).is_file()
    )
    return hashlib.sha256("".join(sums).encode()).hexdigest()


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    return folder
