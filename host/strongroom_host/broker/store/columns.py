"""What tables are made of."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    DateTime,
    Dialect,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
    bindparam,
)
from sqlalchemy.exc import DontWrapMixin

from strongroom_proto.errors import Code, StrongroomError

metadata = MetaData()


class HasNul(StrongroomError, DontWrapMixin):
    def __init__(self) -> None:
        message = "The request has a NUL character, or a number that is out of range."
        super().__init__(Code.INVALID_ARGUMENT, message)


class _Portable(TypeDecorator[str]):
    """PostgreSQL stores no NUL, so one in SQLite would keep it from ever moving there."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value and "\0" in value:
            raise HasNul
        return value


WIDE = BigInteger().with_variant(Integer, "sqlite")
TEXT = Text().with_variant(Text(collation="C"), "postgresql").with_variant(_Portable, "sqlite")


class Time(TypeDecorator[datetime]):
    """UTC, which SQLite would otherwise hand back with no zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def column(name: str, kind: Any = TEXT, **options: Any) -> Column[Any]:
    """Text, and required, unless told."""
    return Column(name, kind, **{"nullable": False, **options})


def number(name: str, **options: Any) -> Column[Any]:
    return column(name, WIDE, autoincrement=False, **options)


def stored_time(time: datetime) -> str:
    """As a `Time` column has it, for a `Statement`."""
    return time.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")


def among(which: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
    """`in_`, for our own ids, of which there can be more than a statement has parameters."""
    return which.in_(bindparam(None, [*values], Text, expanding=True, literal_execute=True))
