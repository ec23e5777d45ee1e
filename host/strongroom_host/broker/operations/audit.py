"""Reading the log: checkpoints, receipts and entries, each for those whom it concerns."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import JSON, ColumnElement, Text, case, cast, func, literal_column, select, true

from strongroom_attestation.log import merkle
from strongroom_attestation.log.fold import ends_a_receipt
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.receipt.documents import to_base64
from strongroom_attestation.receipt.story import citations, of_refusals_alone
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import agents, datasets, names
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Secret
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.transaction import (
    Transaction,
    lost,
    nearest_time,
    not_found,
    tags_of,
)
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store import log, tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.columns import among
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import log_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR, ROLE_OWNER

OUTCOMES = (
    "succeeded",
    "failed",
    "refused",
    "released",
    "read",
    "revealed",
    "permitted",
    "granted",
    "denied",
    "raised",
    "rejected",
)

_BATCH = 100
_PAGE_BYTES = 3 << 20  # a stock gRPC client takes a reply of up to 4 MiB
_LONGEST_COUNT = timedelta(days=32)
_LOG = tables.log.c
_JSON = JSON().with_variant(Text(), "sqlite")  # which keeps JSON as text
_OF_A_WHOLE_AGENT = "agent.suspended", "agent.resumed", "agent.shared", "pool.changed"
_OF_A_RECEIPT = "SELECT seq, kind, entry FROM log WHERE receipt = ? ORDER BY seq"


class Draft(NamedTuple):
    """What the log has of a receipt. `Receipts.write` makes the file."""

    log_size: int
    withheld: list[str]
    fields: dict[str, object]


def checkpoint(tx: StoreTransaction, keys: Keys, size: int) -> str:
    """Only ever over the tree that the authority has, or a prefix of it."""
    signing, (root, _) = keys.signing(tx), log.prefix(tx.rows, tx.tail, size)
    return signing.log_key.sign(signing.log_signer, size, root)


def get_checkpoint(
    tx: StoreTransaction, keys: Keys, request: pb.GetCheckpointRequest
) -> pb.GetCheckpointResponse:
    old, size, key = request.old_size, tx.tail.size, keys.signing(tx).log_key
    return pb.GetCheckpointResponse(
        checkpoint=checkpoint(tx, keys, size),
        proof=log.prefix(tx.rows, tx.tail, old)[1] if 0 < old < size else [],
        log_key=str(key),
        successions=key.successions,
    )


def receipt(tx: StoreTransaction, keys: Keys, request: pb.GetReceiptRequest) -> Draft:
    rows = [] if "\0" in request.id else tx.rows(_OF_A_RECEIPT, request.id)
    if not rows or not (tx.actor.has(ROLE_AUDITOR) or _concerns_the_actor(tx, rows[0][0])):
        raise _no_receipt(request.id)
    indexes, kinds, texts = zip(*rows, strict=True)
    if not ends_a_receipt(kinds[-1]):
        message = f"{request.id} has not ended, so it has no receipt yet."
        raise StrongroomError(Code.NOT_FOUND, message, "Wait for it with `strongroom runs result`.")
    if (size := request.log_size or tx.tail.size) > tx.tail.size:
        raise merkle.rolled_back(size, tx.tail.size)
    if size <= indexes[-1]:
        message = f"That checkpoint is from before {request.id} ended."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "Pass that checkpoint to `strongroom verify` instead, together with --log.",
        )
    paths = [merkle.inclusion_ranges(index, size) for index in indexes]
    wanted = list({node for path in paths for node in path})  # neighbours share most of theirs
    nodes = dict(zip(wanted, log.hashes(tx.rows, wanted), strict=True))
    proofs = [[nodes[node] for node in path] for path in paths]
    if not tx.actor.has(ROLE_AUDITOR):  # who may see any entry, and should see a changed one
        root, _ = log.prefix(tx.rows, tx.tail, size)
        for index, text, proof in zip(indexes, texts, proofs, strict=True):
            _require_logged(index, text, proof, size, root)
        _require_entitled(tx, request.id, [json.loads(text) for text in texts])
    try:
        entries = [json.loads(text) for text in texts]
        withheld = _withheld(tx, entries)
        digests = citations(entries) - withheld
    except (ValueError, LookupError, TypeError, AttributeError):
        raise lost(f"an entry of {request.id}") from None
    fields: dict[str, object] = {
        "id": request.id,
        "checkpoint": checkpoint(tx, keys, size),
        "entries": [
            {"index": index, "entry": text, "proof": [*map(to_base64, proof)]}
            for index, text, proof in zip(indexes, texts, proofs, strict=True)
        ],
        "cited": {
            digest: text
            for digest in sorted(digests)
            for (text,) in tx.rows("SELECT content FROM cited WHERE sha256 = ?", digest)
        },
    }
    return Draft(size, sorted(withheld), fields)


def _no_receipt(receipt_id: str) -> StrongroomError:
    message = f"There is no receipt {quoted(receipt_id)} that this identity may see."
    return StrongroomError(Code.NOT_FOUND, message, "See `strongroom runs list` or `log list`.")


def _require_logged(index: int, text: str, proof: list[bytes], size: int, root: bytes) -> None:
    try:
        merkle.verify_inclusion(merkle.leaf_hash(text.encode()), index, size, proof, root)
    except StrongroomError:
        raise lost(f"entry {index} of its log") from None


def _require_entitled(tx: Transaction, receipt_id: str, entries: list[Entry]) -> None:
    """The table's columns and tags only found these. The entries and the run's record decide."""
    run_id = entries[0].get("run")
    tags = tags_of(entries[0], tx.recall(Run, run_id) if run_id else None)
    is_one_receipt = all(entry.get("receipt") == receipt_id for entry in entries)
    if not is_one_receipt or tags.isdisjoint([tx.actor.id, *_owned_scopes(tx)]):
        raise _no_receipt(receipt_id)


def _concerns_the_actor(tx: StoreTransaction, index: int) -> bool:
    tags = {tag for (tag,) in tx.rows("SELECT tag FROM log_tags WHERE seq = ?", index)}
    return tx.actor.id in tags or not tags.isdisjoint(_owned_scopes(tx))


def _withheld(tx: StoreTransaction, entries: list[Entry]) -> set[str]:
    """Anyone can be refused. So a policy that only refused is shown to those who may read it."""
    texts = of_refusals_alone(entries)
    if not texts or tx.actor.has(ROLE_AUDITOR):
        return set()
    readable = {*_owned_scopes(tx)}
    if tx.actor.has(ROLE_ADMIN, ROLE_OWNER):
        readable.add(OPERATOR)
    return {digest for digest, scopes in texts.items() if readable.isdisjoint(scopes)}


def batch(tx: StoreTransaction, start: int, end: int) -> list[str]:
    within = _LOG.seq.between(start, min(start + _BATCH, end) - 1)
    return list(tx.connection.scalars(select(_LOG.entry).where(within).order_by(_LOG.seq)))


def begin_export(tx: StoreTransaction, keys: Keys, start: int) -> tuple[range, str]:
    """Where each batch starts, and the checkpoint that follows the last."""
    return range(max(start, 0), tx.tail.size, _BATCH), checkpoint(tx, keys, tx.tail.size)


def list_entries(
    tx: StoreTransaction, request: pb.ListLogEntriesRequest
) -> pb.ListLogEntriesResponse:
    query = select(_LOG.seq, _LOG.entry).where(_visible(tx))
    if request.dataset:
        own = not tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR)
        query = query.where(_tagged([policies.scope_named(tx, request.dataset, own=own)]))
    if request.agent:
        query = query.where(_about_agent(tx, request.agent))
    if request.caller:
        query = query.where(_about_identity(tx, request.caller))
    if request.run:
        query = query.where(_about_run(tx, request.run))
    if request.session:
        query = query.where(_about_session(tx, request.session))
    if request.outcome:
        if request.outcome not in OUTCOMES:
            message = f"There is no outcome {quoted(request.outcome)}."
            hint = f"Use one of {', '.join(OUTCOMES)}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        query = query.where(_LOG.kind.endswith(f".{request.outcome}"))
    if request.receipt:
        query = query.where(_LOG.receipt == request.receipt)
    if request.HasField("start_time"):
        query = query.where(_LOG.time >= _exact_time(request.start_time))
    if request.HasField("end_time"):
        query = query.where(_LOG.time < _exact_time(request.end_time))

    rows, token = tx.page(query, _LOG.seq, request, request.newest_first)
    response, room = pb.ListLogEntriesResponse(next_page_token=token), _PAGE_BYTES
    for count, row in enumerate(rows):
        if (room := room - len(row.entry)) < 0 and count:
            response.next_page_token = paging.page_token(rows[count - 1].seq)
            break
        response.entries.append(row.entry)
    return response


def count_entries(
    tx: StoreTransaction, request: pb.CountLogEntriesRequest
) -> pb.CountLogEntriesResponse:
    start, end = _exact_time(request.start_time), _exact_time(request.end_time)
    if not start < end <= start + _LONGEST_COUNT:
        message = f"The period must end after it starts, and within {_LONGEST_COUNT.days} days."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give a shorter period.")
    hour = func.substr(cast(_LOG.time, Text), 1, 13).label("hour")
    may_be_cancelled = _LOG.kind.in_(["run.failed", "gateway.denied"])
    cancelled = case((may_be_cancelled & _LOG.entry.contains('"reason":"CANCELLED"'), 1))
    query = select(hour, _LOG.kind, func.count(), func.count(cancelled))
    query = query.where(_visible(tx), _LOG.time >= start, _LOG.time < end)
    response = pb.CountLogEntriesResponse()
    for row in tx.connection.execute(query.group_by(literal_column("hour"), _LOG.kind)):
        start = datetime.fromisoformat(f"{row.hour}:00Z")
        response.counts.add(hour=start, kind=row.kind, entries=row[2], cancelled=row[3])
    return response


def _exact_time(time: Timestamp) -> datetime:
    """Entries are timed to the microsecond."""
    return nearest_time(time) + timedelta(microseconds=time.nanos // 1000)


def _visible(tx: Transaction) -> ColumnElement[bool]:
    return true() if tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR) else _tagged(_owned_scopes(tx))


def _about_agent(tx: StoreTransaction, reference: str) -> ColumnElement[bool]:
    """Of those versions, or of the agent as a whole."""
    versions = agents.versions(tx, reference, deleted_too=True)
    measurements = [version.mrenclave for version in versions]
    whole = _LOG.kind.in_(_OF_A_WHOLE_AGENT) & _tagged([versions[0].agent_id])
    in_sessions = _of_sessions(tables.sessions.c.mrenclave.in_(measurements))
    return _tagged(measurements) | whole | in_sessions


def _about_identity(tx: StoreTransaction, name: str) -> ColumnElement[bool]:
    """What it did, and what was done to it."""
    if not (ids := names.identities_called(tx, name)):
        raise not_found("identity", name)
    return (
        _tagged(ids)
        | _field("identity", "identity.", "certificate.superseded", "agent.shared").in_(ids)
        | _field("identity_id", "certificate.issued").in_(ids)
        | _of_sessions(tables.sessions.c.caller_id.in_(ids))
    )


def _about_run(tx: StoreTransaction, run_id: str) -> ColumnElement[bool]:
    """Its receipt's entries, and later ones, such as a read of its result."""
    if not (first := _first(tx, _LOG.receipt == run_id)):
        message = f"The log has no run {quoted(run_id)} that this identity may see."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom runs list`.")
    kinds = "run.read", "run.stated", "call.refused", "pseudonyms.", "gateway.", "enclave."
    later = _field("run", *kinds)
    mentioned = _LOG.entry.contains(run_id, autoescape=True)  # which spares parsing the others
    since: ColumnElement[bool] = _LOG.seq >= first.seq
    return since & ((_LOG.receipt == run_id) | (mentioned & (later == run_id)))


def _about_session(tx: StoreTransaction, session_id: str) -> ColumnElement[bool]:
    """Its opening and its end, its calls, and the runs that they called."""
    runs = tables.runs.c
    family = select(runs.id).where(runs.session_id == session_id).cte(recursive=True)
    family = family.union_all(select(runs.id).where(runs.parent_id == family.c.id))
    about = _of_sessions(tables.sessions.c.id == session_id) | _LOG.receipt.in_(select(family.c.id))
    if not _first(tx, about):
        message = f"The log has no session {quoted(session_id)} that this identity may see."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom sessions list --all`.")
    return about


def _of_sessions(which: ColumnElement[bool]) -> ColumnElement[bool]:
    return _field("session", "session.").in_(select(tables.sessions.c.id).where(which))


def _field(name: str, *kinds: str) -> ColumnElement[str]:
    """For what entries are not tagged with. It is null unless their kind starts in such a way."""
    value = cast(_LOG.entry, _JSON)[name].as_string()
    return case(*((_LOG.kind.startswith(kind), value) for kind in kinds))


def _tagged(tags: Iterable[str]) -> ColumnElement[bool]:
    tagging = tables.log_tags.c
    return select(tagging.seq).where(tagging.seq == _LOG.seq, among(tagging.tag, tags)).exists()


def _owned_scopes(tx: Transaction) -> list[str]:
    own_secrets = (secret.id for secret in tx.where(Secret, owner_id=tx.actor.id))
    return [*datasets.owned_by(tx, tx.actor.id), *own_secrets]


def _first(tx: StoreTransaction, which: ColumnElement[bool]) -> Any:
    query = select(_LOG.seq).where(_visible(tx), which).order_by(_LOG.seq).limit(1)
    return tx.connection.execute(query).first()
