import json
from pathlib import Path
from typing import Annotated

import typer

from strongroom._audit import broker_log
from strongroom._runs import run_calls
from strongroom_attestation.receipt.cage import unproved
from strongroom_attestation.receipt.documents import Disclosure
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_cli import output
from strongroom_cli.arguments.options import RunId
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.private import write_private
from strongroom_proto.v1.run_pb2 import RUN_PART_TRANSCRIPT


@command(PROFILE, JSON)
def open_(
    run_id: RunId,
    trust: evidence.OptionalTrust = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Save the transcript in this file, for `verify --disclosure`."),
    ] = None,
) -> None:
    """Print a run's task and outside calls, after checking them against its receipt.

    The policy of every dataset that binds the run must permit this.

    Examples:
        strongroom transcript open RUN
        strongroom transcript open RUN --trust trust.json --out transcript.json
    """
    with connect() as broker:
        pinned = evidence.read_trust(trust) if trust else broker_log.brokers_trust(broker)
        receipt = run_calls.receipt(broker, run_id)
        _, data = run_calls.read(broker, run_id, RUN_PART_TRANSCRIPT)
    found = verify_receipt(receipt, pinned, transcript := Disclosure.read(data))
    if out:
        write_private(out, data)
    output.notice(output.marked("The transcript matches the receipt.", found.simulated))
    output.notices(
        f"The run was stopped early, so the receipt lacks {gap}."
        for gap in unproved(found.logged, transcript)
    )
    if session := found.logged.session:
        output.notice(f"This run is one call of {session}. Each other call has its own transcript.")
    children = {entry["call"]: entry["child"] for entry in found.logged.every("gateway.delegated")}
    fates = dict.fromkeys(transcript.calls, "which the receipt does not have")
    fates |= {entry["call"]: "which was refused" for entry in found.logged.every("gateway.denied")}
    fates |= {number: f"to another agent, as {child}" for number, child in children.items()}
    left = {entry["call"] for entry in found.logged.every("gateway.permitted")}
    fates |= dict.fromkeys(left, "as it was sent")
    handled = {entry["call"] for entry in found.logged.every("gateway.handled")}
    fates |= dict.fromkeys(handled, "which the gateway answered itself")
    failures = {
        entry["call"]: entry.get("reason") for entry in found.logged.every("gateway.answered")
    }
    calls = [
        {"number": number, "permitted": number in left or number in children}
        | {"child": children.get(number), "failure": failures.get(number)}
        | {"handled": number in handled}
        | {
            name: parts.get(name, b"").decode(errors="backslashreplace")
            for name in ("request", "outgoing", "reply")
        }
        for number, parts in transcript.calls.items()
    ]
    task = transcript.values["task"].decode()
    document = {"run_id": run_id, "simulated": found.simulated, "task": json.loads(task)}
    lines = [task]
    for number, call in zip(transcript.calls, calls, strict=True):
        lines.append(f"\nCall {number}, {fates[number]}:")
        for mark, text in ((">", call["outgoing"] or call["request"]), ("<", call["reply"])):
            lines += [f"{mark} {line}" for line in str(text).replace("\r\n", "\n").split("\n")]
        if number in left and call["failure"]:
            lines.append(
                f"The call ended with {call['failure']}, so this is not the server's whole reply."
            )
    output.answer(document | {"calls": calls}, "\n".join(lines))
