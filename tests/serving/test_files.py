"""Files of tasks and of results, with no broker."""

import io
from contextlib import closing

import pytest

from strongroom import Code, Outcome, StrongroomError
from strongroom._runs.batches import results_file, tasks
from strongroom._runs.batches.results_file import ResultsFile
from strongroom_proto.limits import MAX_TASK
from tests.site import fails


def read(data):
    found = []
    for task in tasks.of_stream(io.BufferedReader(io.BytesIO(data))):
        try:
            task.check()
            found.append((task.line, task.text))
        except StrongroomError as error:
            found.append((task.line, error.code.name))
    return found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_tasks_are_the_same_however_they_were_saved(encoding, newline):
    text = newline.join(['{"name": "Müller\u2028"} ', " ", "", "\ufeff[2]", "{no", "3"])
    expected = [(1, '{"name": "Müller\u2028"}'), (4, "[2]"), (5, "INVALID_ARGUMENT"), (6, "3")]
    assert read(text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ('"Müller"'.encode("cp1252"), "INVALID_ARGUMENT"),
        (b'{"a": 1, "a": 2}', "INVALID_ARGUMENT"),
        (b"NaN", "INVALID_ARGUMENT"),
        (b"[" * 5000, "TOO_LARGE"),
        (b"1" + b" " * 3 * MAX_TASK + b"2", "TOO_LARGE"),
    ],
    ids=range(5),
)
def test_broken_line_fails_alone(line, code):
    assert read(b"1\n" + line + b"\n3\n") == [(1, "1"), (2, code), (3, "3")]


def test_utf16_that_is_cut_short_fails_only_its_last_line():
    assert read("1\n23".encode("utf-16")[:-1]) == [(1, "1"), (2, "INVALID_ARGUMENT")]


@pytest.mark.parametrize("given", ["tasks.jsonl", b"{}", {"over": 1}, io.StringIO("{}")])
def test_one_value_is_not_taken_for_many_tasks(given):
    with fails("INVALID_ARGUMENT", "cannot be given as one"):
        tasks.of_values(given)


def recovered(path, count=3):
    with closing(ResultsFile(path)) as results:
        return [*results.recover("batch-1", tasks.of_values(range(count)))]


@pytest.fixture
def path(tmp_path):
    with closing(ResultsFile(path := tmp_path / "results")) as results:
        results.append("batch-1", Outcome(line=1, run_id="a", result=b"\xff"), is_sealed=True)
        results.append("batch-1", Outcome(line=2, run_id="b", result=b"\0\n"), is_sealed=False)
        error = StrongroomError(Code.AGENT_FAILED, "It raised.")
        results.append("batch-1", Outcome(line=3, run_id="c", error=error), is_sealed=False)
    return path


def test_results_are_private_and_read_back_as_they_were(path):
    found = [(each.result, each.error and each.error.code) for each in results_file.read(path)]
    assert found == [(b"\xff", None), (b"\0\n", None), (None, Code.AGENT_FAILED)]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("filling", [b"", bytes(100)])
def test_file_that_is_cut_anywhere_keeps_exactly_its_whole_lines(path, filling):
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size] + filling)
        assert len(recovered(path)) == whole[:size].count(b"\n")
        assert path.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda whole: whole + b"a note of mine",
        lambda whole: whole + whole,
        lambda whole: whole.replace(b"batch-1", b"batch-2"),
        lambda whole: whole.partition(b"\n")[2],
        lambda whole: whole.replace(b'"result"', b""),
    ],
)
def test_file_that_something_else_changed_is_refused_and_left_alone(path, change):
    path.write_bytes(changed := change(path.read_bytes()))
    with fails("INVALID_ARGUMENT", "not what this batch wrote"):
        recovered(path)
    assert path.read_bytes() == changed


def test_results_need_an_ordinary_file_that_nobody_else_is_writing(path):
    with closing(ResultsFile(path)), fails("CONFLICT", "Another command"):
        ResultsFile(path)
    with fails("INVALID_ARGUMENT", "ordinary file"):
        ResultsFile(path.parent)
