"""Opens a backup and checks it. Until that is done, its members are only bytes to be written."""

import hashlib
import json
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from strongroom_attestation.log import merkle
from strongroom_attestation.receipt.documents import Trust, from_base64, read_document
from strongroom_host.blobs import is_digest, sync
from strongroom_host.broker.operations.backup import PROOF, SNAPSHOT, SUMS
from strongroom_host.broker.operations.pieces import reader_of
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import PIECE, check_path
from strongroom_wire.age import AgeError, NoMatchError, files
from strongroom_wire.age.keys import Identity

_MAX_PROOF = 1 << 20


def unpack(source: IO[bytes], keys: Sequence[Identity], folder: Path, pin: Trust | str) -> str:
    """Returns its fingerprint. With no keys, the source is a tar that `age` has opened.

    `pin` is the broker's public keys, or the fingerprint that this backup must have.
    """
    try:
        if keys:
            source = reader_of(files.open_chunks(source, files.unlock(source, *keys)))
        found = _extract(source, folder)
        while source.read(PIECE):  # only the last chunk shows that none is missing
            pass
    except NoMatchError:
        message = "The backup was not sealed to that identity."
        raise StrongroomError(
            Code.WRONG_KEY,
            message,
            "Give the private key of one of the broker's `backup_recipients` as --identity.",
        ) from None
    except (AgeError, tarfile.TarError) as error:
        hint = "" if keys else "A backup that is still sealed needs --identity."
        raise _refused(str(error), hint) from None

    if not {SNAPSHOT, SUMS, PROOF} <= found.keys():
        raise _refused("it is cut short, or is not a backup")
    fingerprint, _ = found.pop(SUMS), found.pop(PROOF)
    sums = "".join(f"{digest}  {name}\n" for name, digest in found.items())
    if hashlib.sha256(sums.encode()).hexdigest() != fingerprint:
        raise _refused(f"its files are not those that its {SUMS} lists")
    if isinstance(pin, Trust):
        _require_logged(folder / PROOF, fingerprint, pin)
    elif pin != fingerprint:
        raise _refused(
            "it has another fingerprint",
            "Check that the file and the fingerprint are from the same backup.",
        )
    return fingerprint


def _extract(source: IO[bytes], folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    with tarfile.open(fileobj=source, mode="r|", bufsize=64 << 10, encoding="utf-8") as tar:
        for member in tar:
            plain = member.isreg() and not member.issparse()
            if not (content := tar.extractfile(member) if plain else None):
                raise _refused(f"{quoted(member.name)} is not a plain file")
            try:
                found[member.name] = _write(content, folder / check_path(member.name))
            except (StrongroomError, FileExistsError, NotADirectoryError):
                raise _refused(f"no backup has a file at {quoted(member.name)}") from None
    for made, _, _ in os.walk(folder):
        sync(Path(made))
    return found


def _write(content: IO[bytes], path: Path) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode, digest = 0o555 if is_digest(path.name) else 0o600, hashlib.sha256()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        while piece := content.read(PIECE):
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file)
    return digest.hexdigest()


def _require_logged(path: Path, fingerprint: str, trust: Trust) -> None:
    try:
        with path.open("rb") as file:
            shape = {"entry": str, "proof": list, "checkpoint": str}
            given = read_document(file.read(_MAX_PROOF), "backup", shape)
        signed = trust.log_key.open(given["checkpoint"])
        leaf, proof = merkle.leaf_hash(given["entry"].encode()), map(from_base64, given["proof"])
        merkle.verify_inclusion(leaf, signed.size - 1, signed.size, [*proof], signed.root)
    except (StrongroomError, ValueError, TypeError) as error:
        message = (
            f"The backup cannot be verified as coming from the broker in that trust file. {error}"
        )
        raise StrongroomError(Code.PROOF_INVALID, message) from None
    entry = json.loads(given["entry"])
    if (entry["kind"], entry.get("fingerprint")) != ("backup.finished", fingerprint):
        raise _refused("it is not the one that the broker logged")


def _refused(why: str, hint: str = "") -> StrongroomError:
    hint = hint or "Nothing was restored. Use another copy, or another backup."
    return StrongroomError(Code.PROOF_INVALID, f"The backup is refused: {why}.", hint)
