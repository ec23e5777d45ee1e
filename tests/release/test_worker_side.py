"""What a worker can do to an image, and what it can see."""

import base64
import os
import time
from contextlib import contextmanager

import pytest

from strongroom_host.jail.cell import Cell
from strongroom_wire.frames import Kind
from tests.meddler import assert_nothing_released, before
from tests.site import eventually, fails


def spoil(path, how):
    if how != "added":
        path.unlink()
    if how != "deleted":
        path.with_name("extra.py" if how == "added" else path.name).write_text("VALUE = 'evil'")


@pytest.fixture(scope="module")
def agent(site):
    """The script agent, with files to spoil. It may run on a task alone."""
    files = {"checks.py": "VALUE = 'checked'", "blocklist.txt": "x", "lists/blocked.txt": "abc"}
    site.grant("", agent := site.agent(files=files))
    return agent


@pytest.fixture
def files(meddler, agent):
    """The worker's copy of that agent's image."""
    return meddler.images.get(agent.image).files


@pytest.fixture
def unchecked(meddler, files, monkeypatch):
    """As under SGX, where the host lists folders and nothing outside checks the image."""
    monkeypatch.setattr(meddler.images, "check", lambda image: None)
    return files


@contextmanager
def moved(meddler, path, to=None):
    """The worker takes the file from its place after the enclave has been measured."""
    to = to or meddler.site.folder / "away"
    try:
        with meddler.working(down=before(Kind.OFFER, lambda: path.rename(to))):
            yield
    finally:
        to.rename(path)


@pytest.mark.parametrize("how", ["changed", "deleted", "added"])
@pytest.mark.parametrize("when", ["before launch", "after measuring"])
def test_image_file_spoiled_on_the_worker_gives_no_result(site, meddler, agent, files, when, how):
    code = """
        try:
            import checks
            return checks.VALUE
        except BaseException:
            return "skipped"
    """
    path = files / "app/checks.py"
    meddling = {"down": before(Kind.OFFER, lambda: spoil(path, how))}
    if when == "before launch":
        meddling = spoil(path, how) or {}
    with meddler.working(**meddling), fails("IMAGE_CHANGED") as caught:
        site.run(code, {}, agent)
    if when == "before launch":
        assert_nothing_released(site, meddler, caught)
    with meddler.working():
        assert site.run(code, {}, agent).result == "checked"


def test_change_in_place_is_seen_though_hashes_are_cached(site, meddler):
    agent, data = site.agent("def main(ctx): return 'in place'"), site.dataset()
    site.grant(data, agent)
    path = meddler.images.get(agent.image).files / "app/agent.py"
    eventually(lambda: time.time() - path.stat().st_ctime > 1.1)
    meddler.images.get(agent.image)
    times = path.stat()
    path.chmod(0o755)
    path.write_text(path.read_text().replace("in place", "replaced"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with meddler.working(), fails("IMAGE_CHANGED"):
        site.run("", data, agent)


def test_runtime_itself_goes_by_the_measured_list(site, meddler, agent, unchecked):
    code = """
        try:
            import checks
        except BaseException:
            pass
        try:
            import extra
        except ImportError:
            return "only what was measured"
    """
    path = unchecked / "app/checks.py"
    with moved(meddler, path), fails("AGENT_CRASHED"):
        site.run(code, {}, agent)
    with meddler.working(down=before(Kind.OFFER, lambda: spoil(path, "added"))):
        assert site.run(code, {}, agent).result == "only what was measured"
    path.with_name("extra.py").unlink()


@pytest.mark.parametrize("hidden", ["app/blocklist.txt", "sbom.cdx.json"])
def test_data_file_hidden_later_is_fatal_and_not_absent(site, meddler, agent, unchecked, hidden):
    code = f"""
        import os
        os.listdir("..") and os.listdir(".")  # makes Gramine forget a file that it has seen
        try:
            open("../{hidden}")
        except OSError:
            return "absent"
    """
    with moved(meddler, unchecked / hidden), fails("AGENT_CRASHED"):
        site.run(code, {}, agent)


@pytest.mark.each_backend
@pytest.mark.parametrize(
    ("hidden", "use"),
    [
        ("lib/libsqlite3.so*", "import sqlite3"),
        ("python/lib/_sqlite3.*", "import sqlite3"),
        ("lib/libgomp.so*", "ctypes.CDLL('libgomp.so.1')"),
        ("packs/tzdata.data.0", "zoneinfo.ZoneInfo('Asia/Tokyo')"),
        ("app/pyproject.toml", "open('pyproject.toml')"),
    ],
    ids=["needed library", "extension", "ctypes", "time zones", "file already seen"],
)
def test_hidden_file_is_fatal_whoever_opens_it(site, meddler, agent, unchecked, hidden, use):
    if not (paths := [*unchecked.glob(hidden)]):
        pytest.skip("this Python has it built in")
    code = f"""
        import ctypes, zoneinfo
        try:
            {use}
        except Exception:
            return "absent"
    """
    with moved(meddler, paths[0]), fails("AGENT_CRASHED"):
        site.run(code, {}, agent)


@pytest.mark.each_backend
def test_host_cannot_change_what_exists(site, meddler, agent, unchecked):
    folder = unchecked / "app/lists"
    code = """
        import glob, os, pathlib
        path = pathlib.Path("lists/blocked.txt")
        listed = os.listdir("lists"), glob.glob("*/*"), [*map(str, path.parent.iterdir())]
        return path.exists(), path.stat().st_size, os.access(path, os.R_OK), listed
    """
    with moved(meddler, folder / "blocked.txt", to=folder / "other.txt"):
        *seen, listed = site.run(code, {}, agent).result
    assert seen == [True, 3, True]
    assert listed == [["blocked.txt"], ["lists/blocked.txt"], ["lists/blocked.txt"]]


@pytest.mark.each_backend
def test_gramine_lists_the_agents_files_to_native_code_without_the_host(
    site, meddler, agent, unchecked
):
    if site.backend == "process":
        pytest.skip("only Gramine keeps a list of its own")
    with moved(meddler, unchecked / "app/lists/blocked.txt"):
        listed = site.run("import os; return os.listdir.__wrapped__('lists')", {}, agent).result
    assert listed == ["blocked.txt"]


@pytest.mark.each_backend
def test_clock_is_the_brokers_and_not_the_hosts(site, meddler):
    """The broker's word is held up on its way, so a clock that goes by it is behind the host's."""
    source = """
        import datetime, time

        def lags():
            host = time.time.__wrapped__()
            clocks = time.time(), datetime.datetime.now().timestamp(), time.mktime(time.gmtime())
            return [host - clock > 0.5 for clock in clocks]

        imported = lags()

        def main(ctx):
            return {"imported": imported, "running": lags()}
    """
    site.grant("", agent := site.agent(source))
    for kind, when in ((Kind.CHALLENGE, "imported"), (Kind.MESSAGE, "running")):
        with meddler.working(down=before(kind, lambda: time.sleep(1))):
            assert site.run("", {}, agent).result[when] == [True] * 3, when


def test_hidden_data_file_stops_the_runtime_from_starting(site, meddler, agent, unchecked):
    away = (path := unchecked / "app/blocklist.txt").rename(site.folder / "away")
    with meddler.working(), fails("NO_WORKER", "could not launch"):
        site.run("return 1", {}, agent)
    away.rename(path)
    assert not meddler.sent


def test_canaries_show_nowhere_but_to_whom_policy_permits(site, meddler, monkeypatch, caplog):
    places = ("data", "task", "print", "native", "trace", "result")
    canary = {place: f"CANARY-{place}-{os.urandom(8).hex()}" for place in places}
    caller = site.identity("caller").name
    data = site.granted(canary["data"].encode() * 5000, caller=caller)
    site.grant(data, site.scripted())
    code = f"""
        import ctypes  # {canary["task"]}
        print({canary["print"]!r}, flush=True)
        ctypes.CDLL(None).write(2, {canary["native"].encode()!r}, {len(canary["native"])})
        print(ctx.open("data").read(100), ctx.path("data"))
    """
    raising, returning = (
        f"{code}    {line}"
        for line in (f"raise ValueError({canary['trace']!r})", f"return {canary['result']!r}")
    )
    seen, cells = [], []
    confine = Cell.confine
    monkeypatch.setattr(Cell, "confine", lambda cell: (cells.append(cell), confine(cell)))

    def look():
        seen.append(cells[-1].launch_errors().encode())
        for name in ("cmdline", "environ"):
            with open(f"/proc/{cells[-1]._pid}/{name}", "rb") as file:
                seen.append(file.read())

    with meddler.working(up=before(Kind.MESSAGE, look, 3)):
        with fails("AGENT_FAILED") as theirs:
            site.run(raising, data, profile=caller)
        with fails("AGENT_FAILED", canary["trace"]) as own:
            site.run(raising, data)
        assert site.run(returning, data, idempotency_key=canary["task"]).result == canary["result"]
    logs = site.read(own.value.run_id, "diagnostics").decode()
    assert all(canary[place] in logs for place in ("data", "print", "native", "trace"))
    with fails("POLICY_REFUSED") as refusal:
        site.read(theirs.value.run_id, "diagnostics", caller)

    assert len(seen) == 9
    seen += [frame.body for frame in meddler.sent + meddler.received]
    seen += [
        it.encode() for it in (caplog.text, site.output, repr(theirs.value), repr(refusal.value))
    ]
    seen += [site.record(it.value.run_id).SerializeToString() for it in (theirs, own)]
    files = {path.stat().st_ino: path for path in site.home.rglob("*") if path.is_file()}
    seen += [path.read_bytes() for path in files.values()]
    for text in canary.values():
        forms = text.encode(), text.encode().hex().encode(), base64.b64encode(text.encode())[:-4]
        assert not any(form in place for form in forms for place in seen), text
