"""An audit bundle: a zip of the whole log, the receipts of a period, and the images they cite."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import IO

from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.fold import ends_a_receipt
from strongroom_attestation.log.replay import MAX_LINE, Entry, Replay
from strongroom_attestation.mandate import Mandate
from strongroom_attestation.receipt import mandates
from strongroom_attestation.receipt.beyond import measure_image
from strongroom_attestation.receipt.documents import MAX_RECEIPT, Trust, invalid, read_document
from strongroom_attestation.receipt.lineage import link, relatives
from strongroom_attestation.receipt.logged import Logged
from strongroom_attestation.receipt.sealed import SealedBroker
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_BUNDLED_FILE, check_at_most

PERIOD, LOG, RECEIPTS, IMAGES = "bundle.json", "log.jsonl", "receipts/", "images/"


@dataclass
class Period:
    """Which receipts begin in it, found by reading the log."""

    start: datetime
    end: datetime
    ended: list[str] = field(default_factory=list)
    unfinished: set[str] = field(default_factory=set)
    images: dict[str, str] = field(default_factory=dict)  # a manifest's SHA-256 to its measurement
    _image_of: dict[str, tuple[str, str]] = field(default_factory=dict)  # by unfinished run
    _released_to: set[str] = field(default_factory=set)  # images

    def read(self, entry: Entry | None) -> None:
        if entry and entry["kind"] == "agent.deleted" and entry["image"] not in self._released_to:
            self.images.pop(entry["image"], None)  # none of its runs had a task or a key
        if not entry or not (receipt := entry.get("receipt")):
            return
        begins = entry["after"] is None
        if begins and self.start <= datetime.fromisoformat(entry["time"]) < self.end:
            self.unfinished.add(receipt)
            if "image" in entry:
                self.images[entry["image"]] = entry["mrenclave"]
                self._image_of[receipt] = entry["image"], entry["mrenclave"]
        if entry["kind"] == "run.released" and receipt in self._image_of:
            image, mrenclave = self._image_of[receipt]
            self.images[image] = mrenclave
            self._released_to.add(image)
        if receipt in self.unfinished and ends_a_receipt(entry["kind"]):
            self.unfinished.remove(receipt)
            self._image_of.pop(receipt, None)
            self.ended.append(receipt)


@dataclass(frozen=True)
class VerifiedBundle:
    period: Period
    checkpoint: Checkpoint
    last_time: str  # of the log's last entry, which bounds what it can vouch for
    simulated: bool
    not_reopened: int
    sealed: list[SealedBroker]  # each that gave out receipts. Empty unless all are sealed
    releases: list[str]  # each that the log says was unlocked
    restores: list[str]  # the time of each that the log has


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    while line := file.readline(MAX_LINE):
        yield line


def verify_bundle(file: IO[bytes], trust: Trust, kept: Sequence[Checkpoint]) -> VerifiedBundle:
    try:
        with zipfile.ZipFile(file) as archive:
            return _verify(archive, trust, kept)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        message = f"The bundle is not a complete, ordinary zip file: {error}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Get a complete copy of the file."
        ) from None


def _verify(archive: zipfile.ZipFile, trust: Trust, kept: Sequence[Checkpoint]) -> VerifiedBundle:
    checked = {LOG}

    def image_file(_: str, digest: str) -> bytes:
        return read(IMAGES + digest, MAX_BUNDLED_FILE)

    def read(name: str, limit: int) -> bytes:
        checked.add(name)
        with suppress(KeyError):
            check_at_most(archive.getinfo(name).file_size, limit, "A file in the bundle")
            return archive.read(name)
        return b""

    names = [member.filename for member in archive.infolist() if not member.is_dir()]
    if not {PERIOD, LOG} <= set(names) or len(set(names)) < len(names):
        raise invalid(f"A bundle must have {PERIOD} and {LOG} at its top level, and no file twice.")
    given = read_document(read(PERIOD, 4096), "bundle", {"from": str, "to": str})
    try:
        start = datetime.strptime(given["from"], "%Y-%m-%dT%H:%M:%S%z")
        period = Period(start, datetime.strptime(given["to"], "%Y-%m-%dT%H:%M:%S%z"))
        if period.start >= period.end:
            raise ValueError
    except ValueError:
        raise invalid("The bundle's period cannot be read.") from None

    held, checkpoints, simulated, closed = set(), {*kept}, bool(trust.simulated_root), 0
    linked: dict[str, Logged] = {}
    signed: list[Mandate] = []
    sealed: dict[str, SealedBroker] = {}  # by measurement
    all_are_sealed = True
    for name in (name for name in names if name.startswith(RECEIPTS)):
        try:
            found = verify_receipt(read(name, MAX_RECEIPT), trust)
        except StrongroomError as error:
            raise StrongroomError(error.code, f"{name}: {error.message}", error.hint) from None
        if name != f"{RECEIPTS}{found.logged.id}.json":
            raise invalid(f"{name} is the receipt of {found.logged.id}.")
        if found.logged.withheld:
            raise invalid(f"{name} withholds a policy, which an auditor's copy never does.")
        held.add(found.logged.id)
        signed += [claim for claim in mandates.claims(found.logged) if claim not in signed]
        checkpoints.add(found.logged.checkpoint)
        closed += len(found.not_reopened)
        all_are_sealed &= bool(found.sealed)
        if found.sealed:
            sealed[found.sealed.measurement] = found.sealed
        if relatives(found.logged) or found.logged.find("outputs.written"):
            linked[found.logged.id] = replace(found.logged, cited={}, sealed=None)
    for logged in linked.values():
        for other in relatives(logged) & held:
            if other not in linked:
                raise invalid(
                    f"{logged.id} names {other} as a related run, but that run's receipt shows no "
                    "such link."
                )
            link(logged, linked[other])

    replay, last_time = Replay(trust.log_key, checkpoints, saved=True), ""
    with archive.open(LOG) as log:
        for line in lines_of(log):
            period.read(entry := replay.read(line))
            last_time = entry["time"] if entry else last_time
    last = replay.finish()
    for mandate in signed:
        mandates.require_logged(mandate, replay.history)
    _require_none("has no receipt for", (run_id for run_id in period.ended if run_id not in held))
    _require_none("has receipts from outside its period:", held.difference(period.ended))

    for digest, mrenclave in period.images.items():
        manifest = read(IMAGES + digest, MAX_BUNDLED_FILE)
        if not manifest or measure_image(manifest, image_file)[0] != mrenclave:
            raise invalid(f"The bundle lacks the image whose measurement is {mrenclave}.")
    _require_none("has files that nothing vouches for:", map(quoted, set(names) - checked))
    brokers, releases = [*sealed.values()], replay.history.releases_between(0, last.size)
    restores = replay.history.restores
    return VerifiedBundle(
        period, last, last_time, simulated, closed, brokers * all_are_sealed, releases, restores
    )


def _require_none(problem: str, ids: Iterable[str]) -> None:
    if listed := sorted(ids):
        raise invalid(f"The bundle {problem} {', '.join(listed)}.", "Export the bundle again.")
