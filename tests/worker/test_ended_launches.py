"""What a broker does when a worker names launches that have ended."""

from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.execution.standing import Standing
from strongroom_host.broker.execution.workers import Place, Relay, Use, Worker
from strongroom_proto.v1.worker_pb2 import AttachRequest
from tests.site import fails
from tests.site.helpers import on_a_loop


def worker_with(count):
    worker = Worker(Actor("id", "name"), AttachRequest(), Standing(), embedded=False)
    places = [Place(worker, None, Use.RUN, lambda: None) for _ in range(count)]
    worker.places = {place.id: place for place in places}
    return worker, places


@on_a_loop
async def test_only_a_named_launch_whose_stream_has_not_come_is_given_up():
    worker, (arrived, lost, unnamed) = worker_with(3)
    worker.arrive(arrived.id, relay := Relay(None, None))
    worker.give_up([arrived.id, lost.id, "of-another-worker"])
    assert (lost.abandoned, lost.arrival.result()) == (True, None)
    assert not arrived.abandoned
    assert not relay.done.is_set()
    assert not unnamed.arrival.done()
    with fails("ACCESS_REFUSED", "no such enclave"):
        worker.arrive(lost.id, Relay(None, None))


@on_a_loop
async def test_flood_of_ids_is_not_read_to_its_end():
    worker, (place,) = worker_with(1)
    worker.give_up([""] * 10_000 + [place.id])
    assert not place.abandoned
