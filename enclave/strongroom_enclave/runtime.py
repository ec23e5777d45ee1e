"""An enclave's main loop: capture the console, attest, load the agent, and run each task."""

import sys
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any, NoReturn

from strongroom_enclave import failures, importing, results
from strongroom_enclave.calls import Calls
from strongroom_enclave.console import Console
from strongroom_enclave.context import Context
from strongroom_enclave.emitting import Emitter
from strongroom_enclave.image import Image
from strongroom_enclave.link import Link
from strongroom_enclave.outputs import Outputs
from strongroom_enclave.reader import Reader, SmallFiles
from strongroom_enclave.system import clock as clocks
from strongroom_enclave.tools import Tool, ask, through
from strongroom_wire.channel import Message


def main(image: Image) -> NoReturn:
    # Only a simulated launcher can pass this: under Gramine the arguments are measured.
    private_tmp = "--shared-tmp" not in sys.argv
    console = Console(private_tmp)
    link = Link(console.from_broker, console.to_broker)
    link.send(Message({"type": "confirm"}))
    importing.end_enclave = lambda status, summary: link.finish(
        {"status": status, "summary": summary}, b"", console.text(summary)
    )
    clock = clocks.Clock(image.description["limits"]["timeout"])
    # A module may read the date as it is imported.
    clock.start(datetime.fromtimestamp(link.brokers_time, UTC).isoformat())
    clocks.install(clock)

    try:
        agent = image.load_agent()
    except BaseException as error:
        # No data has been released yet, so the caller may see the exception's text.
        fields = {"status": "import_failed", "summary": failures.summary(error)}
        link.finish(fields, b"", console.text(failures.traceback(error)))
    link.send(Message({"type": "ready"}))

    release = link.receive()
    # A session keeps the inputs of its first call, and the copies that `ctx.path` made.
    inputs = {name: release.fields["inputs"][key] for name, key in release.fields["names"].items()}
    copies: dict[str, str] = {}
    small = SmallFiles(inputs, link)
    while True:
        clock.start(release.fields["now"])
        salt = bytes.fromhex(release.fields["salts"]["transcript"])
        Calls.current = calls = Calls(link, salt, clock.advance)
        outputs, emitter = Outputs(link), Emitter(link, release.fields.get("pieces", False))
        context = Context(
            release.data,
            datetime.fromisoformat(release.fields["now"]),
            inputs,
            lambda name, segments: Reader(name, segments, link, small),
            "/tmp/inputs" if private_tmp else None,  # noqa: S108 - the enclave's own memory
            [Tool(**tool, call=through(tool["name"])) for tool in release.fields["tools"]],
            release.fields["outputs"],
            outputs.create,
            lambda request: ask("agent", request, RuntimeError),
            emitter.send,
        )
        context._copies = copies
        status, result, trace, failure = _run(agent, context)
        record = calls.close(), outputs.close(), emitter.close()
        signature = link.sign(release, status, result, *record)
        ending = {"status": status, "signature": signature, "failure": failure}
        outcome = ending, result, console.text(trace)
        release = (
            link.next_release(*outcome) if release.fields["session"] else link.finish(*outcome)
        )


def _run(agent: Callable[[Context], object], context: Context) -> tuple[str, bytes, str, object]:
    """Returns the status, the result, and the traceback and description of any exception."""
    try:
        value = agent(context)
        if hasattr(value, "__await__"):
            value = _event_loop().run(value)
        context._flush()
        return *results.encode(value), "", None
    except BaseException as error:
        return failures.status(error), b"", failures.traceback(error), failures.describe(error)


@cache
def _event_loop() -> Any:
    """One loop for all of a session's calls, because async clients are tied to their loop."""
    import asyncio  # slow to import, and most agents never need it

    return asyncio.Runner()
