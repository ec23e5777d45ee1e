"""Opens what a run left, once the core has permitted and logged the read."""

import json
import re

from sqlalchemy import select

from strongroom_attestation.receipt.documents import Disclosure, to_base64, write_document
from strongroom_host.broker.core.catalog import blocks
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import DatasetVersion
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import run_content, run_records
from strongroom_host.broker.core.runs.pieces import PIECES
from strongroom_host.broker.core.runs.release import DIAGNOSTICS, RESULT, SALTS, TASK, Content
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire import statement

_CONTENTS = tables.run_contents.c


def permit(tx: StoreTransaction, request: pb.ReadRunRequest) -> run_content.Reading:
    query = select(_CONTENTS.name).filter_by(owner=request.id, name=DIAGNOSTICS)
    has_diagnostics = request.part == pb.RUN_PART_DIAGNOSTICS and tx.connection.scalar(query)
    return run_content.permit(tx, request, bool(has_diagnostics))


def opened(tx: StoreTransaction, keys: Keys, reading: run_content.Reading) -> Content:
    """A transaction of its own, which takes no lock, as a transcript can be large."""
    blocks.require_unerased(tx, run := reading.run)
    if reading.part == DIAGNOSTICS:
        return Content(pb.FORMAT_BYTES, keys.open(tx, (DIAGNOSTICS, run.id)))
    result_format = pb.Format.ValueType(run.result.format if run.result else 0)
    if reading.part == RESULT:
        return Content(result_format, keys.open(tx, (RESULT, run.id)))
    stored = json.loads(keys.open(tx, (SALTS, run.id)))
    salts = {name: bytes.fromhex(salt) for name, salt in stored.items()}
    names = [TASK] + [RESULT] * reading.with_result
    in_the_clear = [name for name in names if name == TASK or result_format != pb.FORMAT_SEALED]
    values = {name: keys.open(tx, (name, run.id)) for name in in_the_clear}
    calls = _calls(tx, keys, run) if reading.part == "transcript" else {}
    names += ["transcript"] * bool(calls)
    batches, rest = [], ""
    if reading.with_pieces and run.streamed:
        numbers, rest = range(1, run.streamed.batches + 1), run.streamed.rest
        batches = [keys.open(tx, (PIECES, run.id, number)) for number in numbers]
        # If some pieces did not leave, the salt "end" would let them be guessed.
        names += [PIECES, *["end"] * (rest == statement.commit_to_pieces(salts, []))]
    shown = {name: salts[name] for name in names}
    disclosure = Disclosure(run.id, shown, values, calls, batches, rest)
    return Content(pb.FORMAT_JSON, disclosure.write())


def permit_again(tx: StoreTransaction, request: pb.ReadRunRequest, mark: int) -> int:
    """Before each later piece. It is decided and logged again if any policy has changed."""
    blocks.require_unerased(tx, run_records.get(tx, request.id))
    if mark != policies.changes(tx):
        permit(tx, request)
    return policies.changes(tx)


def disclosure_of_an_output(tx: StoreTransaction, keys: Keys, version: DatasetVersion) -> bytes:
    """Empty for an upload, or if the run's salts went with a dataset that was destroyed."""
    if not version.run_id or run_records.is_erased(tx, run := run_records.get(tx, version.run_id)):
        return b""
    (name,) = (name for name, output in run.outputs.items() if output == version.dataset_id)
    salt = json.loads(keys.open(tx, (SALTS, run.id)))["outputs"]
    own = statement.output_salt(bytes.fromhex(salt), name)
    return write_document("output", run=run.id, output=name, salt=to_base64(own))


def _calls(tx: StoreTransaction, keys: Keys, run: Run) -> dict[int, dict[str, bytes]]:
    kept: dict[str, dict[int, bytes]] = {"request": {}, "reply": {}}
    for row in tx.connection.execute(select(tables.run_contents).filter_by(owner=run.id)):
        if call := re.fullmatch("(request|reply) ([1-9][0-9]*)", row.name):
            kind, number = call[1], int(call[2])
            kept[kind][number] = keys.keyring.unwrap(row.wrapped, kind, run.id, number)
    if len(kept["request"]) < run.kept_requests or len(kept["reply"]) < run.kept_replies:
        raise lost(f"part of the transcript of {run.id}")
    found: dict[int, dict[str, bytes]] = {}
    for number, request in sorted(kept["request"].items()):
        sizes, _, data = request.partition(b"\n")
        parts = found[number] = {}
        for name, size in json.loads(sizes).items():
            parts[name], data = data[:size], data[size:]
        if number in kept["reply"]:
            parts["reply"] = kept["reply"][number]
    return found
