"""Building an image on this machine, to see that its source gives its measurement."""

from strongroom._broker.connection import Connection
from strongroom._images import manifests
from strongroom._workspace import Workspace, require_linux
from strongroom_host.blobs import is_digest
from strongroom_host.image import diff
from strongroom_host.image.build import build
from strongroom_host.image.built import Image
from strongroom_host.image.manifest import Manifest
from strongroom_host.image.store import Store
from strongroom_host.jail import walls
from strongroom_proto.errors import Code, StrongroomError

_REBUILT = "rebuilt"  # a folder of empty files, named by measurement


def require_rebuilt(broker: Connection, measurement: str, workspace: Workspace) -> None:
    """Builds the broker's image from its own source, unless this machine has done so before."""
    if is_digest(measurement) and (workspace.home / _REBUILT / measurement).exists():
        return
    download = manifests.downloader(broker)
    version, claimed = manifests.measured_image(broker, f"@{measurement}", download)
    agent = f"{version.name}@{measurement}"
    workspace.notice(f"Rebuilding {agent}, which {version.author} uploaded.")
    try:
        store, jail = local_store(workspace), chosen_jail(None, workspace)
        with workspace.working("Getting the base"):
            base = store.take_base(claimed.description["base"], download)
        built = build_here(store, store_source(store, claimed), base, jail, workspace)
        require_measurement(built, measurement, claimed, workspace)
    except StrongroomError as error:
        if error.code == Code.MEASUREMENT_MISMATCH:
            message = f"The broker's image of {agent} is not what its source builds."
            hint = "Do not grant anything to that measurement, and tell the stewards."
        else:
            message = f"{agent} must be rebuilt on this machine first. {error.message}"
            hint = f"Run `strongroom image verify {agent}`, which has more options."
        raise StrongroomError(error.code, message, hint) from None


def local_store(workspace: Workspace) -> Store:
    require_linux()
    return Store(workspace.home / "images")


def chosen_jail(wanted: str | None, workspace: Workspace) -> walls.JailKind:
    """The one that was asked for, or else the best that works. Never `none` unless asked for."""
    kind = walls.JailKind(wanted) if wanted else walls.best_kind()
    if not wanted and kind == walls.JailKind.NONE:
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"No jail works here. For bubblewrap, {walls.bubblewrap_problem()}. "
            f"For Landlock, {walls.landlock_problem()}.",
            "Install bubblewrap and allow user namespaces. Or give --jail none, if you trust the "
            "code with all of this user's files.",
        )
    walls.check(kind)
    if not wanted and kind.weaknesses:
        workspace.notice(f"Bubblewrap does not work here, so this uses --jail {kind}.")
    workspace.notices(f"  Weaker here: {weakness}." for weakness in kind.weaknesses)
    return kind


def store_source(store: Store, image: Manifest) -> dict[str, str]:
    """Copies the files that were uploaded for that image."""
    return {path: store.blobs.put(image.read(sha256)) for path, sha256 in image.upload.items()}


def build_here(
    store: Store, upload: dict[str, str], base: str, jail: walls.JailKind, workspace: Workspace
) -> tuple[Image, Manifest]:
    with workspace.working("Building and measuring"):
        image = build(upload, base, store.blobs, walls.Jail.prepare(jail), workspace.notice)
    return image, Manifest(store.blobs.read(image.digest), store.blobs.read)


def require_measurement(
    built: tuple[Image, Manifest], wanted: str, claimed: Manifest | None, workspace: Workspace
) -> None:
    """A match is remembered, so that a later grant need not build it again."""
    image, rebuilt = built
    if image.mrenclave.hex() != wanted:
        if claimed:
            workspace.notice(manifests.in_words(diff.compare(claimed, rebuilt)))
        message = f"The rebuild has the measurement {image.mrenclave.hex()}, not {wanted}."
        raise StrongroomError(
            Code.MEASUREMENT_MISMATCH,
            message,
            "Check that the source, the lock file and the base are the ones that the image was "
            "built from.",
        )
    (folder := workspace.home / _REBUILT).mkdir(mode=0o700, exist_ok=True)
    (folder / wanted).touch()
