import os

os.environ["GRPC_VERBOSITY"] = "NONE"
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.pop("STRONGROOM_PROFILE", None)

import fcntl
import json
import re
import shutil
import ssl
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from strongroom import StrongroomError
from strongroom_cli.main import main

pytest.register_assert_rewrite("tests.site", "tests.meddler", "tests.outside")

from tests import outside  # noqa: E402
from tests.shared import gramine  # noqa: E402
from tests.site import Site, free_port  # noqa: E402
from tests.stewards import seal  # noqa: E402

pytest_plugins = ["tests.folders"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Any other test that needs a broker counts as slow.
QUICK_WITH_A_BROKER = (
    "tests/release/",
    "tests/broker/test_runs.py",
    "tests/cli/test_main_job.py",
    "tests/gateway/test_calls.py",
)


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["process", "direct", "sgx"], help="Use only this one.")
    parser.addoption("--store", choices=["embedded", "cluster"], help="Use only this one.")
    parser.addoption("--sealed", action="store_true", help="Seal each broker, with two stewards.")
    parser.addoption("--collateral", help="For sgx: a JSON file of collateral for this machine.")
    parser.addoption(
        "--out-of-date", action="store_true", help="Simulate a machine that lacks Intel's patches."
    )


def pytest_configure(config):
    Site.out_of_date, Site.forks = config.getoption("out_of_date"), True
    Site.fills_in_names = config.getoption("sealed")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files with the heaviest tests go first, so that no core is idle at the end."""
    heavy = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in heavy)
    for item in items:
        if item.config.getoption("sealed") and (only := item.get_closest_marker("ordinary")):
            item.add_marker(pytest.mark.skip(reason=only.args[0]))
        is_quick = "template" not in item.fixturenames or item.nodeid.startswith(
            QUICK_WITH_A_BROKER
        )
        if not is_quick or "sealed_template" in item.fixturenames:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test that was written for an ordinary broker, and needs what a sealed one forbids."""
    try:
        return (yield)
    except (StrongroomError, AssertionError) as error:
        is_for_either = "template" in item.fixturenames and item.config.getoption("sealed")
        if is_for_either and (forbidden := re.search("On a sealed broker, .*", str(error))):
            pytest.skip(forbidden[0])
        raise


pytest_runtest_setup = pytest_runtest_call


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend")
        each = metafunc.definition.get_closest_marker("each_backend")
        names = [chosen] if chosen else ["process", "direct"] if each else ["process"]
        metafunc.parametrize("backend", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def stores(request):
    """The servers that a site moves to, or nothing if it stays embedded."""
    if request.config.getoption("store") == "cluster":
        return request.getfixturevalue("postgres"), request.getfixturevalue("s3")
    return ()


@pytest.fixture(scope="session")
def postgres():
    from tests.cluster.services import Postgres

    with closing(Postgres()) as server:
        yield server.start()


@pytest.fixture(scope="session")
def s3():
    from tests.cluster.services import S3

    with closing(S3()) as server:
        yield server.start()


@pytest.fixture(scope="module")
def backend(request):
    if request.param != "process":
        gramine()
    return request.param


@pytest.fixture(scope="session")
def template(request, tmp_path_factory, pytestconfig):
    """What `init` makes."""
    if pytestconfig.getoption("sealed"):
        return request.getfixturevalue("sealed_template")
    return made_once("ordinary", partial(initialised, pytestconfig), tmp_path_factory, pytestconfig)


@pytest.fixture(scope="session")
def sealed_template(tmp_path_factory, pytestconfig):
    """A sealed broker after its first start, with two stewards who are both needed."""
    return made_once("sealed", unlocked_once, tmp_path_factory, pytestconfig)


def made_once(name, make, tmp_path_factory, pytestconfig):
    """The first of pytest's processes to need a template makes it for all."""
    top = tmp_path_factory.getbasetemp()
    top = (top.parent if hasattr(pytestconfig, "workerinput") else top) / f"template-{name}"
    top.mkdir(exist_ok=True)
    with (top / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (top / "made").exists():
            make(Site(top))
            (top / "made").touch()
    return top / "home"


def unlocked_once(site):
    site.address = f"127.0.0.1:{free_port()}"
    public, private = (
        outside.make_ca(site.home / name) for name in (outside.PUBLIC_CA, outside.PRIVATE_CA)
    )
    usual = map(ssl.DER_cert_to_PEM_cert, ssl.create_default_context().get_ca_certs(True))
    (trusted := site.folder / "trusted.pem").write_text("".join([*usual, public.read_text()]))
    site.env["SSL_CERT_FILE"] = str(trusted)  # `init` measures the CAs that its machine trusts
    made = seal(site, 2, 2, "--destination-ca", private)
    try:
        site.launch()
        for steward in site.stewards:
            steward.start(made["steward_token"], "--approve", made["measurement"])
        site.wait_until_ready()
    finally:
        site.stop()
    keep_a_workers_cache(site)


def keep_a_workers_cache(site):
    """Each site's first run would otherwise spend seconds on fetching the base."""
    used = Site.copy_of(site.home, site.folder / "first-run", "process").start()
    try:
        used.run("", used.granted())
    finally:
        used.stop()
    shutil.rmtree(site.home / "workers", ignore_errors=True)
    (used.home / "workers").rename(site.home / "workers")


def initialised(pytestconfig, site):
    if pytestconfig.getoption("backend") != "sgx":
        site.cli("init", "--simulation")
        keep_a_workers_cache(site)
        return
    site.cli("init", "--gramine", "--listen", f"127.0.0.1:{free_port()}")
    collateral = Path(pytestconfig.getoption("collateral")).absolute()
    site.start("--no-worker").cli("collateral", "import", collateral)
    site.stop()


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores):
    """A running broker and worker, shared by the tests of one file.

    In a cluster the worker is another broker's, so every run and every stop crosses between them.
    """
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend).moved(*stores)
    try:
        with outside.reachable_by(site):
            yield site.start_behind() if stores else site.start()
    finally:
        site.stop()


@pytest.fixture
def own_site(template, tmp_path, backend, stores):
    """A broker that is not yet started, for a test that stops or damages it."""
    site = Site.copy_of(template, tmp_path, backend).moved(*stores)
    with outside.reachable_by(site):
        yield site
    site.stop()


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `strongroom` in this process, which spares a table of cases half a second each."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, site=None):
        monkeypatch.setenv("STRONGROOM_HOME", str(site.home if site else tmp_path))
        arguments = site.before_command(arguments) if site else arguments
        monkeypatch.setattr(sys, "argv", ["strongroom", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == code, out + err
        if site:
            site.after_command(arguments, code)
        return (
            json.loads(out) if "--json" in arguments else SimpleNamespace(text=out + err, out=out)
        )

    return run
