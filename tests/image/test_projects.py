"""Projects as people write them, and the libraries that analysts use, from their real wheels.

They are in one file to share a broker, which installs each of those large wheels only once.
"""

import json
import shutil

import pytest

from tests.index import serving
from tests.shared import downloaded_wheels, names_in, shared
from tests.site import project

pytestmark = [pytest.mark.each_backend, pytest.mark.slow]

# These may end in an error that names the cause.
CAUSES = {"deps-conda": "environment.yml", "mmap-two-writers": "only one writable map"}

LIBRARIES = ["duckdb", "numpy", "onnxruntime", "openpyxl", "pandas", "polars", "pyarrow"]
LIBRARIES += ["setuptools<81"]
LEDGER = b"payee,value\na,1\nb,2\na,4\n"
# y = x + x, for one float.
MODEL = bytes.fromhex(
    "0808 4202100d 3a35 0a0e0a01780a01781201792203416464 120167"
    "5a0f0a0178120a0a08080112040a020801 620f0a0179120a0a08080112040a020801"
)
USES = {
    "numpy": (
        """
        import numpy as np
        return {"x": np.linalg.solve(np.eye(2) * 2, np.array([2, 4])), "n": np.int64(3)}
        """,
        {"x": [1, 2], "n": 3},
    ),
    "pandas and zoneinfo": (
        """
        import pandas as pd, zoneinfo
        noon = pd.Timestamp("2026-07-01T12:00Z").tz_convert(zoneinfo.ZoneInfo("Europe/London"))
        return [pd.read_csv(ctx.open("data")).groupby("payee").value.sum().to_dict(), noon, pd.NaT]
        """,
        [{"a": 5, "b": 2}, "2026-07-01T13:00:00+01:00", None],
    ),
    "pyarrow": (
        """
        import pyarrow.compute, pyarrow.csv, pyarrow.parquet
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(ctx.path("data")), "/tmp/t.parquet")
        return pyarrow.compute.sum(pyarrow.parquet.read_table("/tmp/t.parquet")["value"]).as_py()
        """,
        7,
    ),
    "openpyxl": (
        """
        import openpyxl
        book = openpyxl.Workbook()
        book.active.append(["a", 1])
        book.save("/tmp/book.xlsx")
        return list(openpyxl.load_workbook("/tmp/book.xlsx").active.values)
        """,
        [["a", 1]],
    ),
    "polars": (
        """
        import polars as pl
        total = pl.scan_csv(ctx.path("data")).select(pl.sum("value")).collect().item()
        return [total, pl.thread_pool_size()]
        """,
        [7, 1],
    ),
    "duckdb": (
        """
        import duckdb
        total = duckdb.execute(f"select sum(value) from '{ctx.path('data')}'").fetchone()
        settings = "select current_setting('threads'), current_setting('memory_limit')"
        threads, memory = duckdb.execute(settings).fetchone()
        return [*total, threads, memory.endswith("MiB")]
        """,
        [7, 1, True],
    ),
    "pkg_resources": (
        """
        import numpy, pkg_resources
        found = pkg_resources.get_distribution("numpy").version == numpy.__version__
        return [found, pkg_resources.resource_exists("numpy", "version.py")]
        """,
        [True, True],
    ),
    "onnxruntime": (
        """
        import numpy as np, onnxruntime
        session = onnxruntime.InferenceSession("model.onnx")
        return session.run(None, {"x": np.array([21], np.float32)})
        """,
        [[42]],
    ),
}


@pytest.fixture(scope="module")
def index(site):
    with serving(downloaded_wheels()) as index:
        site.env["UV_DEFAULT_INDEX"] = index.url
        yield index


@pytest.mark.parametrize("name", names_in("cases/projects"))
def test_project_gives_its_expected_value(site, do, index, name):
    folder = site.folder / name
    shutil.copytree(shared(f"cases/projects/{name}"), folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    expected = json.loads((folder / "expected.json").read_text())
    if "result" not in expected:
        assert CAUSES[name] in do("agent", "add", folder, code=2).text
        return
    site.grant("", agent := do("agent", "add", folder, "--json")["name"])
    if expected.get("or_an_error"):
        assert CAUSES[name] in do("run", agent, code=1).text
    else:
        assert json.loads(do("run", agent).out) == expected["result"]


@pytest.fixture(scope="module")
def agent(site, index):
    folder = project(site.folder / "analyst", dependencies=LIBRARIES, files={"model.onnx": MODEL})
    added = site.json("agent", "add", folder)
    site.grant(site.dataset(LEDGER, "ledger"), added["name"])
    return added["name"]


@pytest.mark.parametrize("library", USES)
def test_library_works(site, agent, library):
    if site.workers()[0].jail != "bubblewrap":
        pytest.skip("bubblewrap does not work here, so there is no private /tmp")
    code, expected = USES[library]
    assert site.run(code, "ledger", agent).result == expected


def test_joblib_runs_as_many_threads_as_there_are_cpus(site, index):
    source = """
        import joblib, threading

        def main(ctx):
            together = threading.Barrier(3, timeout=20)
            places = joblib.Parallel(n_jobs=-1)(joblib.delayed(together.wait)() for _ in range(3))
            return sorted(places), joblib.effective_n_jobs(8)
    """
    folder = project(site.folder / "jobs", source, dependencies=["joblib"], cpus=3)
    site.grant("", agent := site.json("agent", "add", folder)["name"])
    assert site.run("", {}, agent).result == [[0, 1, 2], 3]
