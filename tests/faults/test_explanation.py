"""A failed trial's message has to do without the trial's folder."""

import json

import pytest

from tests.faults.explanation import MOST, explain
from tests.faults.history import History

RUN = "run-0123"
FAULTS = "".join(f"12:00:{second:02} kill worker: for {second} s\n" for second in range(60))
NOISE = [f"warning broker: {number} {'x' * 1000}" for number in range(500)]
RAISED = ["error broker: It failed.", "  Traceback of KeyError", "    store.py:7 in close"]


@pytest.fixture
def folder(tmp_path):
    for number in range(8):
        lines = [*NOISE, *RAISED, *NOISE, f"warning: slow run_id={RUN}", *NOISE, f"end of {number}"]
        (tmp_path / f"broker-{number}.log").write_text("\n".join(lines))
    return tmp_path


def test_it_has_the_invariant_the_last_faults_and_what_matters_of_each_log(folder, monkeypatch):
    def one_final_state(history):
        yield from [f"{RUN} never ended."] * 1000

    monkeypatch.setattr("tests.faults.invariants.ALL", [one_final_state])
    entry = {"time": "12:00:07", "kind": "run.created", "run": RUN}
    History(runs={RUN: {}}, log=[json.dumps(entry)]).save(folder / "history.json")
    text = explain(folder, FAULTS, "")
    assert f"BROKEN one_final_state, 1000 times:\n  {RUN} never ended." in text
    assert "12:00:07 run.created" in text
    assert "12:00:59 kill worker" in text
    assert "12:00:00 kill worker" not in text
    for words in ("store.py:7 in close", f"slow run_id={RUN}", "end of "):
        assert text.count(words) == 8
    assert len(text) <= MOST


def test_trial_that_crashed_and_left_no_history_is_explained_too(folder):
    text = explain(folder, FAULTS, "\n".join([*NOISE, "AssertionError: it never happened"]))
    for words in ("it never happened", "12:00:59 kill worker", "end of 7"):
        assert words in text
    assert len(text) <= MOST
