"""The steward's process. It keeps reconnecting to its broker, and answers each round."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
from prometheus_client import Counter, Gauge

from strongroom_attestation.sealing.steward import Fork
from strongroom_host.steward import review
from strongroom_host.steward.home import Home
from strongroom_host.steward.review import Release
from strongroom_host.telemetry.monitor import monitoring
from strongroom_host.telemetry.signals import handling_stops
from strongroom_proto import sealed
from strongroom_proto.errors import Code, StrongroomError, quoted

log = logging.getLogger("strongroom.steward")

STATE_SECONDS = 10  # the longest time between saves of the state that `steward status` shows

_PAUSE, _PAUSE_AFTER_A_REFUSAL = 0.25, 1
_MAX_FRAME, _SILENT_SECONDS = 1 << 20, 10
_WITNESSING = "It is witnessing."

_CONNECTED = Gauge("strongroom_steward_witnessing", "1 while the steward cosigns for its broker.")
_ROUNDS = Counter("strongroom_steward_rounds", "Rounds that it has answered.")
_LAST = Gauge("strongroom_steward_last_round_timestamp_seconds", "When it last answered one.")
_FORKS = Gauge("strongroom_steward_forks", "Forks that it has refused, and kept the evidence of.")


def serve(home: Home, monitor: str) -> None:
    """Returns after SIGTERM or SIGINT."""
    service = _Service(home)
    with monitoring(monitor, service.unready), suppress(asyncio.CancelledError):
        try:
            asyncio.run(service.run())
        finally:
            _note_state(home, None)


class _Service:
    def __init__(self, home: Home) -> None:
        self._home, self._state, self._noted = home, "It is starting.", 0.0

    def unready(self) -> list[str]:
        return [] if self._state == _WITNESSING else [self._state]

    async def run(self) -> None:
        work = asyncio.create_task(self._keep_dialling())
        with handling_stops(work.cancel):
            await work

    async def _keep_dialling(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_SILENT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                _FORKS.set(len(self._home.forks()))
                pause, problems = _PAUSE, []
                for address in self._home.read().addresses:
                    try:
                        await self._serve_connection(session, address)
                    except Fork as fork:
                        path, pause = self._home.keep_evidence(fork), _PAUSE_AFTER_A_REFUSAL
                        problems.append(
                            f"It refuses a fork. {fork.message} The evidence is in {path.parent}. "
                            f"Only if this is an agreed restore: strongroom steward accept {path}"
                        )
                    except StrongroomError as error:
                        problems.append(f"{error.message} {error.hint}")
                        pause = _PAUSE_AFTER_A_REFUSAL
                    except (aiohttp.ClientError, OSError):
                        problems.append(f"It cannot reach the broker at {address}.")
                self._report(" ".join(problems))
                await asyncio.sleep(pause)

    async def _serve_connection(self, session: aiohttp.ClientSession, address: str) -> None:
        """Serves one connection to the broker. It never returns, and ends only by raising."""
        home = self._home
        async with session.ws_connect(
            f"http://{address}{sealed.STEWARD}", heartbeat=_SILENT_SECONDS, max_msg_size=_MAX_FRAME
        ) as socket:
            await self._require_reviewed(address)
            await socket.send_bytes((hello := home.read().steward.hello()).encode())
            evidence = await _receive(socket, _SILENT_SECONDS)
            with home.deciding() as steward:
                broker, offer = steward.unlock(hello, evidence, datetime.now(UTC))
            await socket.send_bytes(offer.encode())
            while True:
                try:
                    frame = await _receive(socket, STATE_SECONDS)
                except TimeoutError:
                    self._report("It has given its share, and the broker waits for the others.")
                    continue
                with home.deciding() as steward:
                    answer = steward.answer(broker, frame, datetime.now(UTC))
                await socket.send_bytes(answer)
                _ROUNDS.inc()
                _LAST.set_to_current_time()
                self._report(_WITNESSING)

    async def _require_reviewed(self, address: str) -> None:
        """Reviews the approved release if that is not yet done.

        `serve --approve` can name a release before there is a broker to fetch it from.
        """
        record = self._home.read()
        if self._home.note(record.approved):
            return
        release = await asyncio.to_thread(Release.fetch, address, record.approved)
        await asyncio.to_thread(release.require_fit, record, None)
        release.require_known_cas((), None)
        with self._home.changing():
            self._home.keep_note(record.approved, release.facts)
        for line in (f"It has approved {record.approved}.", *review.describe(release.facts)):
            log.info("%s", line)

    def _report(self, state: str) -> None:
        if (is_news := state != self._state) or time.monotonic() > self._noted + STATE_SECONDS:
            if is_news:
                log.log(logging.INFO if state == _WITNESSING else logging.WARNING, "%s", state)
            self._state, self._noted = state, time.monotonic()
            _CONNECTED.set(state == _WITNESSING)
            _note_state(self._home, [time.time(), state])


def _note_state(home: Home, state: object) -> None:
    """Only `steward status` reads this note, so a full disk must not end the service here."""
    with suppress(StrongroomError), home.changing():
        home.keep_note("state", state)


async def _receive(socket: aiohttp.ClientWebSocketResponse, seconds: float) -> bytes:
    message = await socket.receive(seconds)
    if message.type == aiohttp.WSMsgType.TEXT:
        problem = f"The broker turned this steward away, saying {quoted(message.data)}."
        raise StrongroomError(Code.ACCESS_REFUSED, problem, "Ask the broker's operator why.")
    if message.type != aiohttp.WSMsgType.BINARY:
        raise ConnectionError
    return bytes(message.data)
