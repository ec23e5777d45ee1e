"""An image as a folder that Gramine's own tools take.

agent.manifest, agent.manifest.sgx    the same bytes, under the names that Gramine looks for
agent.sig                             the SIGSTRUCT, once signed; outside the measurement
image/                                the files that the manifest lists
wheels/                               what they were installed from, for `image verify`
"""

import tempfile
from pathlib import Path

from strongroom_host.blobs import digest_of
from strongroom_host.image.manifest import NAME, Manifest
from strongroom_manifests.gramine import FILES
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.target import WHEELS

SIGSTRUCT = "agent.sig"


def require_free(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        message = f"{folder} already has files in it."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Choose a new or empty folder.")


def write_folder(image: Manifest, folder: Path) -> None:
    require_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".image-") as scratch:
        draft = Path(scratch, "new")
        for path, sha256 in _places(image).items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(image.read(sha256))
            (draft / path).chmod(0o755)
        for path in image.folders:
            (draft / FILES / path).mkdir(parents=True, exist_ok=True)
        for name in (NAME, f"{NAME}.sgx"):
            (draft / name).write_bytes(image.data)
        draft.rename(folder)


def read_folder(folder: Path) -> Manifest:
    if not (folder / NAME).is_file():
        message = f"{folder} is not an image: it has no {NAME}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "See `strongroom image build`.")

    def fetch(sha256: str) -> bytes:
        return (folder / (listed.get(sha256) or wheels()[sha256])).read_bytes()

    def wheels() -> dict[str, str]:
        return {sha256: path for path, sha256 in _places(image).items()}

    image = Manifest((folder / NAME).read_bytes(), fetch)
    listed = {sha256: f"{FILES}/{path}" for path, sha256 in image.files.items()}
    return image


def check_folder(image: Manifest, folder: Path) -> None:
    """Exactly the listed files are there, as listed."""
    files = (path for path in (folder / FILES).rglob("*") if path.is_symlink() or not path.is_dir())
    found = {file.relative_to(folder / FILES).as_posix(): digest_of(file) for file in files}
    changed = [path for path, _ in sorted(found.items() ^ image.files.items())]
    twin = folder / f"{NAME}.sgx"
    if changed := changed + [twin.name] * (twin.exists() and twin.read_bytes() != image.data):
        message = f"{changed[0]!r} does not match the image's manifest."
        raise StrongroomError(Code.IMAGE_CHANGED, message, "Get a fresh copy of the image.")


def _places(image: Manifest) -> dict[str, str]:
    wheels = {path: digest for path, digest in image.upload.items() if path.startswith(WHEELS)}
    return {f"{FILES}/{path}": digest for path, digest in image.files.items()} | {
        f"wheels/{path.removeprefix(WHEELS)}": digest for path, digest in wheels.items()
    }
