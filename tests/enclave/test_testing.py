"""The Context that authors test with."""

import threading
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from strongroom_enclave import Context
from strongroom_enclave.results import ResultError
from strongroom_enclave.testing import FakeContext, as_result
from tests.site import write_files


def test_fake_context_is_the_real_one_over_plain_data(tmp_path):
    write_files(tmp_path, {"sub/a.csv": "a\r\n".encode("utf-16")})
    now = datetime(2030, 1, 1, tzinfo=UTC)
    inputs = {
        "text": "t",
        "dict": {"x/y": b"y"},
        "folder": tmp_path,
        "file": tmp_path / "sub/a.csv",
    }
    ctx = FakeContext({"pair": (1, 2)}, inputs, now)
    assert isinstance(ctx, Context)
    assert (ctx.task, ctx.now) == ({"pair": [1, 2]}, now)
    assert ctx.files("folder") == ["folder/sub/a.csv"]
    for name, text in {
        "text": "t",
        "dict/x/y": "y",
        "folder/sub/a.csv": "a\n",
        "file": "a\n",
    }.items():
        with ctx.open(name) as file:
            assert file.read() == text
    assert (ctx.path("dict") / "x/y").read_bytes() == b"y"
    with pytest.raises(IsADirectoryError):
        ctx.open("dict")


def test_threads_that_ask_for_one_path_share_one_copy():
    """A second copy would empty the file while the first thread reads it."""

    class Overlapping(FakeContext):
        def open(self, name, mode):
            copies.append(name)
            if len(copies) == 1:
                second.start()
                second.join(0.2)  # it cannot finish before this copy has, however long this waits
            return super().open(name, mode)

    ctx, copies, found = Overlapping(inputs={"a": "text"}), [], []
    second = threading.Thread(target=lambda: found.append(ctx.path("a").read_text()))
    found.append(ctx.path("a").read_text())
    second.join()
    assert (found, copies) == (["text"] * 2, ["a/a"])


def test_numpy_values_become_json():
    value = {
        np.int64(1): np.array([[1, 2]], np.int8),
        "floats": [np.float32(0.5), np.float64("nan"), np.array([np.nan]), np.bool_(True)],
        "times": [np.datetime64("2026-01-02"), np.array(["2026-01-02T03"], "datetime64[ns]")],
        "objects": np.array([Decimal("1.10")]),
    }
    assert as_result(value) == {
        "1": [[1, 2]],
        "floats": [0.5, None, [None], True],
        "times": ["2026-01-02", ["2026-01-02T03:00:00"]],
        "objects": ["1.10"],
    }


TABLE = pd.DataFrame({"branch": [7, 9, 7], "party": [*"aba"], "amount": [1, 2, 3]})


def test_column_of_a_table_becomes_a_list():
    assert as_result(TABLE[TABLE.amount > 1].amount) == [2, 3]


@pytest.mark.parametrize(
    ("value", "lost"),
    [
        (TABLE.groupby("branch").amount.sum(), "labels"),
        (TABLE.groupby(["branch", "party"]).amount.sum(), "labels"),
        (TABLE.party.value_counts(), "labels"),
        (TABLE.amount.describe(), "labels"),
        (np.timedelta64(5, "ns"), "unit"),
        (np.array([5], "timedelta64[ns]"), "unit"),
    ],
)
def test_value_that_would_lose_its_meaning_is_refused(value, lost):
    with pytest.raises(ResultError, match=f"would lose its {lost}"):
        as_result({"totals": value})


def test_outputs_and_other_agents_can_be_faked():
    def length(ctx):
        return {"length": len(ctx.open("text").read()) + ctx.task}

    ctx = FakeContext(inputs={"memo": "four"}, outputs=["report"], agents={"length": length})
    with ctx.create("report/a.txt") as file:
        file.write(str(ctx.call_agent("length", 1, inputs={"text": "memo"})["length"]))
    ctx.create("report/b.bin", "wb").write(b"left open")
    assert (ctx.written("report/a.txt"), ctx.written("report/b.bin")) == (b"5", b"left open")
    with pytest.raises(FileNotFoundError, match="--output other=DATASET"):
        ctx.create("other")


def test_fake_context_lists_the_pieces_as_a_caller_would_get_them():
    ctx = FakeContext(agents={"child": lambda ctx: ctx.emit("unseen")})
    for value in ("text", {"sum": Decimal("1.10"), "pair": (1, 2)}, b"\xff"):
        ctx.emit(value)
    ctx.call_agent("child")
    with pytest.raises(Exception, match="the piece is not JSON: it holds a set"):
        ctx.emit({1})
    assert ctx.emitted == ["text", {"sum": "1.10", "pair": [1, 2]}, b"\xff"]
