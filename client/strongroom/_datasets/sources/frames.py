"""A DataFrame as Parquet, made one row group at a time and never on disk."""

import io
import sys
from collections.abc import Generator, Iterator
from datetime import date, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from strongroom_proto.errors import Code, StrongroomError, quoted

_GROUP_BYTES, _GROUP_ROWS = 16 << 20, 1 << 17
_SAMPLE_ROWS = 1000
_CANNOT_CONVERT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def parquet_of(frame: Any, warnings: list[str]) -> Generator[bytes, None, None]:
    """Of pandas' DataFrame or Series, or of anything that gives a stream of Arrow's batches."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.Series):
        frame = frame.to_frame()
    try:
        if pandas and isinstance(frame, pandas.DataFrame):
            schema, groups = _of_pandas(frame, warnings)
        else:
            reader = pa.RecordBatchReader.from_stream(frame)
            schema = pa.schema(map(_writable, reader.schema), reader.schema.metadata)
            groups = _of_arrow(reader, schema)
        _check_names(schema.names)
        with pq.ParquetWriter(sink := _Sink(), schema) as writer:
            for group in groups:
                writer.write_table(group)
                yield sink.take()
    except pa.ArrowException as error:
        problem = f"cannot be written as Parquet ({quoted(str(error).splitlines()[0])})"
        raise _refusal(problem, "Give a table whose columns have plain types.") from error
    yield sink.take()


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._written = list[bytes]()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._written.append(bytes(data))
        return len(self._written[-1])

    def take(self) -> bytes:
        taken, self._written = b"".join(self._written), []
        return taken


def _writable(field: pa.Field) -> pa.Field:
    """pyarrow cannot write a dictionary of string views, which is how polars gives categories."""
    kind = field.type
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return field.with_type(pa.dictionary(kind.index_type, pa.string(), kind.ordered))
    return field


def _of_arrow(reader: pa.RecordBatchReader, schema: pa.Schema) -> Iterator[pa.Table]:
    for batch in reader:
        step = _rows_in_a_group(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, step):
            yield pa.Table.from_batches([batch.slice(start, step)]).cast(schema)


def _of_pandas(frame: Any, warnings: list[str]) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Types are inferred from whole columns, so that no later row can disagree."""
    index, numbered = frame.index, sys.modules["pandas"].RangeIndex
    if len({*map(type, frame.columns)}) > 1 or {*map(type, index.names)} - {str, type(None)}:
        problem = "has column names or index names that are not all strings"
        raise _refusal(problem, "Use frame.rename(columns=str), or rename_axis.")
    _check_names([*map(str, frame.columns)])
    is_row_numbers = index.names == [None] and index.equals(numbered(len(frame)))
    columns = [column for _, column in frame.items()]
    columns += [] if is_row_numbers else map(index.get_level_values, range(index.nlevels))
    for column in columns:
        _refuse_a_mixture(column)
    try:
        # None keeps a range in the metadata alone. False would forget the type of columns' names.
        keep = None if is_row_numbers and isinstance(index, numbered) else not is_row_numbers
        schema = pa.Schema.from_pandas(frame, preserve_index=keep)
    except _CANNOT_CONVERT:
        for column in columns:
            _converted(column)  # raises, with the column's name
        raise
    if made_up := [name for name in schema.names[frame.shape[1] :] if name not in index.names]:
        warnings.append(
            f"The DataFrame's index is kept, in {', '.join(made_up)}. Name it with rename_axis, "
            "or leave it out with reset_index(drop=True)."
        )
    sample = frame.iloc[:: max(len(frame) // _SAMPLE_ROWS, 1)]
    step = _rows_in_a_group(len(sample), int(sample.memory_usage(deep=True).sum()))

    def group(rows: slice) -> pa.Table:
        parts = (getattr(column, "iloc", column)[rows] for column in columns)
        return pa.Table.from_arrays([*map(_converted, parts, schema.types)], schema=schema)

    return schema, (group(slice(start, start + step)) for start in range(0, len(frame), step))


def _converted(column: Any, kind: pa.DataType | None = None) -> pa.Array:
    """pyarrow's own message would quote a value."""
    try:
        return pa.array(column, kind, from_pandas=True)
    except _CANNOT_CONVERT:
        raise _no_one_type(column) from None


def _refuse_a_mixture(column: Any) -> None:
    """pyarrow would cut times down to dates, assume a time zone, or turn text into bytes."""

    def kind_of(value: object) -> object:
        if isinstance(value, datetime):
            return "local time" if value.tzinfo is None else "instant"
        return next((kind for kind in (date, str, bytes, bool) if isinstance(value, kind)), None)

    if column.dtype == object and len({*map(kind_of, column.dropna())}) > 1:
        raise _no_one_type(column)


def _no_one_type(column: Any) -> StrongroomError:
    where = "its index" if column.name is None else quoted(column.name)
    problem = f"has values in {where} that do not fit a single Parquet type"
    return _refusal(problem, "Convert them to one type, for example with astype('string').")


def _check_names(names: list[str]) -> None:
    if not names:
        raise _refusal("has no columns", "Check the code that made the DataFrame.")
    if len({*names}) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise _refusal(f"has two columns named {quoted(twice)}", "Rename one of the columns.")


def _rows_in_a_group(rows: int, size: int) -> int:
    return max(min(_GROUP_BYTES * rows // max(size, 1), _GROUP_ROWS), 1)


def _refusal(problem: str, hint: str) -> StrongroomError:
    message = f"The DataFrame {problem}, so no version was added."
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
