"""`run --interactive`: a session that takes a task from each line of stdin."""

import codecs
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import cast

from strongroom._connection import Connection
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.commands.runs import results, revealing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_TASK
from strongroom_proto.v1 import session_pb2 as pb
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec

Runs = Callable[[Connection, RunSpec, float | None], RunAgentResponse]


def converse(
    broker: Connection, spec: RunSpec, seconds: float | None, runs: Runs, reveal: bool
) -> int:
    """The exit code of the last call that failed, or 0."""
    request = pb.OpenSessionRequest(
        agent=spec.agent, inputs=spec.inputs, expected_mrenclave=spec.expected_mrenclave
    )
    opened, code = broker.sessions.OpenSession(request).session, 0
    try:
        text = f"Opened {opened.id} with {opened.agent}@{opened.mrenclave[:16]}."
        output.notice(output.marked(text, opened.simulated))
        for task in _tasks():
            call = RunSpec(
                session_id=opened.id, task_json=task, outputs=spec.outputs, recipient=spec.recipient
            )
            try:
                done = runs(broker, call, seconds)
                content = revealing.revealed(broker, done.run.id, results.content_of(done), reveal)
                shown = results.document(done.run, *content)
                output.say(json.dumps(shown if output.as_json else shown["result"]))
            except StrongroomError as error:
                code = error.code.exit_code
                output.error(error, output.as_json)
                session = broker.sessions.GetSession(pb.GetSessionRequest(id=opened.id)).session
                if session.end.reason:
                    break
    finally:
        with suppress(StrongroomError), broker.errors():
            broker.sessions.CloseSession(pb.CloseSessionRequest(id=opened.id), 5)
    return code


def _tasks() -> Iterator[str]:
    source, asking = cast(io.BufferedReader, sys.stdin.buffer), sys.stdin.isatty()
    wide = not asking and source.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    lines = io.TextIOWrapper(source, "utf-16" if wide else "utf-8-sig")
    if asking:
        output.notice("Type a task in JSON on each line. Ctrl-D ends the session.")
    try:
        while line := _next(lines, asking):
            if len(line) > MAX_TASK and not line.endswith("\n"):
                raise StrongroomError(Code.TOO_LARGE, "A line is longer than a task may be, 1 MiB.")
            if line.strip():
                yield line.strip()
    except UnicodeError:
        message = "The tasks are not UTF-8, nor UTF-16 with a byte-order mark."
        raise wrong_usage(message, "Save them as UTF-8.") from None
    finally:
        lines.detach()


def _next(lines: io.TextIOWrapper, asking: bool) -> str:
    if asking:
        print("> ", end="", file=sys.stderr, flush=True)
    return lines.readline(MAX_TASK + 2)
