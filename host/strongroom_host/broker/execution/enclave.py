"""The broker's end of one enclave's channel. All that arrives is hostile until shown otherwise."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from strongroom_attestation.policy.question import Input
from strongroom_host.blobs import Blobs
from strongroom_host.broker import clock
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.runs import attestation
from strongroom_host.broker.core.runs.attestation import Challenge
from strongroom_host.broker.core.runs.release import Content, Outcome, ReadyEnclave, Release
from strongroom_host.broker.core.transaction import BROKER, Actor
from strongroom_host.broker.data.files import InputFiles, of_inputs, read_chunks, read_together
from strongroom_host.broker.data.output_drafts import Drafts
from strongroom_host.broker.execution import errors, failures
from strongroom_host.broker.execution.collateral_supply import with_collateral
from strongroom_host.broker.execution.gateway import Gateway
from strongroom_host.broker.execution.stream import Stream
from strongroom_host.broker.execution.workers import Place
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.collateral_source import Supply
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_proto.v1.run_pb2 import FORMAT_BYTES, FORMAT_JSON
from strongroom_wire import handshake, statement
from strongroom_wire.age.payload import SEALED_CHUNK, chunk_count
from strongroom_wire.channel import MAX_CHUNKS, MAX_DIAGNOSTICS, MAX_RESULT, MAX_TOGETHER, Message
from strongroom_wire.frames import MAX_BODY, Frame, Kind, ProtocolError

_RAISED = {"failed", "library", "memory", "disk", "processes"}  # by the agent, as an exception
_FORMATS = {"json": FORMAT_JSON, "bytes": FORMAT_BYTES}

_DRAINED = Code.SESSION_ENDED, "Its worker is shutting down or reconnecting."
_DIED = Code.SESSION_ENDED, "Its enclave ended between calls."
LAUNCH_SECONDS = 120  # the worker may have the image to fetch
_SLOW_LAUNCH = Code.NO_WORKER, f"The worker gave no attested enclave within {LAUNCH_SECONDS} s."
_MAX_READS = 2048  # more than an agent can have threads
_SMALL = 16 << 10  # is checked sooner than a thread could be woken

_Read = Callable[[Blobs], bytes]  # gives the ciphertext that an enclave asked for


def _is_json(result: bytes) -> bool:
    try:
        json.loads(result.decode(), object_pairs_hook=len, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


async def _is_well_formed(status: str, data: bytes) -> bool:
    if status != "json":
        return status == "bytes"
    return _is_json(data) if len(data) <= _SMALL else await asyncio.to_thread(_is_json, data)


@asynccontextmanager
async def within(
    seconds: float | None, otherwise: tuple[Code, str]
) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as limit:
            yield limit
    except TimeoutError:
        raise StrongroomError(*otherwise) from None


class Attester(NamedTuple):
    """What the broker needs to attest an enclave, and to open a channel to it."""

    store: Store
    keys: Keys
    supply: Supply


class Enclave:
    def __init__(self, attester: Attester, place: Place) -> None:
        self._attester, self.place = attester, place
        self._store, self._keys = attester.store, attester.keys
        self.loaded = False
        self.launch_seconds: float | None = None  # from its order until it was loaded
        self.delivered: bool | None = None  # an outcome, for the last task that it was sent
        self.import_failure: Outcome | None = None
        self._files: InputFiles | None = None
        self._outbox: asyncio.Queue[Frame | _Read] = asyncio.Queue()
        self._reads = 0  # that are in the outbox
        self._writing: asyncio.Task[None] | None = None
        self._next: asyncio.Future[pb.RelayRequest | None] | None = None
        self._on_event: Callable[[], None] | None = None
        self._on_failure: Callable[[BaseException], None] = lambda _: None

    @property
    def worker(self) -> dict[str, str]:
        worker = self.place.worker
        return {
            "worker": worker.actor.name,
            "backend": worker.claims.backend,
            "jail": worker.claims.jail,
        }

    @property
    def ready(self) -> ReadyEnclave:
        return ReadyEnclave(self._attested, self.worker)

    @property
    def seconds_left(self) -> float:
        """Until its quote is too old for a release."""
        age = clock.now() - self._attested.challenge.issued
        return self._store.settings.attestation_seconds - age.total_seconds()

    @property
    def disturbance(self) -> StrongroomError:
        """Why its rest has ended."""
        return StrongroomError(*_DRAINED if self.place.worker.draining else _DIED)

    async def start(self, actor: Actor, run_id: str = "") -> None:
        """Attests it and loads its agent, once. A run's log gets only a rejection from this."""
        if not self.loaded and not self.import_failure:
            await self._attest(actor, run_id)
            async with within(self.place.version.timeout, errors.TIME):
                await self._load()

    async def prepare(self, actor: Actor) -> None:
        """`start`, ahead of any run."""
        await self.start(actor)
        if (failed := self.import_failure) and isinstance(failed.ending, StrongroomError):
            failed.ending.hint = "To see the traceback, run the agent once outside a session."
            raise failed.ending

    def rest(self, on_event: Callable[[], None]) -> None:
        """Until `rouse`, an honest enclave has nothing to say but that it has ended.

        Its worker's draining is an event too.
        """
        self._on_event, self.place.on_draining = on_event, self._disturbed
        if self.place.worker.draining:
            asyncio.get_running_loop().call_soon(self._disturbed)
        self._next = self._next or asyncio.ensure_future(self._relay.read())
        self._next.add_done_callback(self._disturbed)

    def rouse(self) -> None:
        self._on_event = None
        if self._next:
            self._next.remove_done_callback(self._disturbed)

    def close(self) -> None:
        self.rouse()
        if self._next:
            self._next.cancel()
        if self._writing:
            self._writing.cancel()
        self.place.leave()

    async def log_attestation(self, actor: Actor, run_id: str) -> None:
        """For a run that ends without a release, which would have logged it."""
        quote = self._attested.appraised.quote
        await self._store.transact(actor, attestation.log, run_id, self._attested, quote)

    async def _attest(self, actor: Actor, run_id: str) -> None:
        version, backend = self.place.version, self.place.worker.claims.backend
        if version.simulation_only and backend != "process":
            message = f"This version's base has no Gramine, which the {backend} backend needs."
            raise StrongroomError(
                Code.UNSUPPORTED, message, "Add the agent again, on a base that has Gramine."
            )
        try:
            async with within(LAUNCH_SECONDS, _SLOW_LAUNCH):
                if not (relay := await self.place.arrival):
                    why = errors.NOT_LAUNCHED if self.place.abandoned else self.place.worker.lost
                    raise StrongroomError(*why)
                self._relay = relay
                await self._shake_hands(actor, run_id)
        except (StrongroomError, ProtocolError) as error:
            self.place.excused |= errors.is_the_brokers(error)
            if not self.place.excused:
                self.place.worker.standing.failed()
            raise
        self.place.confirmed = True
        self.place.worker.standing.launched()

    async def _shake_hands(self, actor: Actor, run_id: str) -> None:
        if (await self._read()).expect(Kind.HELLO) != handshake.VERSION:
            raise ProtocolError("the enclave speaks another version of the protocol")
        # The nonce lives only here, so it cannot be answered twice or on another stream.
        nonce = handshake.new_nonce((now := clock.now()).timestamp())
        challenge = Challenge(nonce, now, self.place.worker.actor.id)
        await self._write(Frame(Kind.CHALLENGE, nonce))
        evidence = handshake.Evidence.decode((await self._read()).expect(Kind.EVIDENCE))
        shown = self.place.version, challenge, evidence
        try:
            self._attested = await with_collateral(
                self._store,
                self._attester.supply,
                partial(self._store.consult, actor, attestation.attest, *shown),
            )
        except StrongroomError as error:
            if error.code == Code.ATTESTATION_REFUSED:
                await self._store.transact(actor, attestation.reject, run_id, *shown, error)
            raise
        offer, self._channel = handshake.make_offer(nonce, evidence, self._keys.channel_key)
        await self._write(Frame(Kind.OFFER, offer))
        if (await self._receive()).fields.get("type") != "confirm":
            raise ProtocolError("the enclave did not confirm the channel's keys")

    async def _load(self) -> None:
        message = await self._receive()
        if message.fields.get("type") == "ready":
            self.loaded, self.launch_seconds = True, time.monotonic() - self.place.ordered
            return
        if not message.outcome:
            raise ProtocolError("the enclave did not say that it was ready")
        summary = " ".join(str(message.fields.get("summary"))[:300].split())
        printable = "".join(filter(str.isprintable, summary))
        error = StrongroomError(
            Code.AGENT_IMPORT_FAILED, f"The agent failed to import: {printable}."
        )
        self.import_failure = Outcome(error, message.data[-MAX_DIAGNOSTICS:], None)

    async def find_files(self, inputs: Mapping[str, Input]) -> None:
        """Once, as it never has other inputs. Their keys are sent only with a `Release`."""
        if not self._files and inputs:
            self._files = await self._store.consult(BROKER, of_inputs, self._keys, inputs)

    async def run(
        self, release: Release, gateway: Gateway, drafts: Drafts | None, stream: Stream | None
    ) -> Outcome:
        files, self._on_failure = self._files or InputFiles({}, []), gateway.end_run
        task = release.message(files.described if self.delivered is None else {})
        self._writing = self._writing or asyncio.create_task(self._keep_writing())
        try:
            self.delivered = self.place.excused = False
            self.send(task)
            while not (message := await self._receive()).outcome:
                match message.fields:
                    case {"type": "call"}:
                        gateway.begin(message.data)
                    case {"type": "hang_up", "call": int(number)}:
                        gateway.hang_up(number)
                    case {"type": "write", "output": str(name), "path": str(path)} if drafts:
                        await asyncio.to_thread(drafts.write, name, path, message.data)
                    case {"type": "piece", "format": str(status)} if stream:
                        if not await _is_well_formed(status, message.data):
                            raise StrongroomError(*errors.FAILURES["bad_result"])
                        stream.add(status, message.data)
                    case _:
                        self._outbox.put_nowait(self._asked_for(files.segments, message))
            self.delivered = True
        finally:
            await gateway.close()
        written = drafts.digests() if drafts else {}
        return await self._outcome(
            task, message, gateway.record, written, stream.record if stream else ()
        )

    def send(self, message: Message) -> None:
        for frame in self._channel.seal(message):
            self._outbox.put_nowait(frame)

    async def _keep_writing(self) -> None:
        """Chunks are read only when their turn comes, so that they cannot pile up here."""
        try:
            while True:
                if not isinstance(item := await self._outbox.get(), Frame):
                    self._reads -= 1
                    item = Frame(Kind.CHUNKS, await asyncio.to_thread(item, self._store.datasets))
                await self._write(item)
        except StrongroomError as error:
            self._on_failure(error)

    def _asked_for(self, segments: Sequence[Segment], message: Message) -> _Read:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise ProtocolError("the enclave has too many reads unanswered")
        match message.fields:
            case {"type": "read", "segment": int(number), "first": int(first), "count": int(count)}:
                if 0 <= number < len(segments) and 0 < count <= MAX_CHUNKS:
                    segment = segments[number]
                    if 0 <= first < chunk_count(segment.size):
                        return partial(read_chunks, segment, first, count)
            case {"type": "read_together", "segment": int(number), "count": int(count)}:
                if 0 < count <= MAX_TOGETHER and 0 <= number <= len(segments) - count:
                    wanted = segments[number : number + count]
                    sizes = [segment.stored - segment.offset for segment in wanted]
                    if max(sizes) <= SEALED_CHUNK and sum(sizes) <= MAX_BODY:
                        return partial(read_together, wanted)
        raise ProtocolError("the enclave asked for something that it was not given")

    async def _outcome(
        self,
        task: Message,
        message: Message,
        calls: Sequence[Sequence[str]],
        written: Mapping[str, Mapping[str, str]],
        pieces: Sequence[bytes],
    ) -> Outcome:
        status, size = message.fields.get("status"), message.fields.get("result_size")
        known = isinstance(status, str) and (status in _FORMATS or status in errors.FAILURES)
        if not known or not isinstance(size, int) or not 0 <= size <= MAX_RESULT:
            raise ProtocolError("the enclave's outcome is malformed")
        status = str(status)
        result, diagnostics = message.data[:size], message.data[size:][-MAX_DIAGNOSTICS:]
        envelope = None
        if status in _FORMATS or "signature" in message.fields:
            ending = self._keys.broker_key, task, status, result
            describe = partial(statement.describe, *ending, calls, written, pieces)
            envelope = statement.verified_envelope(
                self._attested.evidence.signing_key,
                await asyncio.to_thread(describe) if pieces else describe(),
                str(message.fields.get("signature")),
            )
        if status in errors.FAILURES:
            failure = None
            if status in _RAISED and (claim := message.fields.get("failure")):
                image = self.place.version.image, self._store.images
                failure = await asyncio.to_thread(failures.check_against_image, claim, *image)
            return Outcome(
                StrongroomError(*errors.FAILURES[status]), diagnostics, envelope, failure
            )
        if not await _is_well_formed(status, result):
            return Outcome(StrongroomError(*errors.FAILURES["bad_result"]), diagnostics, envelope)
        return Outcome(Content(_FORMATS[status], result), diagnostics, envelope)

    async def _receive(self) -> Message:
        while (message := self._channel.open(await self._read())) is None:
            pass
        return message

    def _disturbed(self, _: object = None) -> None:
        if self._on_event:
            self._on_event()

    async def _read(self) -> Frame:
        pending, self._next = self._next, None
        event = await (pending or self._relay.read())
        if event is None:
            raise StrongroomError(*self.place.worker.lost)
        if event.HasField("stop"):
            raise StrongroomError(*errors.STOPS.get(event.stop, errors.CRASHED))
        if len(body := event.frame.body) > MAX_BODY:
            raise ProtocolError(f"a frame is larger than {MAX_BODY} bytes")
        return Frame(event.frame.kind, body)

    async def _write(self, frame: Frame) -> None:
        response = pb.RelayResponse()  # a nested message would be copied
        response.frame.kind, response.frame.body = frame
        await self._relay.write(response)
