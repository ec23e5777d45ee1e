"""A sealed broker's folder: making it, and the releases in it. Each is an image, as a folder."""

import importlib.util
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.sealing.council import Council
from strongroom_host.blobs import Blobs
from strongroom_host.broker.app.initialise import change_settings, drafted
from strongroom_host.broker.settings import measured
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.settings.measured import Measured
from strongroom_host.broker.settings.sealed import SIMULATION, SealedSettings
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.documents import validate
from strongroom_host.gramine import find_gramine
from strongroom_host.image.base import Base
from strongroom_host.image.broker import build_broker
from strongroom_host.image.capture import capture_base
from strongroom_host.image.folder import read_folder, write_folder
from strongroom_host.image.store import copy_base
from strongroom_host.jail.walls import Jail
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import key_pem, new_key
from strongroom_proto.private import write_private

RELEASES = "releases"
_DESTINATION_CAS = "destination-cas.pem"


@dataclass(frozen=True)
class Made:
    settings: Settings
    first_key: str = field(repr=False)  # private, in PEM


def initialise(
    folder: Path,
    make_base: Callable[[Path], str],
    jail: Jail,
    council: Council,
    *,
    simulation: bool,
    first_identity: str,
    destination_cas: str = "",
    **options: object,
) -> Made:
    """All of it, or none. It has no key of the broker's: those are made in the enclave."""
    key, vendor = new_key(), Simulation.create() if simulation else None
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    sealed = {
        "stewards": sorted(map(str, council.stewards)),
        "threshold": council.threshold,
        "root": (vendor.fingerprint if vendor else INTEL_ROOT).hex(),
        "first_identity": first_identity,
        "first_key": public.decode(),
        "destination_cas": [_DESTINATION_CAS] * bool(destination_cas),
        "mcp": bool(importlib.util.find_spec("mcp")),
    }
    chosen = validate(Settings, options | {"sealed": sealed}, "the options")
    with drafted(folder) as draft:
        if vendor:
            write_private(draft / SIMULATION, vendor.write())
        if destination_cas:
            (draft / _DESTINATION_CAS).write_text(destination_cas)
        (draft / measured.PUBLIC_CAS).write_text(measured.as_pem(measured.machines_cas()))
        with closing(Sqlite(draft / stores.DATABASE)) as database, database.begin() as link:
            schema.create(link.connection)
        document = chosen.model_dump() | {"bases": [make_base(draft / stores.IMAGES)]}
        write_private(draft / NAME, tomli_w.dumps(document).encode())
        _adopt(draft, Settings.load(draft), Blobs(draft / stores.IMAGES), jail)
    return Made(Settings.load(folder), key_pem(key))


def upgrade(folder: Path, jail: Jail) -> Settings:
    """Builds a release from this installation and today's settings, for the next start."""
    settings = Settings.load(folder)
    shared = (
        settings.database and settings.s3 and stores.open_shared(settings.database, settings.s3)
    )
    images, _ = stores.blobs_in(folder, shared[1] if shared else None)
    if settings.follow_upgrades is not False:
        has_gramine = Base.load(images, settings.bases[0]).gramine
        with images.locked():
            base = capture_base(images, find_gramine() if has_gramine else None)
            images.share({base, *Base.load(images, base).layer.files.values()})
            images.pin(base)
        settings = settings.model_copy(update={"bases": [*dict.fromkeys([base, *settings.bases])]})
    _adopt(folder, settings, images, jail)
    return Settings.load(folder)


def to_launch(folder: Path, settings: Settings, images: Blobs, jail: Callable[[], Jail]) -> Path:
    """The release that the settings name. It is built if this machine lacks it."""
    wanted = sealed_in(settings).release
    if not (folder / RELEASES / wanted).is_dir():
        _build(folder, settings, images, jail())
    with_settings, _ = Measured.of(folder, settings)
    image = (
        read_folder(place) if (place := folder / RELEASES / wanted).is_dir() and wanted else None
    )
    if not image or image.read(image.source[measured.NAME]) != with_settings.write():
        message = (
            "The measured settings, or this installation, have changed since the release was built."
        )
        hint = (
            "Undo the change. Or run `strongroom upgrade`, and have each steward approve the new "
            "release."
        )
        raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)
    return place


def sealed_in(settings: Settings) -> SealedSettings:
    if not settings.sealed:
        raise StrongroomError(
            Code.UNSUPPORTED, "This broker is not sealed.", "See docs/concepts/sealed-broker.md."
        )
    return settings.sealed


def _adopt(folder: Path, settings: Settings, images: Blobs, jail: Jail) -> None:
    sealed = sealed_in(settings).model_dump() | {"release": _build(folder, settings, images, jail)}
    change_settings(folder, bases=settings.bases, sealed=sealed)


def _build(folder: Path, settings: Settings, images: Blobs, jail: Jail) -> str:
    (folder / RELEASES).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder / RELEASES, prefix=".building-") as scratch:
        copy_base(settings.bases[0], images.read, blobs := Blobs(Path(scratch), cache=True))
        public, public_cas = Measured.of(folder, settings)
        files = {measured.NAME: public.write(), measured.PUBLIC_CAS: public_cas}
        image = build_broker(files, public.settings["sealed"], settings.bases[0], blobs, jail)
        if not (place := folder / RELEASES / image.mrenclave.hex()).exists():
            write_folder(image, place)
    return place.name
