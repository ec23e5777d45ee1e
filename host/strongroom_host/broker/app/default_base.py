"""Chooses the default base when a broker starts, and makes a new one after an upgrade.

1. A base that the operator chose stays the default.
2. Otherwise the default is the base of the running installation. It has Gramine if the first
   listed base has, so that an upgrade never changes which backends can run new agents.
3. All the brokers of a cluster that run one release share one base, which the first of them makes.
   Otherwise an agent's measurement would depend on which broker built it.
4. If the base cannot be made, the broker serves with the one that it had, and says why.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import CalledProcessError

from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.core.records.installation import OwnBase
from strongroom_host.broker.core.transaction import BROKER, Transaction
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store import stores
from strongroom_host.gramine import Gramine, find_gramine
from strongroom_host.image import capture
from strongroom_host.image.base import FORMAT, Base
from strongroom_host.image.installation import release_key, system_key
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private

log = logging.getLogger("strongroom.broker")

# In the folder for images, since a broker's settings may be read-only.
_NOTE = "own-base"
_FOLLOW = (
    "The operator chose that base. To build on this release's base, run `strongroom base follow` "
    "on the broker's machine, or set `follow_upgrades = true` in broker.toml, and restart the "
    "broker."
)


@dataclass(frozen=True)
class _Origin:
    """What a base was made from, as `OwnBase` has it. An empty key matches any."""

    has_gramine: bool
    release_key: str = ""
    system_key: str = ""

    @classmethod
    def here(cls, gramine: Gramine | None) -> "_Origin":
        return cls(bool(gramine), release_key(), system_key(gramine))


def record_first(tx: Transaction, digest: str, base: Base) -> None:
    """Notes the base that `init` has just made, so that the first start need not make it again."""
    _record(tx, digest, _Origin.here(find_gramine() if base.gramine else None))


def with_default_base(installation: Installation) -> Installation:
    """Gives it with the default first among its bases. This may take some seconds."""
    store, bases, remedy = installation.store, installation.bases, _FOLLOW
    if store.read(BROKER, _follows_upgrades):
        first = next(iter(bases.values()), None)
        with_gramine = bool(first.gramine) if first else not store.constants.simulated
        try:
            digest = _current(installation, with_gramine)
        except (StrongroomError, OSError, CalledProcessError) as error:
            cause = f"{error.message} {error.hint}" if isinstance(error, StrongroomError) else error
            remedy = f"The broker could not make a new one: {cause}"
            log.warning("The broker keeps the base that it had. %s", cause)
            digest = store.read(BROKER, _recorded, _Origin(with_gramine))
        if digest:
            bases = {digest: Base.load(store.images, digest)} | bases
    default, warning = next(iter(bases), ""), ""
    _leave_note(installation.folder, "" if [default] == store.settings.bases[:1] else default)
    if default and _is_of_another_release(bases[default]):
        warning = (
            f"New agents are built on the base {default[:16]}, which is stale: it has the runtime "
            f"of another release. {remedy}"
        )
        log.warning("%s", warning)
    store.process = replace(store.process, default_base=default, stale_default=warning)
    return replace(installation, bases=bases)


def listed_in(folder: Path) -> list[str]:
    """The bases of the broker in that folder, its default first, without opening its database."""
    settings, note = Settings.load(folder), folder / stores.IMAGES / _NOTE
    own = [note.read_text()] if note.exists() and settings.follow_upgrades is not False else []
    return list(dict.fromkeys([*own, *settings.bases]))


def _follows_upgrades(tx: Transaction) -> bool:
    """Unless the settings say, it does if the first listed base is one that it made itself."""
    settings = tx.settings
    if settings.follow_upgrades is not None:
        return settings.follow_upgrades
    made = {base.digest for base in tx.every(OwnBase)}
    return bool(settings.bases) and settings.bases[0] in made


def _current(installation: Installation, with_gramine: bool) -> str:
    store, gramine = installation.store, find_gramine() if with_gramine else None
    origin = replace(_Origin.here(gramine), has_gramine=with_gramine)
    lacks_gramine = with_gramine and not gramine
    wanted = replace(origin, system_key="") if store.bucket or lacks_gramine else origin
    digest = store.read(BROKER, _recorded, wanted)
    if digest and store.images.has(digest):
        return digest
    if lacks_gramine:
        raise StrongroomError(
            Code.UNSUPPORTED,
            "A base for this broker needs Gramine, which is not installed on its machine.",
            "Install Gramine there and restart the broker. Or run `strongroom base make` and "
            "`base export` where Gramine is installed, and `base use FILE` at the broker.",
        )
    log.info("Making a base from this installation, which has changed.")
    with store.images.locked():
        made = capture.capture_base(store.images, gramine)
        store.images.share({made, *Base.load(store.images, made).layer.files.values()})
        store.images.pin(made)

    def record(tx: Transaction) -> str:
        if (recorded := _recorded(tx, wanted)) != digest:
            return recorded  # Another broker of the cluster was quicker.
        if made not in {*installation.bases, *(base.digest for base in tx.every(OwnBase))}:
            tx.log("base.made", base=made)
        _record(tx, made, origin)
        return made

    return installation.run(record)


def _recorded(tx: Transaction, origin: _Origin) -> str:
    """The digest of the last base that was made from it, or "" if there is none."""
    wanted = {name: value for name, value in vars(origin).items() if value != ""}
    for base in reversed(tx.every(OwnBase)):
        if all(getattr(base, name) == value for name, value in wanted.items()):
            return base.digest
    return ""


def _record(tx: Transaction, digest: str, origin: _Origin) -> None:
    tx.put(OwnBase(tx.next_number("base"), digest, **vars(origin)))


def _is_of_another_release(base: Base) -> bool:
    return (base.format, base.runtime) != (FORMAT, capture.runtime_digest())


def _leave_note(folder: Path, digest: str) -> None:
    note = folder / stores.IMAGES / _NOTE
    if not digest:
        note.unlink(missing_ok=True)
    elif not note.exists() or note.read_text() != digest:
        write_private(note, digest.encode())
