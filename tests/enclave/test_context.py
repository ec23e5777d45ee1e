"""The agent API, from inside a real enclave."""

import codecs
import random
from datetime import UTC, datetime

import pytest

from tests.site import fails

pytestmark = pytest.mark.each_backend

TEXT = "name,value\r\nZo\u00eb \u20ac,5\r\n"
ROWS = "import csv; return list(csv.DictReader(ctx.open('data')))"


@pytest.fixture(scope="module")
def data(site):
    return site.granted({"a.csv": "A", "2026/01.csv": "B", "2026-notes": "C", "empty": ""})


def test_text_as_people_save_it(site):
    saved = {
        "utf-8": (TEXT.encode(), {"mode": "r"}),
        "utf-8 with a mark": (TEXT.encode("utf-8-sig"), {}),
        "utf-8 with a mark, and named": (TEXT.encode("utf-8-sig"), {"encoding": "utf-8"}),
        "utf-16": (TEXT.encode("utf-16"), {}),
        "utf-16-be": (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), {}),
        "utf-16 with no mark": (TEXT.encode("utf-16-le"), {}),
        "utf-32": (TEXT.encode("utf-32"), {}),
        "carriage returns": (TEXT.replace("\r\n", "\r").encode(), {}),
        "cp1252": (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
    }
    code = f"""
        import csv
        opening = { {name: how for name, (_, how) in saved.items()} }
        files = {{name: ctx.open("data/" + name, **how) for name, how in opening.items()}}
        return {{name: list(csv.DictReader(file)) for name, file in files.items()}}
    """
    data = site.granted({name: content for name, (content, _) in saved.items()})
    rows = [{"name": "Zo\u00eb \u20ac", "value": "5"}]
    assert site.run(code, data).result == dict.fromkeys(saved, rows)


def test_line_endings_are_translated_unless_told(site):
    code = "return [ctx.open('data').read(), ctx.open('data', newline='').read()]"
    assert site.run(code, site.granted(b"a\r\nb")).result == ["a\nb", "a\r\nb"]


def test_text_in_an_unnamed_encoding_is_an_error_that_names_the_remedy(site):
    with fails("AGENT_FAILED", "UnicodeDecodeError") as caught:
        site.run(ROWS, site.granted(TEXT.encode("cp1252")))
    assert b"encoding='cp1252'" in site.read(caught.value.run_id, "diagnostics")


def test_binary_mode_seeks_across_chunks_and_appends(site):
    generator = random.Random(2)
    content = generator.randbytes(3 << 20)
    name = site.granted(b"", max_result_bytes=16 << 20)
    for end in (65536, 65537, 2_000_000, len(content)):
        site.dataset(content[:end], name, append=True)
    starts = [0, 65535, 65536, 1_999_999, len(content) - 1, len(content), len(content) + 9]
    starts += [generator.randrange(len(content)) for _ in range(20)]
    code = f"""
        file, pieces = ctx.open("data", "rb"), []
        for start in {starts}:
            file.seek(start)
            pieces.append(file.read(70_000))
        assert file.seek(-5, 2) == file.tell() == {len(content) - 5}
        return b"".join(pieces) + file.read() + ctx.open("data", "rb").read()
    """
    expected = b"".join(content[at : at + 70_000] for at in starts) + content[-5:] + content
    assert site.run(code, name).result == expected


def test_threads_read_at_once(site):
    files = {f"f{n}": bytes([n]) * 1_500_000 for n in range(6)}
    code = """
        from concurrent.futures import ThreadPoolExecutor
        read = lambda name: sorted(set(ctx.open(name, "rb").read()))
        return list(ThreadPoolExecutor(6).map(read, ctx.files("data")))
    """
    assert site.run(code, site.granted(files)).result == [[n] for n in range(6)]


def test_folder_is_listed_and_opened_by_path(site, data):
    code = "return [ctx.files('data/2026'), {it: ctx.open(it).read() for it in ctx.files('data')}]"
    whole = {"data/2026-notes": "C", "data/2026/01.csv": "B", "data/a.csv": "A", "data/empty": ""}
    assert site.run(code, data).result == [["data/2026/01.csv"], whole]


def test_path_gives_files_under_their_own_names(site, data):
    if site.workers()[0].jail != "bubblewrap":
        pytest.skip("bubblewrap does not work here, so there is no private tmpfs")
    code = """
        top, one = ctx.path("data"), ctx.path("one")
        copied = {str(it.relative_to(top)): it.read_text() for it in top.rglob("*.csv")}
        return [copied, one.name, one.read_text(), ctx.path("data/2026/01.csv").name]
    """
    result = site.run(code, {"data": data, "one": site.granted(b"D")}).result
    assert result == [{"a.csv": "A", "2026/01.csv": "B"}, "a.csv", "D", "01.csv"]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("open('ledger')", "no input 'ledger'.*--input ledger=DATASET"),
        ("open('data')", "IsADirectoryError.*ctx.files"),
        ("open('data/../data/a.csv')", "FileNotFoundError"),
        ("open('data/a.csv', 'w')", "read-only"),
        ("path('data/missing')", "FileNotFoundError"),
    ],
)
def test_mistakes_are_explained(site, data, call, said):
    with fails("AGENT_FAILED", said):
        site.run(f"ctx.{call}", data)


def test_now_is_the_brokers_time_in_utc(site, data):
    before = datetime.now(UTC)
    now = datetime.fromisoformat(site.run("return ctx.now", data).result)
    assert before <= now <= datetime.now(UTC)


def test_main_may_be_async(site, data):
    source = """
        import asyncio

        async def main(ctx):
            await asyncio.sleep(0.01)
            return await asyncio.to_thread(ctx.open("data/a.csv").read)
    """
    site.grant(data, agent := site.agent(source))
    assert site.run("", data, agent).result == "A"


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("b'\\x00\\xff'", b"\x00\xff"),
        ("b''", b""),
        ("None", None),
        ("[10**30, '\\u20ac', (1.5, True), float('nan')]", [10**30, "\u20ac", [1.5, True], None]),
        ("{date(2026, 1, 2): Decimal('0.10')}", {"2026-01-02": "0.10"}),
        ("datetime(2026, 1, 2, 3, tzinfo=ZoneInfo('Asia/Tokyo'))", "2026-01-02T03:00:00+09:00"),
    ],
)
def test_results(site, data, expression, result):
    imports = "from datetime import date, datetime\nfrom decimal import Decimal\n"
    assert (
        site.run(f"{imports}from zoneinfo import ZoneInfo\nreturn {expression}", data).result
        == result
    )


@pytest.mark.parametrize(
    "expression", ["{1, 2}", "[b'x']", "float('inf')", "{(1, 2): 3}", "{1: 0, '1': 0}"]
)
def test_result_that_is_not_json_is_named(site, data, expression):
    with fails("RESULT_INVALID", "not JSON"):
        site.run(f"return {expression}", data)


def test_console_cannot_reach_the_channel(site, data):
    code = """
        import os, sys
        print("one")
        os.write(1, b"\\x08\\xff\\xff\\xff\\xff")
        print("x" * 1_000_000, file=sys.stderr)
        os.write(2, b"last")
        return sys.stdin.read()
    """
    run = site.run(code, data)
    logs = site.read(run.run_id, "diagnostics")
    assert (run.result, len(logs), logs[-6:]) == ("", 256 << 10, b"x\nlast")


@pytest.mark.parametrize(
    ("code", "reason", "words"),
    [
        ("raise SystemExit(3)", "AGENT_FAILED", "raised"),
        ("import os; os._exit(42)", "AGENT_CRASHED", "ended without a result"),
        ("import ctypes; ctypes.string_at(0)", "AGENT_CRASHED", "native code.*SIGSEGV"),
        ("import os; os.abort()", "AGENT_CRASHED", "native code.*SIGABRT"),
    ],
)
def test_abrupt_endings(site, data, code, reason, words):
    with fails(reason, words):
        site.run(code, data)


def test_exception_is_reported_even_if_the_agent_hides_a_standard_module(site, data):
    site.grant(data, agent := site.agent(files={"token.py": "", "tokenize.py": "1 / 0"}))
    with fails("AGENT_FAILED", "KeyError"):
        site.run("raise KeyError", data, agent)


def test_thread_left_running_does_not_hold_the_result_back(site, data):
    code = (
        "import threading, time; threading.Thread(target=time.sleep, args=[600]).start(); return 1"
    )
    assert site.run(code, data).result == 1


def test_standard_library_is_whole_and_nothing_else_is_there(site, data):
    code = """
        import bz2, decimal, hashlib, importlib.util, inspect, json, lzma, sqlite3, ssl
        assert "def loads" in inspect.getsource(json.loads)
        import typing  # which is imported before the runtime can read packs
        assert "def cast" in inspect.getsource(typing.cast) in inspect.getsource(typing)
        assert sqlite3.connect(":memory:").execute("select 1").fetchone() == (1,)
        names = ("grpc", "pydantic", "strongroom_host", "strongroom_wire.age.keys")
        return [name for name in names if importlib.util.find_spec(name)]
    """
    assert site.run(code, data).result == []


def test_package_that_start_up_imported_is_whole_after_a_reload(site, data):
    code = "import importlib; importlib.reload(importlib); import importlib.simple; return 1"
    assert site.run(code, data).result == 1


def test_time_zones_load_and_a_library_that_never_could_is_an_ordinary_error(site, data):
    code = """
        import ctypes, datetime, zoneinfo
        errors = []
        for name in ("libcuda.so.1", "/tmp/libc.so.6", "_rust.abi3.so", "../index.tsv"):
            try:
                ctypes.CDLL(name)
            except OSError:
                errors.append(name)
        summer = datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/London"))
        return [len(errors), summer.tzname(), "Etc/GMT+1" in zoneinfo.available_timezones()]
    """
    assert site.run(code, data).result == [4, "BST", True]
