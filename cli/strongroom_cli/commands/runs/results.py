"""Handing a run's result to the user."""

import base64
import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom._broker.connection import Connection
from strongroom._runs import run_calls
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto.private import write_private
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire.age.armor import armor

Out = Annotated[
    Path | None, typer.Option("--out", dir_okay=False, help="Save the result in this file.")
]
Receipt = Annotated[
    Path | None,
    typer.Option(dir_okay=False, help="Save the receipt in this file, even if the run is refused."),
]
Disclosure = Annotated[
    Path | None,
    typer.Option(
        dir_okay=False,
        help="Save the task and the result in this file, with the proof that links them to the "
        "receipt.",
    ),
]


def require_places(*paths: Path | None) -> None:
    """Before a run, so that nothing is lost for want of a folder."""
    given = [path for path in paths if path]
    for path in given:
        if not path.parent.is_dir():
            raise wrong_usage(f"There is no folder {path.parent}.")
    if len({pair.resolve() for pair in given}) < len(given):
        raise wrong_usage("Two options name the same file.")


def save_proofs(
    broker: Connection, run_id: str, receipt: Path | None, disclosure: Path | None, size: int = 0
) -> None:
    if receipt:
        write_private(receipt, run_calls.receipt(broker, run_id, size))
    if disclosure:
        write_private(disclosure, run_calls.read(broker, run_id, pb.RUN_PART_DISCLOSURE)[1])


def run_fields(run: pb.Run) -> dict[str, Any]:
    fields = output.plain(run)
    return {"run_id": fields.pop("id"), **fields}


def inputs_of(run: pb.Run) -> list[str]:
    return [
        f"{given.name}={given.dataset}" + (f"@{given.version}" if given.version else " (empty)")
        for given in run.inputs
    ]


def content_of(done: pb.RunAgentResponse) -> tuple["pb.Format.ValueType", bytes]:
    if done.HasField("result_json"):
        return pb.FORMAT_JSON, done.result_json.encode()
    if done.HasField("result_sealed"):
        return pb.FORMAT_SEALED, done.result_sealed
    return pb.FORMAT_BYTES, done.result_bytes


def document(run: pb.Run, form: "pb.Format.ValueType", data: bytes | None) -> dict[str, Any]:
    """In JSON, bytes are base64 and an age file is its armor."""
    fields = run_fields(run) | {"result_format": pb.Format.Name(form).partition("_")[2].lower()}
    if data is None:
        return fields
    if form == pb.FORMAT_JSON:
        return fields | {"result": json.loads(data)}
    sealed = form == pb.FORMAT_SEALED
    return fields | {"result": armor(data) if sealed else base64.b64encode(data).decode()}


def deliver(
    run: pb.Run,
    form: "pb.Format.ValueType",
    data: bytes,
    out: Path | None,
    *,
    streamed: bool = False,
) -> None:
    answer = partial(output.answer, in_one_line=streamed)  # as each piece was
    read = f" on {', '.join(inputs_of(run))}" if run.inputs else ""
    ran = f"Ran {run.agent}@{run.mrenclave[:16]}{read} as {run.id}."
    output.notice(output.marked(ran, run.simulated))
    output.notices(f"Wrote {version}." for version in run.outputs)
    fields = document(run, form, None if out else data)
    if out:
        write_private(out, data)
        answer(fields | {"result_file": str(out)}, f"Saved the result in {out}.")
    elif form == pb.FORMAT_JSON:
        answer(fields, _readable(fields["result"]))
    elif form == pb.FORMAT_SEALED:
        answer(fields, fields["result"].rstrip())
    elif output.as_json or sys.stdout.isatty():
        answer(fields, data.decode(errors="backslashreplace"))
    else:
        sys.stdout.buffer.write(data)


def _readable(result: object) -> str:
    """Still JSON, with a line for each top-level key. Other scripts stay legible on a terminal."""
    escaped = not sys.stdout.isatty()
    if not isinstance(result, dict) or not result:
        return json.dumps(result, ensure_ascii=escaped)
    lines = (json.dumps({key: value}, ensure_ascii=escaped)[1:-1] for key, value in result.items())
    return "{\n  " + ",\n  ".join(lines) + "\n}"
