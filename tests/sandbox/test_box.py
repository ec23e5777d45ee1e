"""The sandbox as an agent uses it, with the real wasmtime and interpreter, and no broker."""

import gc
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest

from strongroom_enclave.sandbox.interpreter import Python
from strongroom_enclave.testing import FakeContext
from tests import sandboxes

pytestmark = pytest.mark.slow

LEDGER = "payer,value\nann,5\nbob,7\nann,1\n"
FRESH = "fresh interpreter"


@pytest.fixture
def ctx():
    sandboxes.compiled()
    folder = {f"2026/{month}.csv": f"month {month}" for month in range(9)}
    return FakeContext(inputs={"ledger": LEDGER, "payroll": "secret", "months": folder})


@pytest.fixture
def box(ctx):
    with ctx.sandbox(files={"ledger.csv": "ledger"}, memory="128MiB") as box:
        yield box


def value_of(box, code):
    done = box.run(code)
    assert done.error is None, done
    return done.value


def guests():
    return [thread for thread in threading.enumerate() if thread.name == "sandbox"]


def test_pandas_reads_an_input_and_matplotlib_draws_a_chart(ctx):
    tools = {"rate": lambda currency, *, on: {"EUR": 2}[currency]}
    with ctx.sandbox(files={"ledger.csv": "ledger"}, tools=tools, seconds=120) as box:
        done = box.run(
            "import pandas as pd, numpy as np\n"
            "totals = pd.read_csv('ledger.csv').groupby('payer').value.sum() * rate('EUR', on=1)\n"
            "print(len(totals))\n"
            "totals.to_dict()"
        )
        assert (done.stdout, done.value, done.error) == ("2\n", {"ann": 12, "bob": 14}, None)
        value_of(box, "totals.plot.bar(title='Zoë').figure.savefig('chart.png')")
        assert box.files() == ["chart.png"]
        assert box.read("chart.png").startswith(b"\x89PNG")
        assert "ann    12" in value_of(box, "totals")
        scalars = "totals.max(), np.eye(2), pd.NaT, pd.Timestamp(2026, 1, 2, tz='Asia/Tokyo')"
        assert value_of(box, scalars) == [14, [[1, 0], [0, 1]], None, "2026-01-02T00:00:00+09:00"]
        assert value_of(box, "np.array(['2026-01-02'], 'M8[ns]')")[0].startswith("2026-01-02T00")


def test_error_shows_the_models_own_lines_and_keeps_the_variables(box):
    box.run("kept = 1\ndef f():\n    return {}['payee']")
    done = box.run("print('before')\nf()")
    assert (done.stdout, done.value, done.restarted) == ("before\n", None, False)
    assert done.error == (
        "Traceback (most recent call last):\n"
        '  File "<run 2>", line 2\n    f()\n'
        "  File \"<run 1>\", line 3\n    return {}['payee']\n"
        "KeyError: 'payee'"
    )
    assert box.run("def").error.startswith("SyntaxError")
    assert value_of(box, "kept") == 1


@pytest.mark.parametrize(
    ("code", "said", "restarts"),
    [
        ("while True: pass", "TimeoutError", True),
        ("import re; re.match('(a*)*b', 'a' * 99)", "TimeoutError", True),
        ("import time; time.sleep(1e6)", "TimeoutError", True),
        ("import select; select.select([], [], [], 1e6)", "TimeoutError", True),
        ("while True: ping()", "TimeoutError", True),
        ("while True:\n try: print('x' * 9999)\n except OSError: pass", "TimeoutError", True),
        ("input()", "EOFError", False),
        ("while True: print('x' * 9999)", "printed over 1 MiB", False),
        ("bytearray(1 << 30)", "MemoryError", False),
        ("held = []\nwhile True: held.append(bytes(1 << 16))", "MemoryError", True),
        ("def f(): f()\nf()", "RecursionError", False),
        ("x = []\nfor _ in range(400_000): x = [x]\nrepr(x)", "RecursionError", None),
        ("raise SystemExit", "SystemExit", False),
        ("import os; os._exit(3)", "status 3", True),
        ("import os; os.abort()", "crashed", True),
        ("'x' * (5 << 20)", "over 4 MiB", False),
        ("x = []; x.append(x); x", "over 100 levels", False),
        ("import os; os.read(5, 1)", "not a message", True),
        ("import os; os.write(5, bytes(5 << 20))", "sent the agent over 4 MiB", True),
        ("'" + "x" * (5 << 20) + "'", "over 4 MiB", False),
    ],
    ids=lambda given: str(given)[:40],
)
def test_runaway_code_comes_back_as_an_error_and_the_next_run_works(ctx, code, said, restarts):
    seconds = 0.5 if said == "TimeoutError" else 60
    with ctx.sandbox(tools={"ping": lambda: 1}, seconds=seconds, memory="96MiB") as box:
        while box.run("kept = open('note', 'w').write('stays')").restarted:
            pass  # on a busy machine, starting can take that long
        done = box.run(code)
        assert said in done.error
        assert len(done.stdout) <= 1 << 20
        assert (FRESH in done.error) == done.restarted
        assert restarts in (done.restarted, None)
        box.seconds = 60
        assert value_of(box, "'kept' in dir(), ping()") == [not done.restarted, 1]
        assert box.read("note") == b"stays"


def test_deep_native_recursion_spares_a_caller_with_a_small_stack(box):
    code = "import json, sys; sys.setrecursionlimit(10**8); json.loads('[' * 5_000_000)"
    usual = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert "RecursionError" in pool.submit(box.run, code).result().error
        assert threading.stack_size(128 << 10) == 128 << 10
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize(
    "message",
    [
        b"[" * 1_000_000,
        b'["' + b"]" * 500_000 + b'",' + b"[" * 500_000,
        b'["done", "\\ud800", null]',
        b'["done", {"$": 1}, null]',
        b'["done", ' + b"9" * 100_000 + b", null]",
        b'["done", 1, 2]',
        b'["call", "ping", {}, []]',
        b"\xff",
    ],
    ids=range(8),
)
def test_forged_message_ends_only_the_interpreter(box, message):
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)  # so that only our own check spares the stack
    try:
        done = box.run("import os; os.write(5, message); os.read(5, 1)", {"message": message})
    finally:
        sys.setrecursionlimit(usual)
    assert "not a message" in done.error
    assert value_of(box, "1") == 1


def test_timeout_of_one_sandbox_leaves_another_running(ctx):
    with ctx.sandbox(seconds=0.3) as hasty, ctx.sandbox() as patient, ThreadPoolExecutor() as pool:
        stopped = threading.Event()
        patient.tools["stopped"] = stopped.is_set
        running = pool.submit(patient.run, "while not stopped(): sum(range(10**6))\n'whole'")
        assert "TimeoutError" in hasty.run("while True: pass").error
        stopped.set()
        assert running.result().value == "whole"


def test_plain_data_crosses_both_ways(box):
    data = {"$": b"\0\xff", "$$x": [None, True, 2**80, -0.5, 'é"\\ud800[', {"$": "a"}], "": {}}
    box.tools["echo"] = lambda given: given
    assert box.run("echo(data)", {"data": data}).value == data
    converted = {1: (Decimal("0.10"), date(2026, 1, 2))}
    assert box.run("x", {"x": converted}).value == {"1": ["0.10", "2026-01-02"]}
    assert value_of(box, "[len, 1]") == ["<built-in function len>", 1]
    assert "same text" in box.run("{1: 1, '1': 2}").error
    assert "TypeError" in box.run("echo(object())").error
    with pytest.raises(TypeError, match="only plain data"):
        box.run("x", {"x": object()})


def test_tool_runs_on_the_callers_thread_and_its_failure_goes_to_the_code(box):
    class Refusal(PermissionError):
        pass

    def refuse():
        raise Refusal("not today")

    box.tools |= {
        "thread": threading.get_ident,
        "refuse": refuse,
        "leave": sys.exit,
        "undecodable": b"\xff".decode,
        "opaque": object,
        "large": lambda: "x" * (5 << 20),
        "again": lambda: box.run("1"),
        "close": box.close,
    }
    assert value_of(box, "thread()") == threading.get_ident()
    assert value_of(box, "try: refuse()\nexcept PermissionError as e: x = str(e)\nx") == "not today"
    kinds = {"leave": "SystemExit", "undecodable": "ValueError", "opaque": "TypeError"}
    kinds |= {"large": "ValueError", "again": "RuntimeError", "close": "RuntimeError"}
    for name, kind in kinds.items():
        assert box.run(f"{name}()").error.splitlines()[-1].startswith(kind)
    del box.tools["thread"]
    assert "NameError: there is no tool" in box.run("thread()").error


def test_interruption_reaches_the_agent_and_the_sandbox_recovers(box):
    def interrupt():
        raise KeyboardInterrupt

    box.tools["interrupt"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        box.run("interrupt()")
    assert value_of(box, "2") == 2


def test_code_sees_nothing_of_the_machine_or_the_agent(box, tmp_path, monkeypatch):
    (canary := tmp_path / "canary").write_text("canary")
    monkeypatch.setenv("CANARY", "canary")
    box.run("import gc, os, time")
    listings = value_of(box, "[sorted(os.listdir(name)) for name in ('.', '/', '/tmp', '/../..')]")
    assert listings == [["ledger.csv"], ["tmp", "usr", "work"], [], ["tmp", "usr", "work"]]
    assert value_of(box, "sorted(os.environ)") == ["HOME", "MPLBACKEND", "PYTHONTZPATH", "TMPDIR"]
    assert "FileNotFoundError" in box.run(f"open({str(canary)!r})").error
    assert "Error" in box.run(f"os.symlink({str(canary)!r}, 'link')").error
    assert "Error" in box.run("os.link('ledger.csv', 'link')").error
    assert not value_of(box, "[x for x in gc.get_objects() if type(x).__name__ == 'FakeContext']")
    now = value_of(box, "time.time_ns()")
    assert now % 1_000_000 == 0
    assert 0 < now <= time.time_ns()
    for name in ("link", str(canary), "../" * 9 + str(canary), "ledger.csv", "", "/tmp"):
        with pytest.raises(FileNotFoundError):
            box.read(name)


@pytest.mark.parametrize(
    "code",
    [
        "open('ledger.csv', 'a')",
        "open('ledger.csv', 'r+')",
        "os.open('ledger.csv', os.O_RDONLY | os.O_TRUNC)",
        "os.remove('ledger.csv')",
        "os.rename('ledger.csv', 'other')",
        "open('new', 'w').close(); os.replace('new', 'ledger.csv')",
        "os.rename('/work', '/tmp/work')",
        "os.remove('/usr/local/lib/python315.zip')",
        "open('/usr/local/lib/planted', 'w')",
    ],
)
def test_what_was_given_cannot_be_changed(box, code):
    assert "PermissionError" in box.run(f"import os; {code}").error
    assert value_of(box, "open('ledger.csv').read()") == LEDGER


def test_folders_and_bytes_can_be_given(ctx):
    files = {"all": "months", "year": "months/2026/", "a/one": "months/2026/3.csv", "b": b"own"}
    with ctx.sandbox(files=files) as box:
        held = "[open(f'year/{n}.csv', 'rb', 0) for n in range(9)]"
        box.run(f"held = {held}; [file.read(3) for file in held]")
        assert value_of(box, "[file.read() for file in held]") == [b"th %d" % n for n in range(9)]
        texts = value_of(box, "[open(name).read() for name in ('all/2026/1.csv', 'a/one', 'b')]")
        assert texts == ["month 1", "month 3", "own"]
        assert box.files() == []


def test_files_behave_as_ordinary_ones(box):
    code = """
import os, shutil, sqlite3, tempfile
os.makedirs('a/b')
for n in range(300): open(f'a/b/{n:0100}', 'w').close()
listed = len(os.listdir('a/b'))
with open('a/x', 'wb') as file:
    file.write(b'12345'); file.truncate(2); file.seek(4); file.write(b'!')
with open('a/x', 'ab') as file: file.write(b'?')
os.rename('a', 'c'); shutil.rmtree('c/b')
with tempfile.TemporaryFile() as file: file.write(b'gone')
with sqlite3.connect('db') as db: db.execute('create table t as select 7')
with open('own.py', 'w') as file: file.write('x = 3')
import own
listed, own.x, sqlite3.connect('db').execute('select * from t').fetchone()
"""
    assert value_of(box, code) == [300, 3, [7]]
    assert (box.files(), box.read("c/x")) == (["c/x", "db", "own.py"], b"12\0\0!?")
    for wrong in ("os.rename('c', 'c/d')", "os.rmdir('c')", "open('a\\nb', 'w')", "open('c/x/y')"):
        assert "Error: [Errno" in box.run(wrong).error


@pytest.mark.parametrize(
    "code",
    [
        "file = open('a', 'wb', 0)\nwhile True: file.write(bytes(1 << 20))",
        "open('a', 'wb').truncate(1 << 40)",
        "file = open('a', 'wb', 0); file.seek(1 << 40); file.write(b'x')",
        "for n in range(10_000): open(str(n), 'w').close()",
        "held = []\nwhile True:\n held.append(open('a', 'wb', 0)); os.remove('a')\n"
        " held[-1].write(bytes(1 << 20))",
    ],
    ids=["writing", "truncating", "seeking", "many", "nameless"],
)
def test_files_have_a_limit_and_their_room_comes_back(box, code):
    assert "No space left" in box.run(f"import os\n{code}").error
    box.run("held = file = None\nfor name in set(os.listdir()) - {'ledger.csv'}: os.remove(name)")
    assert value_of(box, "open('b', 'wb').write(bytes(31 << 20))") == 31 << 20


def test_moves_cannot_nest_folders_beyond_the_longest_path(box):
    code = """
import os
name = 'n' * 200
os.mkdir(name); open(f'{name}/file', 'w').close()
for _ in range(50):
    os.mkdir('next'); os.rename(name, f'next/{name}'); os.rename('next', name)
"""
    assert "too long" in (box.run(code).error or "")
    (name,) = box.files()
    assert value_of(box, f"open({name!r}).read()") == ""


def test_removing_files_while_listing_them_skips_none(box):
    code = """
import os
os.mkdir('d')
for n in range(300): open(f'd/{n:0100}', 'w').close()
for entry in os.scandir('d'):
    os.remove(entry.path); os.listdir('/tmp')
len(os.listdir('d'))
"""
    assert value_of(box, code) == 0


def test_open_folder_follows_a_move(box):
    code = """
import os
os.mkdir('old'); folder = os.open('old', os.O_RDONLY)
os.rename('old', 'new'); os.mkdir('old')
os.open('file', os.O_CREAT | os.O_WRONLY, dir_fd=folder)
"""
    value_of(box, code)
    assert box.files() == ["new/file"]


def test_usual_ways_to_copy_and_save_work(box):
    code = """
import os, pathlib, shutil, numpy as np, pandas as pd
os.mkdir('a'); shutil.copy2('ledger.csv', 'a'); shutil.copytree('a', 'b')
frame = pd.read_csv(pathlib.Path('b/ledger.csv').resolve())
frame.to_excel('x.xlsx'); frame.to_csv('x.csv.gz', mode='a'); np.save('x', frame.value)
len(pd.read_excel('x.xlsx')), len(pd.read_csv('x.csv.gz')), np.load('x.npy')
"""
    box.seconds = 120
    assert value_of(box, code) == [3, 3, [5, 7, 1]]


def test_given_file_can_be_put_in_an_archive(box):
    value_of(box, "from zipfile import ZipFile\nwith ZipFile('z', 'w') as z: z.write('ledger.csv')")
    assert value_of(box, "ZipFile('z').read('ledger.csv').decode()") == LEDGER


def test_writing_nothing_does_not_lengthen_a_file(box):
    value_of(box, "file = open('a', 'wb', 0); file.seek(9); file.write(b'')")
    assert box.read("a") == b""


def test_int_that_is_too_long_is_refused_and_the_variables_stay(box):
    done = box.run("import sys; sys.set_int_max_str_digits(0); -10**4300")
    assert "over 4300 digits" in done.error
    assert not done.restarted
    assert value_of(box, "10**4300 - 1") == 10**4300 - 1


@pytest.mark.parametrize(("item", "each"), [("[]", 2), ("{'a': 0}", 3), ("0", 1), ("'ab'", 1)])
def test_too_many_values_are_refused_and_the_variables_stay(box, item, each):
    box.tools["count"] = len
    fitting = 199_990 // each
    assert value_of(box, f"items = [{item}] * {fitting}; count(items)") == fitting
    for code in ("items + items[:20]", "count(items + items[:20])"):
        assert "over 200,000 values" in box.run(code).error
    assert value_of(box, "',:[\"' * 300_000") == ',:["' * 300_000


@pytest.mark.parametrize("item", [b"[[[]]],", b'"ab",', b'""'])
def test_forged_flood_of_values_costs_the_agent_little(box, item):
    box.run("import os; message = b'[\"done\",[' + item * 590_000 + b'0],null]'", {"item": item})
    tracemalloc.start()
    try:
        done = box.run("os.write(5, message); os.read(5, 1)")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "not a message" in done.error
    assert peak < 48 << 20


def test_missing_time_of_numpy_becomes_none(box):
    code = "import numpy as np; np.array([['NaT', '2026']], 'M8[D]'), np.timedelta64('NaT', 's')"
    assert value_of(box, code) == [[[None, "2026-01-01"]], None]


def test_sandboxes_share_nothing_and_a_dropped_one_leaves_nothing(ctx):
    draw = "import random; random.random()"
    first = ctx.sandbox()
    drawn = value_of(first, f"import json; json.left = open('/tmp/left', 'w'); {draw}")
    (thread,) = guests()
    del first
    thread.join(30)
    assert (guests(), Python.current.claims) == ([], {})
    with ctx.sandbox() as second:
        assert value_of(second, draw) != drawn
        left = "import json, os; hasattr(json, 'left'), os.listdir('/tmp')"
        assert value_of(second, left) == [False, []]
    with pytest.raises(ValueError, match="closed"):
        second.run("1")


def test_open_sandboxes_together_have_the_agents_memory(ctx, monkeypatch):
    ctx.sandbox().close()
    monkeypatch.setattr(Python.current, "memory", 256 << 20)
    gc.collect()
    with ctx.sandbox(), pytest.raises(MemoryError, match="allows them 256 MiB"):
        ctx.sandbox(memory="64MiB")
    with ctx.sandbox(memory="128MiB"), ctx.sandbox(memory=128 << 20) as box:
        assert "MemoryError" in box.run("bytes(128 << 20)").error


async def later():
    pass


@pytest.mark.parametrize(
    ("settings", "error", "said"),
    [
        ({"files": {"a": "missing"}}, FileNotFoundError, "no input 'missing'"),
        ({"files": {"../a": "ledger"}}, ValueError, "plain relative path"),
        ({"files": {"a": "ledger", "a/b": "ledger"}}, ValueError, "inside a file"),
        ({"files": {"a": 1}}, TypeError, "input's name or bytes"),
        ({"tools": {"a-b": len}}, ValueError, "must be a Python identifier"),
        ({"tools": {"later": later}}, TypeError, "is async"),
        ({"seconds": 0}, ValueError, "seconds"),
        ({"seconds": float("nan")}, ValueError, "seconds"),
        ({"memory": "1MiB"}, ValueError, "from '64MiB'"),
        ({"memory": "lots"}, ValueError, "from '64MiB'"),
    ],
)
def test_wrong_settings_are_refused_at_once(ctx, settings, error, said):
    with pytest.raises(error, match=said):
        ctx.sandbox(**settings)


def test_executor_keeps_only_the_first_final_answer(box):
    from strongroom_enclave.sandbox.smolagents import SandboxExecutor

    executor, taken = SandboxExecutor(box), []
    executor.send_tools({"final_answer": lambda answer: taken.append(answer) or answer})
    done = executor("for n in range(3):\n try: final_answer(n)\n except SystemExit: pass")
    assert (done.output, done.is_final_answer, taken) == (0, True, [0])


def test_code_agent_of_smolagents_runs_its_code_in_the_sandbox(box):
    from smolagents import ChatMessage, CodeAgent, Model, tool

    from strongroom_enclave.sandbox.smolagents import SandboxExecutor

    @tool
    def rate(currency: str) -> int:
        """Gives a rate.

        Args:
            currency: Its code.
        """
        return {"EUR": 2}[currency]

    steps = [
        "import sys; print(sys.platform, over); 1 / 0",
        "import os; os._exit(1)",
        "rows = open('ledger.csv').readlines()",
        "try: final_answer([len(rows) * rate(currency='EUR'), over])\nexcept Exception: pass\n"
        "open('after', 'w')",
    ]
    heard = []

    class Scripted(Model):
        def generate(self, messages, **options):
            heard.append(str(messages[-3:]))
            return ChatMessage("assistant", f"<code>\n{steps.pop(0)}\n</code>")

    agent = CodeAgent([rate], Scripted(), executor=SandboxExecutor(box), verbosity_level=-1)
    assert agent.run("Count.", additional_args={"over": 500}) == [8, 500]
    assert "wasi 500" in heard[1]
    assert "ZeroDivisionError" in heard[1]
    assert FRESH in heard[2]
    assert box.files() == []
