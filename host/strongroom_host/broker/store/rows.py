"""Turns transactions' effects into rows, so that a batch writes each table in one statement."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker.core import effects
from strongroom_host.broker.core.records import Place
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.records.runs import Run, SessionRecord
from strongroom_host.broker.store import log
from strongroom_host.broker.store.columns import stored_time
from strongroom_host.broker.store.database import Statement

_KEY_KINDS = "key", "dataset key", "secret"
_ENTRY, _NODE = "INSERT INTO log VALUES (?, ?, ?, ?, ?)", "INSERT INTO log_nodes VALUES (?, ?)"
_TAG = "INSERT INTO log_tags VALUES (?, ?) ON CONFLICT DO NOTHING"
_CITED = "INSERT INTO cited VALUES (?, ?) ON CONFLICT DO NOTHING"
_SEGMENT = "INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_RUN = (
    "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, FALSE) "
    "ON CONFLICT (seq) DO UPDATE SET state = excluded.state, cohort = excluded.cohort"
)
_RUN_DATASET = "INSERT INTO run_datasets VALUES (?, ?) ON CONFLICT DO NOTHING"
_SESSION = "INSERT INTO sessions VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_OF_A_VERSION = "FROM segments WHERE dataset_id = ? AND version = ? AND part BETWEEN ? AND ?"
_ONE_SEGMENT = "FROM segments WHERE dataset_id = ? AND version = ? AND path = ? AND part = ?"

Wrap = Callable[..., bytes]  # a value, and then the parts of its place


class Writes:
    def __init__(self) -> None:
        # By statement, and then by the row's key. A place is never used again once it has been
        # discarded, so all the additions can go before all the removals.
        self._added: dict[str, dict[object, Sequence[object]]] = defaultdict(dict)
        self._removed: dict[str, dict[object, Sequence[object]]] = defaultdict(dict)

    def statements(self) -> list[Statement]:
        every = *self._added.items(), *self._removed.items()
        return [Statement(sql, [*rows.values()]) for sql, rows in every if rows]

    def merge(self, later: "Writes") -> None:
        for own, theirs in ((self._added, later._added), (self._removed, later._removed)):
            for sql, rows in theirs.items():
                own[sql] |= rows

    def add(self, effect: effects.Effect, before: Authority, wrap: Wrap) -> None:
        """`before` is the authority as the transaction found it."""
        match effect:
            case effects.Changed(record=Run() as run) | effects.Archived(Run() as run):
                self._index(run, before.find(Run, run.id))
            case effects.Changed(record=SessionRecord() as session) | effects.Archived(
                SessionRecord() as session
            ):
                indexed = session.seq, session.id, session.caller_id, session.mrenclave
                self._added[_SESSION][session.id] = indexed
            case effects.Logged(entry, text, tags, nodes):
                index, time = entry["index"], stored_time(entry["time"])
                self._added[_ENTRY][index] = index, entry["kind"], time, entry.get("receipt"), text
                self._added[_NODE] |= {at: (log.position(at), node) for at, node in nodes.items()}
                self._added[_TAG] |= {(index, tag): (index, tag) for tag in tags}
            case effects.Cited(sha256, text):
                self._added[_CITED][sha256] = sha256, text
            case effects.Kept(place, value):
                table, *row = locate(place)
                sql = f"INSERT INTO {table} VALUES (?, ?, ?)"  # noqa: S608
                self._added[sql][place] = *row, wrap(value, *place)
            case effects.Discarded(place):
                table, *row = locate(place)
                self._removed[f"DELETE FROM {table} WHERE owner = ? AND name = ?"][place] = row  # noqa: S608
            case effects.KeptSegments(dataset_id, segments):
                for segment in segments:
                    self._add_segment(dataset_id, segment, wrap)
            case effects.DiscardedSegments():
                self._discard(_OF_A_VERSION, effect)
            case effects.DiscardedParts(dataset_id, segments):
                for segment in segments:
                    key = dataset_id, segment.version, segment.path, segment.part
                    self._discard(_ONE_SEGMENT, key)

    def _discard(self, segments: str, values: tuple[object, ...]) -> None:
        blobs = f"INSERT INTO discarded_blobs SELECT blob {segments} ON CONFLICT DO NOTHING"
        for sql in (blobs, f"DELETE {segments}"):
            self._removed[sql][values] = values

    def _index(self, run: Run, before: Run | None) -> None:
        parent, created = run.parents[0] if run.parents else "", stored_time(run.created)
        if not before or (before.state, before.cohort) != (run.state, run.cohort):
            fixed = run.seq, run.id, run.caller_id, run.mrenclave, run.session_id, parent, created
            self._added[_RUN][run.seq] = *fixed, run.state, run.cohort
        for dataset_id in {*run.datasets}.difference(before.datasets if before else ()):
            self._added[_RUN_DATASET][dataset_id, run.seq] = dataset_id, run.seq
            if before:  # its owners now have a part in the run's first entry, and so in its receipt
                self._added[_TAG][run.seq, dataset_id] = run.seq, dataset_id

    def _add_segment(self, dataset_id: str, segment: Segment, wrap: Wrap) -> None:
        """With an alias, the path is wrapped too."""
        path = segment.alias or segment.path
        secrets = segment.secrets + segment.path.encode() * bool(segment.alias)
        key = dataset_id, segment.version, path, segment.part
        wrapped = wrap(secrets, *place_of_a_segment(*key, segment.size))
        self._added[_SEGMENT][key] = *key, segment.blob, segment.offset, segment.size, wrapped


def locate(place: Place) -> tuple[str, str, str]:
    """The table that has its value, and that row's owner and name."""
    kind, owner, *more = map(str, place)
    return "wrapped_keys" if kind in _KEY_KINDS else "run_contents", owner, " ".join([kind, *more])


def place_of_a_segment(dataset_id: str, version: int, path: str, part: int, size: int) -> Place:
    return "file key", dataset_id, version, path, size, *[part] * bool(part)
