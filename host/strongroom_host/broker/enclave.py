"""The broker's end of one enclave's channel. All that arrives is hostile until shown otherwise."""

import asyncio
import json
import os
from datetime import UTC, datetime
from typing import Any

from strongroom_host.broker import attestation, segments
from strongroom_host.broker.attestation import Attested, Challenge
from strongroom_host.broker.call import Actor
from strongroom_host.broker.gateway import Gateway
from strongroom_host.broker.plans import Plan
from strongroom_host.broker.release import Content, Outcome, Release
from strongroom_host.broker.sealing import Drafts
from strongroom_host.broker.state import State
from strongroom_host.broker.workers import Relay
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb
from strongroom_proto.v1.run_pb2 import FORMAT_BYTES, FORMAT_JSON
from strongroom_wire import handshake, statement
from strongroom_wire.age.payload import chunk_count
from strongroom_wire.channel import MAX_CHUNKS, MAX_DIAGNOSTICS, MAX_RESULT, Message
from strongroom_wire.frames import MAX_BODY, Frame, Kind, ProtocolError

# An agent that holds data can choose among these, so none of them carries a word of its own.
_MEMORY = Code.MEMORY_LIMIT, "The agent was stopped at its memory limit."
_DISK = Code.DISK_LIMIT, "The agent was stopped for filling its temporary space."
_PROCESSES = Code.PROCESS_LIMIT, "The agent was stopped for starting a process or too many threads."
TIME = Code.TIME_LIMIT, "The agent was stopped at its time limit."
_CRASHED = Code.AGENT_CRASHED, "The enclave ended without a result."
_STOPS = {
    pb.STOP_LAUNCH_FAILED: (Code.NO_WORKER, "The worker could not launch the enclave."),
    pb.STOP_IMAGE_CHANGED: (Code.IMAGE_CHANGED, "The image's files are not the ones measured."),
    pb.STOP_TIME_LIMIT: TIME,
    pb.STOP_MEMORY_LIMIT: _MEMORY,
    pb.STOP_PROCESS_LIMIT: _PROCESSES,
    pb.STOP_DISK_LIMIT: _DISK,
}
_FAILURES = {
    "failed": (Code.AGENT_FAILED, "The agent raised an exception."),
    "bad_result": (Code.RESULT_INVALID, "The agent returned something that cannot be a result."),
    "data_corrupt": (Code.DATA_CORRUPT, "A dataset's ciphertext was swapped, cut or damaged."),
    "channel_broken": (Code.CHANNEL_BROKEN, "The enclave received a frame that was not ours."),
    "memory": _MEMORY,
    "disk": _DISK,
    "processes": _PROCESSES,
}
_FORMATS = {"json": FORMAT_JSON, "bytes": FORMAT_BYTES}

WORKER_LOST = Code.INTERRUPTED, "The worker went away during the run."


def _is_json(result: bytes) -> bool:
    try:
        json.loads(result.decode("ascii"), object_pairs_hook=len, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


class Enclave:
    def __init__(self, state: State, relay: Relay) -> None:
        self._state, self._relay = state, relay
        self._outbox: asyncio.Queue[Frame] = asyncio.Queue()

    async def attest(self, caller: Actor, plan: Plan, worker_id: str) -> Attested:
        if (await self._read()).expect(Kind.HELLO) != handshake.VERSION:
            raise ProtocolError("the enclave speaks another version of the protocol")
        # The nonce lives only here, so it cannot be answered twice or on another stream.
        challenge = Challenge(os.urandom(handshake.NONCE_SIZE), datetime.now(UTC), worker_id)
        await self._write(Frame(Kind.CHALLENGE, challenge.nonce))
        evidence = handshake.Evidence.decode((await self._read()).expect(Kind.EVIDENCE))
        try:
            self._attested = await self._state.verifying(
                caller, attestation.attest, plan.id, plan.version, challenge, evidence
            )
        except StrongroomError as error:
            if error.code == Code.ATTESTATION_REFUSED:
                await self._state.transact(
                    caller, attestation.reject, plan.id, challenge, evidence, error
                )
            raise
        offer, self._channel = handshake.make_offer(
            challenge.nonce, evidence, self._state.channel_key
        )
        await self._write(Frame(Kind.OFFER, offer))
        if (await self._receive()).fields.get("type") != "confirm":
            raise ProtocolError("the enclave did not confirm the channel's keys")
        return self._attested

    async def load(self) -> Outcome | None:
        """Wait for the agent to be imported. There is an outcome only if that failed."""
        message = await self._receive()
        if message.fields.get("type") == "ready":
            return None
        if not message.outcome:
            raise ProtocolError("the enclave did not say that it was ready")
        summary = " ".join(str(message.fields.get("summary"))[:300].split())
        printable = "".join(filter(str.isprintable, summary))
        error = StrongroomError(
            Code.AGENT_IMPORT_FAILED, f"The agent failed to import: {printable}."
        )
        return Outcome(error, message.data[-MAX_DIAGNOSTICS:], None)

    async def run(self, release: Release, gateway: Gateway, drafts: Drafts | None) -> Outcome:
        writing = asyncio.create_task(self._keep_writing())
        try:
            self.send(release.message)
            while not (message := await self._receive()).outcome:
                match message.fields:
                    case {"type": "call"}:
                        gateway.begin(message.data)
                    case {"type": "hang_up", "call": int(number)}:
                        gateway.hang_up(number)
                    case {"type": "write", "output": str(name), "path": str(path)} if drafts:
                        await asyncio.to_thread(drafts.write, name, path, message.data)
                    case _:
                        await self._outbox.join()  # so that chunks cannot pile up here
                        self._outbox.put_nowait(
                            Frame(Kind.CHUNKS, await self._chunks(release, message))
                        )
        finally:
            writing.cancel()
            await gateway.close()
        return await self._outcome(
            release, message, gateway.record, drafts.digests() if drafts else {}
        )

    def send(self, message: Message) -> None:
        for frame in self._channel.seal(message):
            self._outbox.put_nowait(frame)

    async def _keep_writing(self) -> None:
        while True:
            await self._write(await self._outbox.get())
            self._outbox.task_done()

    async def _chunks(self, release: Release, message: Message) -> bytes:
        match message.fields:
            case {"type": "read", "segment": int(number), "first": int(first), "count": int(count)}:
                if 0 <= number < len(release.segments) and 0 < count <= MAX_CHUNKS:
                    segment = release.segments[number]
                    if 0 <= first < chunk_count(segment.size):
                        where = segment, first, count, self._state.datasets
                        return await asyncio.to_thread(segments.read_chunks, *where)
        raise ProtocolError("the enclave asked for something that it was not given")

    async def _outcome(self, release: Release, message: Message, *record: Any) -> Outcome:
        status, size = message.fields.get("status"), message.fields.get("result_size")
        known = isinstance(status, str) and (status in _FORMATS or status in _FAILURES)
        if not known or not isinstance(size, int) or not 0 <= size <= MAX_RESULT:
            raise ProtocolError("the enclave's outcome is malformed")
        status = str(status)
        result, diagnostics = message.data[:size], message.data[size:][-MAX_DIAGNOSTICS:]
        envelope = None
        if status in _FORMATS or "signature" in message.fields:
            envelope = statement.verified_envelope(
                self._attested.evidence.signing_key,
                statement.describe(
                    self._state.broker_key, release.message, status, result, *record
                ),
                str(message.fields.get("signature")),
            )
        if status in _FAILURES:
            return Outcome(StrongroomError(*_FAILURES[status]), diagnostics, envelope)
        if status == "json" and not await asyncio.to_thread(_is_json, result):
            return Outcome(StrongroomError(*_FAILURES["bad_result"]), diagnostics, envelope)
        return Outcome(Content(_FORMATS[status], result), diagnostics, envelope)

    async def _receive(self) -> Message:
        while (message := self._channel.open(await self._read())) is None:
            pass
        return message

    async def _read(self) -> Frame:
        event = await self._relay.read()
        if event is None:
            raise StrongroomError(*WORKER_LOST)
        if event.HasField("stop"):
            raise StrongroomError(*_STOPS.get(event.stop, _CRASHED))
        if len(event.frame.body) > MAX_BODY:
            raise ProtocolError(f"a frame is larger than {MAX_BODY} bytes")
        return Frame(event.frame.kind, event.frame.body)

    async def _write(self, frame: Frame) -> None:
        await self._relay.write(pb.RelayResponse(frame=pb.Frame(kind=frame.kind, body=frame.body)))
