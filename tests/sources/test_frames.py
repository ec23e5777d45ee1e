"""DataFrames as Parquet, with no broker."""

import io
from contextlib import ExitStack
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from strongroom._datasets.sources import frames, kinds
from tests.site import fails
from tests.sources.tools import read

# What another test left unclosed may be collected during one of these.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
NOON = datetime(2026, 1, 2, 12)  # noqa: DTZ001
EVERY_TYPE = pd.DataFrame(
    {
        "account": ["007", "Zoë", None],
        "id": pd.array([2**62 + 1, None, 3], "Int64"),
        "rate": [0.1, float("nan"), float("inf")],
        "sum": [None, Decimal("1.10"), Decimal("12345678901234567890.25")],
        "day": [None, None, date(2026, 1, 2)],
        "time": pd.date_range("2026-01-02 00:00:00.000000001", periods=3, tz="Europe/Zurich"),
        "held": pd.to_timedelta([1, 2, None], "D"),
        "risk": pd.Categorical(["low", "high", None], ["low", "mid", "high"], ordered=True),
        "open": pd.array([True, None, False], "boolean"),
        "scan": [b"\xff", None, b""],
        "month": pd.period_range("2026-01", periods=3, freq="M"),
    }
)


@pytest.mark.parametrize(
    "frame",
    [
        EVERY_TYPE,
        EVERY_TYPE[:0],
        EVERY_TYPE.set_index("time"),
        EVERY_TYPE.set_index(["account", "day"]),
        EVERY_TYPE.rename_axis("row"),
        pd.DataFrame([[1, 2], [3, 4]]),
    ],
    ids=["plain", "no rows", "index", "two levels", "named range", "numbered columns"],
)
def test_values_types_and_index_come_back_as_from_pandas_own_file(frame, monkeypatch):
    monkeypatch.setattr(frames, "_GROUP_ROWS", 1)
    back = pd.read_parquet(io.BytesIO((got := read(frame)).data))
    expected = frame if len(frame) else pd.read_parquet(io.BytesIO(frame.to_parquet()))
    pd.testing.assert_frame_equal(
        back, expected, check_exact=True, check_categorical=len(frame) > 0
    )
    assert not got.warnings


def test_index_is_a_column_for_any_reader_unless_it_only_counts_rows():
    def stored(frame):
        return pq.read_table(io.BytesIO((got := read(frame)).data)).to_pydict(), got.warnings

    frame = pd.DataFrame({"sum": [5, 7]})
    assert stored(frame) == stored(frame["sum"]) == ({"sum": [5, 7]}, [])
    assert stored(frame.rename_axis("id")) == ({"sum": [5, 7], "id": [0, 1]}, [])
    columns, (warning,) = stored(frame[1:])
    assert columns == {"sum": [7], "__index_level_0__": [1]}
    assert "index is kept, in __index_level_0__" in warning


@pytest.mark.parametrize(
    "values",
    [
        ["Ann Lee", 7],
        [7, "Ann Lee"],
        ["Ann Lee", b"bytes"],
        [NOON.date(), NOON],
        [NOON, NOON.replace(tzinfo=UTC)],
        [1.5, True],
        [2**70, 1],
        [2**62 + 1, 0.5],
        [object()],
    ],
)
def test_column_that_would_change_is_refused_by_its_name_alone(values):
    with fails("INVALID_ARGUMENT", "values in 'odd'") as caught:
        read(pd.DataFrame({"odd": pd.Series(values, dtype=object)}))
    assert "Ann" not in repr(caught.value)


@pytest.mark.parametrize(
    ("frame", "said"),
    [
        (pd.DataFrame(), "no columns"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (pd.DataFrame([[1, 2]], columns=["a", 0]), "not all strings"),
        (pd.DataFrame({"a": [1j]}), "values in 'a'"),
        (pa.table([[1], [2]], ["a", "a"]), "two columns named 'a'"),
        (pa.chunked_array([[1]]), "cannot be written"),
    ],
)
def test_frame_that_parquet_cannot_hold_is_refused(frame, said):
    with fails("INVALID_ARGUMENT", said):
        read(frame)


def test_arrow_keeps_its_types():
    table = pa.table({"tags": [["a"], None], "sum": pa.array([1, None], pa.uint8())})
    assert pq.read_table(io.BytesIO(read(table).data)).equals(table)


def test_categories_as_polars_gives_them_are_kept():
    risk = pa.DictionaryArray.from_arrays([1, None], pa.array(["low", "high"], pa.string_view()))
    back = pq.read_table(io.BytesIO(read(pa.table({"risk": risk})).data))["risk"]
    assert (back.to_pylist(), pa.types.is_dictionary(back.type)) == (["high", None], True)


def test_batches_are_taken_as_they_are_needed_and_a_failure_is_not_an_end():
    batch, taken = pa.record_batch({"a": [bytes(range(256)) * (1 << 16)]}), []

    def batches():
        for number in range(9):
            taken.append(number)
            yield batch
        raise ConnectionError

    with ExitStack() as stack:
        reader = pa.RecordBatchReader.from_batches(batch.schema, batches())
        (file,) = kinds.of_source(reader, stack, False).files.values()
        opened = file.open("rb")
        assert len(taken) < 4
        with pytest.raises(OSError, match="ConnectionError"):
            opened.read()
