"""Reading what auditors keep."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path

from strongroom._arguments import wrong_usage
from strongroom._files import read_bytes
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt.documents import Trust
from strongroom_proto.limits import check_at_most

Document = Path | bytes  # a file, or its content


def content_of(document: Document, limit: int) -> bytes:
    if isinstance(document, Path):
        return read_bytes(document, limit)
    check_at_most(len(document), limit, "The document")
    return document


def read_trust(document: Document) -> Trust:
    return Trust.read(content_of(document, 1 << 20))


def open_checkpoint(text: str, key: LogKey) -> Checkpoint:
    return key.open("".join(f"{line.rstrip()}\n" for line in text.strip().split("\n")))


def read_collateral(path: Path) -> dict[str, bytes]:
    """One file, or those in a folder and its folders, but for hidden ones."""
    from strongroom_attestation.dcap.collateral_files import MAX_FILE, MAX_FILES

    if not path.is_dir():
        return {str(path): read_bytes(path, MAX_FILE)}
    files: dict[str, bytes] = {}
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            check_at_most(len(files) + 1, MAX_FILES, f"The number of files in {path}", "")
            if file.is_file():
                files[str(file).encode(errors="replace").decode()] = read_bytes(file, MAX_FILE)
    return files


def lines_in(path: Path) -> Iterator[bytes]:
    from strongroom_attestation.receipt.bundle import lines_of

    with path.open("rb") as file:
        start = file.peek(4).removeprefix(BOM_UTF8)
        if not start.startswith(b"{") or b"\0" in start[:2]:
            message = f"{path} is not a log in UTF-8, as `log export` writes it."
            raise wrong_usage(message, "Export it again.")
        yield from lines_of(file)


def replayed(replay: Replay, lines: Iterable[bytes]) -> Checkpoint:
    for line in lines:
        replay.read(line)
    return replay.finish()
