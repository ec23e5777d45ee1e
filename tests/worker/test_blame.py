"""A worker is not blamed for its broker's own failures, and cannot hide behind them."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from strongroom import StrongroomError
from strongroom_host.broker.store import advisory_locks
from strongroom_proto.v1 import broker_pb2, run_pb2
from tests.faults.links import Link
from tests.meddler import READ
from tests.site import Site, eventually, fails
from tests.worker.fake import Fake
from tests.worker.fleet import Pod, token_file
from tests.worker.test_containment import failing, occupied

pytestmark = pytest.mark.slow

ENOUGH_TO_BENCH = 3


@pytest.fixture
def site(template, tmp_path, backend):
    """Not yet started, and on its own disk, where a test can take files away."""
    site = Site.copy_of(template, tmp_path, backend, remote_simulated_workers=True)
    yield site
    site.stop()


@contextmanager
def missing(*paths):
    for path in paths:
        path.rename(path.with_suffix(".away"))
    yield
    for path in paths:
        path.with_suffix(".away").rename(path)


def unready(site):
    with site.connect() as broker:
        return broker.broker.GetStatus(broker_pb2.GetStatusRequest()).unready


def fail_to_launch(site, data, agent=None):
    for _ in range(ENOUGH_TO_BENCH):
        with fails("NO_WORKER", "could not launch"):
            site.run("", data, agent)


def test_image_that_the_broker_cannot_read_does_not_bench_a_worker(site):
    data = site.start("--no-worker").granted()
    with Pod(site, "--token-file", token_file(site)) as pod:
        pod.ready()
        with missing(site.home / "broker/images" / site.scripted().image):
            fail_to_launch(site, data)
        assert not site.workers()[0].benched
        assert site.run("return 1", data).result == 1


def test_asking_for_an_unreadable_image_excuses_no_other_launch(site):
    data, broken = site.start("--no-worker").granted(), site.agent(files={"other": b"image"})
    site.grant(data, broken)
    refusals = []

    def hiding(fake, order):
        try:
            fake.fetch(broken.image, broken.image)
        except StrongroomError as error:
            refusals.append(error.code.name)
        with suppress(StrongroomError):  # nor does a refusal that it has brought on itself
            fake.relay("no such enclave")
        failing(fake, order)

    with missing(site.home / "broker/images" / broken.image), Fake(site, hiding) as fake:
        fail_to_launch(site, data, broken)
        assert not fake.status.benched
        fail_to_launch(site, data)
        assert fake.status.benched
    assert refusals == ["STORAGE_FAILED"] * 2 * ENOUGH_TO_BENCH


def test_stream_refused_while_the_database_was_away_does_not_count(site, postgres, s3):
    with closing(Link(postgres.port)) as link:
        site.moved(postgres, s3).configure(database=postgres.settings(site.database, link.port))
        data = site.start("--no-worker").granted()
        with Fake(site) as fake, site.connect() as broker:

            def launch():
                request = run_pb2.CreateRunRequest(spec=site.spec("", data))
                run_id = broker.runs.CreateRun(request).run.id
                eventually(lambda: site.record(run_id).worker and fake.orders)
                return run_id, fake.orders.pop()

            def fail(run_id, order):
                failing(fake, order)
                assert site.ended(run_id).error.reason == "NO_WORKER"

            launches = [launch() for _ in range(ENOUGH_TO_BENCH)]
            with link.trapped(False, lambda *_: True), fails("STORAGE_FAILED"):
                fake.relay(launches[0][1].enclave_id)
            for launched in launches:
                fail(*launched)
            assert not fake.status.benched
            eventually(lambda: not unready(site))
            for _ in range(ENOUGH_TO_BENCH):
                fail(*launch())
            assert fake.status.benched
        site.stop()


def test_launch_that_was_slow_while_the_database_hung_does_not_count(site, postgres, s3):
    site.data = site.moved(postgres, s3).start("--slots", "2").granted()
    with occupied(site), Fake(site) as fake, ThreadPoolExecutor(1) as pool:
        running = pool.submit(site.run, "return 1", site.data)
        eventually(lambda: fake.orders)
        with postgres.connect(site.database) as database:
            database.execute(f"SELECT pg_advisory_lock({advisory_locks.WRITING})")
            eventually(lambda: unready(site))
            time.sleep(2)  # in which the launch is excused, and becomes slow
        assert running.result().result == 1
        assert not fake.status.benched


def test_runs_lost_to_a_file_that_the_broker_cannot_read_do_not_count(site):
    callers = [site.start("--no-worker").identity("caller").name, site.identity("caller").name]
    data = site.dataset()
    for caller in callers:
        site.grant(data, site.scripted(), caller=caller)
    with Pod(site, "--token-file", token_file(site)) as pod:
        pod.ready()
        with missing(*(site.home / "broker/datasets").glob("[0-9a-f]" * 64)):
            for caller in callers * ENOUGH_TO_BENCH:
                with fails("DATA_CORRUPT", "broker cannot read"):
                    site.run(READ, data, profile=caller)
        assert not site.workers()[0].benched
