"""A dishonest worker: the real launcher, jail and enclave, with a test standing on the wire."""

import os
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import grpc
from cryptography.hazmat.primitives.serialization import load_der_private_key

from strongroom_attestation.simulation.processor import Processor
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_host.worker import backends
from strongroom_host.worker.enclave import Enclave
from strongroom_host.worker.images import Images
from strongroom_proto.v1 import agent_pb2, worker_pb2, worker_pb2_grpc
from strongroom_proto.v1.worker_pb2 import Frame
from strongroom_wire.frames import Kind
from tests.site import BEST_JAIL, eventually

DATA = os.urandom(400_000)
READ = "return len(ctx.open('data', 'rb').read())"


def at(kind, change, nth=1):
    """Puts `change(frame)`, a list, in place of the nth frame of a kind."""

    def rewrite(frames):
        seen = 0
        for frame in frames:
            seen += frame.kind == kind
            yield from change(frame) if frame.kind == kind and seen == nth else [frame]

    return rewrite


def body(edit):
    return lambda frame: [Frame(kind=frame.kind, body=edit(frame.body))]


def before(kind, act, nth=1):
    return at(kind, lambda frame: (act(), [frame])[1], nth)


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def assert_nothing_released(site, meddler, caught):
    assert {frame.kind for frame in meddler.received} <= {Kind.CHALLENGE, Kind.OFFER}
    kinds = [entry["kind"] for entry in site.log(caught.value.run_id)]
    assert "run.released" not in kinds
    assert kinds[-1] in ("run.refused", "run.failed")


def faithfully(frames):
    return frames


def repeated(claims, over):
    yield claims
    while not over.wait(1):
        yield claims


def warm_cache(site, folder):
    """Gives another worker the embedded one's blobs, so that it need not download the base."""
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    for blob in site.home.glob("workers/embedded-worker/blobs/" + "[0-9a-f]" * 64):
        os.link(blob, folder / "blobs" / blob.name)
    return folder


class Responses:
    def __init__(self, call, frames):
        self.add_done_callback, self._frames = call.add_done_callback, frames

    def __iter__(self):
        return (worker_pb2.RelayResponse(frame=frame) for frame in self._frames)


class Meddler:
    def __init__(self, site):
        self.site, self.name = site, site.identity("worker").name
        self.broker, self._author = site.connect(self.name), site.connect()
        self.stub = worker_pb2_grpc.WorkerServiceStub(self.broker.channel)
        self.jail = Jail.prepare(JailKind(BEST_JAIL))
        self.backend = backends.prepare(site.backend, self.jail.kind)
        cache = warm_cache(site, site.home / "workers" / self.name)
        self.images = Images(cache, self._download)
        self.processor = None

    @contextmanager
    def working(self, up=faithfully, down=faithfully, report=None, quote=None, launch=None):
        """`up` and `down` rewrite streams of frames. `report` changes what is quoted."""
        self.sent, self.received, self.orders = [], [], []
        self._up, self._down, self._report, self._quote = up, down, report or {}, quote
        self._launch = launch or (lambda order: order)
        claims = worker_pb2.AttachRequest(backend=self.backend.name, jail=BEST_JAIL, slots=1)
        stream = self.stub.Attach(repeated(claims, over := threading.Event()))
        thread = threading.Thread(target=self._serve, args=[stream], daemon=True)
        thread.start()
        eventually(self._attached)
        try:
            yield self
        finally:
            stream.cancel()
            over.set()
            thread.join(30)
            eventually(lambda: not self._attached())

    def quote(self, report):
        if self._quote:
            return self._quote(report)
        return self.processor.quote(replace(report, **self._report))

    def Relay(self, events):
        def upward():
            yield next(events)
            stops = []

            def frames():
                for event in events:
                    if event.HasField("stop"):
                        stops.append(event)
                    else:
                        self.sent.append(event.frame)
                        yield event.frame

            yield from (worker_pb2.RelayRequest(frame=frame) for frame in self._up(frames()))
            yield from stops

        call = self.stub.Relay(upward())

        def downward():
            for response in call:
                self.received.append(response.frame)
                yield response.frame

        return Responses(call, self._down(downward()))

    def _attached(self):
        return any(it.name == self.name for it in self.site.workers())

    def _serve(self, stream):
        with suppress(grpc.RpcError):
            for order in stream:
                if order.HasField("platform"):
                    key = load_der_private_key(order.platform.pck_key, None)
                    self.processor = Processor(key, order.platform.pck_chain)
                elif order.HasField("launch"):
                    self.orders.append(order.launch)
                    launch = self._launch(order.launch)
                    Enclave(launch, self.backend, self.jail, self.images, self).serve(self)

    def _download(self, image, digest):
        """As an author, since tests want images that no worker has been told to launch."""
        request = agent_pb2.DownloadImageFileRequest(sha256=digest)
        return (it.data for it in self._author.agents.DownloadImageFile(request))
