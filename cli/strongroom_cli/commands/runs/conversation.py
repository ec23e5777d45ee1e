"""`run --interactive`: a session that takes a task from each line of stdin."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import cast

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._runs import retries
from strongroom._runs.batches import tasks
from strongroom._runs.keeper import Keeper
from strongroom_cli import output
from strongroom_cli.commands.runs import results, revealing
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import session_pb2 as pb
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec

Runs = Callable[[Connection, RunSpec, float | None], RunAgentResponse]


def converse(
    broker: Connection, spec: RunSpec, seconds: float | None, runs: Runs, reveal: bool
) -> int:
    """The exit code of the last call that failed, or 0. Each task gets one line on stdout."""
    code = 0
    with closing(_keeper(broker, spec)) as keeper:
        keeper.wait_until_open(None)
        for task in _tasks():
            try:
                task.check()
                call = RunSpec(task_json=task.text, outputs=spec.outputs, recipient=spec.recipient)
                done = retries.call(keeper, call, lambda sent, _: runs(broker, sent, seconds), None)
                content = revealing.revealed(broker, done.run.id, results.content_of(done), reveal)
                shown = results.document(done.run, *content)
                output.say(json.dumps(shown if output.as_json else shown["result"]))
            except StrongroomError as error:
                code = error.code.exit_code
                if output.as_json or not sys.stdout.isatty():
                    output.error(error, in_json=True)
                if not output.as_json:
                    output.error(error, in_json=False)
                if keeper.has_given_up:
                    output.notice(f"Stopped at line {task.line}: no session can be opened.")
                    break
    return code


def _keeper(broker: Connection, spec: RunSpec) -> Keeper:
    """It keeps one session for as long as that lasts, as later tasks may build on earlier ones."""
    is_first = True

    def announce(sessions: list[pb.Session]) -> None:
        nonlocal is_first
        opened = sessions[-1]
        text = f"Opened {opened.id} with {opened.agent}@{opened.mrenclave[:16]}."
        if not is_first:
            text = f"The session has ended, and the agent has forgotten earlier tasks. {text}"
        output.notice(output.marked(text, opened.simulated))
        is_first = False

    request = pb.OpenSessionRequest(
        agent=spec.agent, inputs=spec.inputs, expected_mrenclave=spec.expected_mrenclave
    )
    return Keeper(
        *(broker, Witness(broker), request, 1),
        renews_early=False,
        on_open=announce,
        on_busy=lambda busy: output.notice(f"Waiting for a session. {busy.message}"),
    )


def _tasks() -> Iterator[tasks.Task]:
    if is_typed := sys.stdin.isatty():
        output.notice("Type a task in JSON on each line. Ctrl-D ends the session.")
    lines = tasks.of_stream(cast(io.BufferedReader, sys.stdin.buffer), is_typed=is_typed)
    while True:
        output.write("> " * is_typed, sys.stderr)
        if not (task := next(lines, None)):
            return
        yield task
