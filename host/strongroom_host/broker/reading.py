"""Reading what a run left. Each read is decided and logged."""

import json
from contextlib import suppress

from sqlalchemy import select

from strongroom_attestation.policy.request import Action
from strongroom_attestation.receipt.documents import Disclosure
from strongroom_host.broker import decisions, holds, release, runs, transcripts
from strongroom_host.broker.call import Call, new_id
from strongroom_host.broker.release import DIAGNOSTICS, RESULT, SALTS, TASK, Content
from strongroom_host.broker.store.tables import run_parts
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb

_PARTS = {
    pb.RUN_PART_TRANSCRIPT: ("transcript", [Action.TRANSCRIPT]),
    pb.RUN_PART_DISCLOSURE: ("disclosure", []),
    pb.RUN_PART_RESULT: (RESULT, [Action.RESULT]),
    pb.RUN_PART_DIAGNOSTICS: (DIAGNOSTICS, [Action.DIAGNOSTICS]),
}


def read(call: Call, run_id: str, which: "pb.RunPart.ValueType") -> Content:
    """Decided by today's policy, so a revoked grant also closes what was stored under it."""
    if which not in _PARTS:
        raise StrongroomError(Code.INVALID_ARGUMENT, "Say which part of the run to read.")
    part, actions = _PARTS[which]
    run = runs.visible(call, run_id)
    holds.require_unerased(call, run.id)
    rows = {it.part: it for it in call.tx.execute(select(run_parts).filter_by(run_id=run.id))}
    own, opens_salts = run.caller_id == call.actor.id, part not in (RESULT, DIAGNOSTICS)
    if which == pb.RUN_PART_DISCLOSURE:
        if not own:
            message = "A disclosure is for the run's caller to hand out."
            raise StrongroomError(Code.ACCESS_REFUSED, message, "See `strongroom transcript open`.")
        actions = [Action.RESULT] * (
            RESULT in rows
        )  # the result's salt alone would let it be guessed
        actions += [Action.TRANSCRIPT] * bool(run.parent_id)  # an agent wrote its task
    elif not own and not opens_salts:
        actions = [Action.INSPECT, *actions]
    elif own and not run.release:
        actions = []  # an import's traceback: the enclave had been given nothing
    if run.parent_id and part == RESULT:
        actions = [*actions, Action.TRANSCRIPT]  # it was for the parent, whose transcript has it
    if (TASK if opens_salts else part) not in rows or (actions and not run.release):
        hint = "It may be unfinished, or have been stopped first: see `strongroom runs show`."
        raise StrongroomError(Code.NOT_FOUND, f"The run {run.id} has no {part}.", hint)
    verdicts = []
    # The answer on a result may depend on what it is, so only those who pass the rest hear it.
    for action in sorted(actions, key=lambda it: it == Action.RESULT):
        question = decisions.again(call, run.release, action)
        if action == Action.RESULT:
            question = release.about_the_result(call, run.id, run.release, rows[RESULT].size)
        verdicts += release.upheld(call, question, decisions.decide(call, question))
    facts = {"receipt": new_id("read"), "names": {call.actor.id: call.actor.name}, "part": part}
    call.log("run.read", run=run.id, **facts, **decisions.for_the_log(call, verdicts))

    def opened(name: str) -> bytes:
        return call.state.keyring.unwrap(rows[name].wrapped, name, run.id)

    if not opens_salts:
        return Content(rows[part].format, opened(part))
    salts, names = json.loads(opened(SALTS)), [TASK] + [RESULT] * (Action.RESULT in actions)
    values = {it: opened(it) for it in names if rows[it].format != pb.FORMAT_SEALED}
    calls = transcripts.read(call, run.id) if which == pb.RUN_PART_TRANSCRIPT else {}
    names += ["transcript"] * bool(calls)
    disclosure = Disclosure(run.id, {it: bytes.fromhex(salts[it]) for it in names}, values, calls)
    return Content(pb.FORMAT_JSON, disclosure.write())


def asked_for(call: Call, request: pb.ReadRunRequest) -> dict[str, str]:
    """What a refused read was of. A run that does not exist is only the asker's own text."""
    with suppress(StrongroomError, KeyError):
        return {"run": runs.visible(call, request.id).id, "part": _PARTS[request.part][0]}
    return {}


def shows_diagnostics(call: Call, run_id: str) -> bool:
    question = decisions.again(call, runs.get(call, run_id).release, Action.DIAGNOSTICS)
    return decisions.permitted(decisions.decide(call, question))
