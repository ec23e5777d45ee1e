"""Hiding columns in Parquet.

The file is written anew from its rows. So none of the old statistics, dictionaries or metadata,
which all can hold values, is carried over.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from strongroom._datasets.pseudonyms import samples
from strongroom._datasets.pseudonyms.columns import Column, Job, folded
from strongroom._datasets.pseudonyms.tokens import BadValue
from strongroom_proto.errors import quoted

BATCH = 1 << 17  # rows
_LATER_SAMPLE = 512  # rows of each batch but the first
_WHOLE = re.compile(r"\.0+$")
_EXACT_BITS = {pa.float32(): 24, pa.float64(): 53}


def hide(job: Job, source: IO[bytes]) -> None:
    try:
        reader = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        kept = job.kept(reader.schema_arrow.names)
        dropped = job.dropped(reader.schema_arrow.names)
        _refuse_a_doubtful_index(job, reader.schema_arrow)
        fields = (_field(column, reader.schema_arrow.field(column.place)) for column in kept)
        with pq.ParquetWriter(job.out, schema := pa.schema(fields)) as writer:
            for number, batch in enumerate(reader.iter_batches(BATCH)):
                sampled = _LATER_SAMPLE if number else samples.ROWS
                for column in dropped:
                    for cells in _texts_within(batch.column(column.place)):
                        job.samples.add(column.name, column.kind, cells[:sampled])
                        job.tokens.note_dropped(cells)
                arrays = [
                    _hidden(job, column, batch.column(column.place), sampled) for column in kept
                ]
                writer.write_batch(pa.record_batch(arrays, schema=schema))
                job.batch_written()
    except (pa.ArrowException, OSError) as error:
        problem = f"cannot be read as Parquet: {quoted(error)}"
        raise job.refusal(problem, "Export it again, without encryption.") from None


def _refuse_a_doubtful_index(job: Job, schema: pa.Schema) -> None:
    """Only pandas' metadata says what its index is, and that is not carried over."""
    chosen = {*job.chosen.columns, *job.chosen.dropped}
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # then it is not pandas' own
        metadata = schema.pandas_metadata or {}
        names = {column["field_name"]: column["name"] for column in metadata.get("columns", ())}
        for index in metadata.get("index_columns", ()):
            if isinstance(index, dict):
                if index["name"] and index["name"] not in schema.names:
                    problem = f"has its index {quoted(index['name'])} only in pandas' metadata"
                    raise job.refusal(problem, "Write it with to_parquet(index=True).")
            elif folded(name := names.get(index) or "") in chosen and folded(index) not in chosen:
                problem = f"also has {quoted(name)} as its pandas index"
                raise job.refusal(problem, f"Add --drop {index}, or write it with index=False.")


def _field(column: Column, old: pa.Field) -> pa.Field:
    return pa.field(old.name, pa.string()) if column.kind else old.remove_metadata()


def _hidden(job: Job, column: Column, array: pa.Array, sampled: int) -> pa.Array:
    if not column.kind:
        for cells in _texts_within(array[:sampled]):
            job.samples.add(column.name, "", cells[:sampled])
        return array
    try:
        array = _plain(array)
        encoded = array.dictionary_encode()
        cells = _texts(encoded.dictionary)
        job.samples.add(column.name, column.kind, cells[:sampled])
        tokens = [*job.tokens.replace(column.kind, cells)]
    except BadValue as bad:
        raise job.refusal(f"has in {quoted(column.name)} {bad.problem}", bad.hint) from None
    are_numbers = pa.types.is_floating(array.type)  # where NaN stands for an empty cell
    replaced = [token or None for token in tokens] if are_numbers else tokens
    return pa.array(replaced, pa.string()).take(encoded.indices)


def _texts_within(array: pa.Array) -> Iterator[list[str]]:
    """Of a column that gets no tokens: each distinct value that has a spelling, however nested."""
    types, own = pa.types, array.type
    if types.is_map(own):
        array = array.cast(pa.list_(pa.struct([own.key_field, own.item_field])))
    if types.is_struct(own):
        for member in array.flatten():
            yield from _texts_within(member)
    elif types.is_nested(own):
        yield from _texts_within(array.flatten())
    elif types.is_binary(own) or types.is_large_binary(own):  # as older writers keep text
        yield [cell.decode(errors="replace") for cell in array.drop_null().unique().to_pylist()]
    else:
        with suppress(BadValue):
            yield _texts(_plain(array).drop_null().unique())


def _plain(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    types, own = pa.types, array.type
    if types.is_string_view(own) or types.is_null(own):
        return array.cast(pa.string())
    texts = types.is_string(own) or types.is_large_string(own)
    numbers = types.is_integer(own) or types.is_decimal(own) or own in _EXACT_BITS
    if not (texts or numbers or types.is_date(own) or types.is_timestamp(own)):
        problem = f"values of the type {quoted(own)}, which have no single text form"
        raise BadValue("", problem, "Convert that column to text, or --drop it.")
    return array


def _texts(array: pa.Array) -> list[str]:
    """As CSV would have them. There are no nulls."""
    if bits := _EXACT_BITS.get(array.type):
        numbers = zip(array.to_pylist(), array.cast(pa.string()).to_pylist(), strict=True)
        return [_number(number, text, bits) for number, text in numbers]
    if pa.types.is_decimal(array.type):  # databases give whole ids a scale
        return [_WHOLE.sub("", f"{number:f}") for number in array.to_pylist()]
    texts: list[str] = array.cast(pa.large_string()).to_pylist()
    if pa.types.is_timestamp(array.type):  # pandas keeps dates as these
        return [_without_needless_zeros(text) for text in texts]
    return texts


def _number(number: float, text: str, bits: int) -> str:
    if math.isnan(number):
        return ""
    if abs(number) >= 1 << bits:
        problem = "a floating-point number that is too large to be exact"
        raise BadValue("", problem, "Export that column as text or as integers.")
    return str(int(number)) if number.is_integer() else text


def _without_needless_zeros(time: str) -> str:
    whole, _, fraction = time.partition(".")
    return time if fraction.strip("0") else whole.removesuffix(" 00:00:00")
