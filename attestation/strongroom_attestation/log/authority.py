"""The authority: every fact that decisions rest on and that can change, held in memory.

It is a set of immutable records in persistent maps. So a copy costs almost nothing, and whoever
has one sees no later change. That is all that a transaction, or a read without a lock, needs.
"""

from collections.abc import Hashable, Iterable, Set
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from rpds import HashTrieMap, HashTrieSet

Key = tuple[str | int, ...]


class Value(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Brokers store these by the names of their classes and fields. A new field needs a default.

    An unknown field is an error, because it could be a restriction that a later release added.
    """

    def replace(self, **changes: object) -> Self:
        return msgspec.structs.replace(self, **changes)


class Record(Value, frozen=True, tag=True):
    KEY: ClassVar[tuple[str, ...]] = ("id",)  # empty if there is only one of its kind
    # Attributes to look records up by. A tuple gives several values, and an empty value gives none.
    INDEXES: ClassVar[tuple[str, ...]] = ()

    @property
    def key(self) -> Key:
        return tuple([getattr(self, name) for name in self.KEY])


R = TypeVar("R", bound=Record)

_NO_MAP: "HashTrieMap[Any, Any]" = HashTrieMap()
_NO_KEYS: "HashTrieSet[Key]" = HashTrieSet()


class Authority:
    def __init__(self, original: "Authority | None" = None) -> None:
        # For each kind, its records by key. For each kind and index, sets of keys by value.
        self._maps: dict[Hashable, HashTrieMap[Any, Any]] = dict(original._maps) if original else {}

    def find(self, kind: type[R], *key: str | int) -> R | None:
        record: R | None = self._maps.get(kind, _NO_MAP).get(key)
        return record

    def get(self, kind: type[R], *key: str | int) -> R:
        """For a record that must exist."""
        record: R = self._maps[kind][key]
        return record

    def values(self, kind: type[R]) -> Iterable[R]:
        """In no order."""
        return self._maps.get(kind, _NO_MAP).values()

    def every(self, kind: type[R]) -> list[R]:
        """In the order of their keys, as `where` gives them too."""
        return sorted(self._maps.get(kind, _NO_MAP).values(), key=attrgetter("key"))

    def where(self, kind: type[R], **index: Hashable) -> list[R]:
        """The records with that value in one of their `INDEXES`."""
        return [self.get(kind, *key) for key in sorted(self._keys(kind, index))]

    def find_by(self, kind: type[R], **index: Hashable) -> R | None:
        """`where`, for a value that at most one record has."""
        return next((self.get(kind, *key) for key in self._keys(kind, index)), None)

    def count(self, kind: type[R], **index: Hashable) -> int:
        return len(self._keys(kind, index) if index else self._maps.get(kind, _NO_MAP))

    def put(self, record: R) -> R:
        self.set(type(record), record.key, record)
        return record

    def update(self, record: R, /, **changes: object) -> R:
        """Changes the record as it is now, even if the one that is given is older."""
        return self.put(self.get(type(record), *record.key).replace(**changes))

    def drop(self, *records: Record | None) -> None:
        for record in filter(None, records):
            self.set(type(record), record.key, None)

    def set(self, kind: type[R], key: Key, new: R | None) -> None:
        records = self._maps.get(kind, _NO_MAP)
        old = records.get(key)
        self._maps[kind] = records.insert(key, new) if new else records.discard(key)
        for name in kind.INDEXES:
            before, after = _values(old, name), _values(new, name)
            if before != after:
                self._reindex((kind, name), key, {*before}, {*after})

    def _reindex(
        self, name: Hashable, key: Key, before: Set[Hashable], after: Set[Hashable]
    ) -> None:
        index = self._maps.get(name, _NO_MAP)
        for value in before - after:
            keys = index[value].remove(key)
            index = index.insert(value, keys) if keys else index.remove(value)
        for value in after - before:
            index = index.insert(value, index.get(value, _NO_KEYS).insert(key))
        self._maps[name] = index

    def _keys(self, kind: type[R], index: dict[str, Hashable]) -> "HashTrieSet[Key]":
        ((name, value),) = index.items()
        if name not in kind.INDEXES:
            raise TypeError(f"{kind.__name__} has no index {name}")
        keys: HashTrieSet[Key] = self._maps.get((kind, name), _NO_MAP).get(value, _NO_KEYS)
        return keys


def _values(record: Record | None, index: str) -> tuple[Hashable, ...]:
    value = getattr(record, index) if record else None
    return value if isinstance(value, tuple) else (value,) if value else ()
