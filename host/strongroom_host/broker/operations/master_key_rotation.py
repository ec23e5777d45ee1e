"""Rotates the master key. After each step the state is whole, and says which step is next.

1. Custody protects a new master key under a new key of its own.
2. The new master key commits beside the old, and only then is used.
3. Values are rewrapped, until a pass over all of them finds none to change. The journal moves to
   the new key's own: first new batches, then the archive, then a snapshot in place of the rest.
4. The old master key is erased from the database, and from memory.
5. Custody is told that its old key is not needed, and the old master goes.

So custody has a key before the database names it, and until after it has stopped naming it.
A copy of both, made during any one transaction, opens.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from sqlalchemy import Column

from strongroom_host.broker.core.records.installation import JournalKeys, MasterKeys
from strongroom_host.broker.core.transaction import BROKER, Actor, timestamp
from strongroom_host.broker.keys.keyring import Keyring, Master, checked_masters, new_master, pin
from strongroom_host.broker.keys.rewrapping import (
    PrimaryKey,
    Progress,
    rewrap_some,
    wrapped_columns,
)
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store
from strongroom_host.custody.interface import aside
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import custody_pb2 as pb


async def begin_rotation(store: Store, keyring: Keyring, actor: Actor) -> bool:
    """False if one is under way already."""
    if len(before := await store.consult(BROKER, _masters)) > 1:
        return False
    if store.bucket and store.settings.custody.master_key == "file":
        message = (
            "A cluster cannot rotate its master key into a key file, which would be on only one "
            "broker's disk."
        )
        hint = "Set up Vault or an HSM under [custody] on every broker, then rotate."
        raise StrongroomError(Code.UNSUPPORTED, message, hint)
    new = await aside(lambda: new_master(keyring.custodies, before[0]))
    begun = await store.transact(actor, _add, before, new)
    keyring.rotation_begun.set()
    return begun


async def finish_rotation(store: Store, keyring: Keyring) -> None:
    """Whatever is left of one, if anything is."""
    if len(masters := await store.consult(BROKER, _masters)) == 1:
        return
    old, new = masters
    await keyring.hold(masters)
    changed = True
    while changed:
        changed, damaged = await _one_pass(store, keyring, new)
    await _move_the_journal(store, new.version)
    await keyring.hold()  # the last moment at which the old key could make up for a lost new one
    await store.transact(BROKER, _erase, old)
    await keyring.hold([new])
    await asyncio.to_thread(store.database.empty_journal)
    kept = new.custody_key if new.custody == old.custody else ""
    if not store.bucket:  # where each broker has its own copy of a key file
        await aside(lambda: keyring.custodies[old.custody].discard(before=kept))
    await store.transact(BROKER, _end, old, damaged)


def describe(tx: StoreTransaction, keyring: Keyring) -> pb.Custody:
    *old, current = map(_message, masters := _masters(tx))
    folder = keyring.custodies.secrets_folder
    return pb.Custody(
        available=keyring.available,
        current=current,
        retiring=old[0] if old else None,
        rewrapped_values=masters[-1].rewrapped,
        configured=keyring.custodies.chosen,
        lease_seconds=keyring.custodies.settings.lease_seconds,
        lease_problem=keyring.problems.get("lease", ""),
        rotation_problem=keyring.problems.get("rotation", ""),
        secrets_folder=folder and f"{folder}/{tx.actor.id}",
    )


def warnings(tx: StoreTransaction, keyring: Keyring) -> list[str]:
    """For every role, so they say nothing of where custody is."""
    custody, found = describe(tx, keyring), []
    if custody.lease_problem:
        found.append("The broker's last request to custody failed")
    if custody.rotation_problem:
        found.append("The master key's rotation is blocked")
    if custody.configured != custody.current.custody:
        found.append("The master key is not yet in the custody that broker.toml names")
    return [f"{problem}: see `strongroom custody status`." for problem in found]


def _add(tx: StoreTransaction, before: Sequence[Master], new: Master) -> bool:
    if tx.get(MasterKeys) != pin(before):
        return False
    tx.execute(tables.master_keys.insert(), [asdict(new)])
    tx.put(pin([*before, new]))
    tx.log("custody.rotating", **_facts(new))
    return True


async def _one_pass(store: Store, keyring: Keyring, new: Master) -> tuple[bool, int]:
    """Whether it changed a value, and how many are under no master key at all."""
    changed, damaged = False, 0
    for column in wrapped_columns():
        after: PrimaryKey = ()
        while batch := await store.transact(BROKER, _rewrap, keyring, new, column, after):
            after, damaged = batch.last, damaged + batch.damaged
            if batch.changed:
                changed = True
                keyring.problems.pop("rotation", None)
    return changed, damaged


def _rewrap(
    tx: StoreTransaction, keyring: Keyring, new: Master, column: Column[bytes], after: PrimaryKey
) -> Progress | None:
    batch = rewrap_some(tx.connection, column, after, keyring.rewrap)
    if batch and batch.changed:
        total = tables.master_keys.c.rewrapped + batch.changed
        its_row = tables.master_keys.update().filter_by(version=new.version)
        tx.execute(its_row.values(rewrapped=total))
    return batch


async def _move_the_journal(store: Store, version: int) -> None:
    def begin(tx: StoreTransaction) -> None:
        keys = tx.get(JournalKeys)
        tx.update(keys, current=max(keys.current, version))

    def restamp(tx: StoreTransaction, after: PrimaryKey) -> Progress | None:
        column, under_the_new_key = tables.archive.c.sealed, partial(tx.batch.journal.restamp, tx)
        return rewrap_some(tx.connection, column, after, under_the_new_key)

    await store.transact(BROKER, begin)  # so no broker adds a row that one pass would miss
    after: PrimaryKey = ()
    while batch := await store.transact(BROKER, restamp, after):
        after = batch.last
    if not await asyncio.to_thread(store.compact, 0, keep_recent=False):
        raise StrongroomError(Code.BUSY, "Another snapshot of the journal was being taken.")


def _erase(tx: StoreTransaction, old: Master) -> None:
    masters, keys = _masters(tx), tx.get(JournalKeys)
    tx.update(keys, oldest=max(keys.oldest, old.version + 1))
    tx.execute(tables.master_keys.update().filter_by(version=old.version).values(protected=None))
    erased = replace(old, protected=None)
    tx.put(pin([erased if master.version == old.version else master for master in masters]))


def _end(tx: StoreTransaction, old: Master, damaged: int) -> None:
    first, new = (masters := _masters(tx))[0], masters[-1]
    if first.version != old.version:
        return  # another broker has
    tx.execute(tables.master_keys.delete().filter_by(version=old.version))
    tx.put(pin([new]))
    facts = {"version": new.version, "rewrapped": new.rewrapped, "damaged": damaged}
    tx.log("custody.rotated", **facts, retired=_facts(old))


def _facts(master: Master) -> dict[str, Any]:
    """What the log and the status say of it."""
    return {"version": master.version, "custody": master.custody, "custody_key": master.custody_key}


def _message(master: Master) -> pb.MasterKey:
    return pb.MasterKey(**_facts(master), create_time=timestamp(master.created))


def _masters(tx: StoreTransaction) -> list[Master]:
    return checked_masters(tx, tx.connection)
