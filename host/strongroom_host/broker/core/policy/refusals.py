"""A policy's refusal in words: what was refused, why, and who can change that how."""

from strongroom_attestation.policy.exceptions import DEBUG
from strongroom_attestation.policy.explain import Remedy, explain
from strongroom_attestation.policy.question import OPERATOR, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import agents, destinations, identities, secrets
from strongroom_host.broker.core.policy import grant_hints
from strongroom_host.broker.core.transaction import Transaction


def whose(verdict: Verdict) -> str:
    if not verdict.subject or verdict.scope == OPERATOR:
        return "operator's policy"
    name = verdict.subject.dataset.removeprefix(secrets.PREFIX)
    return f"policy of {'dataset' if name == verdict.subject.dataset else 'secret'} '{name}'"


def describe(tx: Transaction, verdict: Verdict) -> tuple[str, str]:
    """Returns the message and the hint for a refusal."""
    request, subject, answer = verdict.request, verdict.subject, verdict.answer
    dataset = f" {subject.dataset}" if subject and verdict.scope != OPERATOR else ""
    who = "Its owner" if dataset else "An admin"
    if request.action == Action.ACCEPT and not answer.deciding and not answer.errors:
        return _unaccepted(verdict, dataset, who)

    refusal, measurement = explain(verdict.policy, request, answer), request.enclave.measurement
    version = agents.measured(tx, measurement)
    agent = f"{version.name if version else ''}@{measurement}"
    called = destinations.name_of(tx, request.call.destination) if request.call else ""
    to_allow = destinations.for_a_command(tx, request.call.destination) if request.call else ""
    what = {
        Action.RUN: f"to run {agent[:-48]}",
        Action.RESULT: "the result",
        Action.DIAGNOSTICS: "the prints and tracebacks",
        Action.FAILURE: "the type and the line of a failure",
        Action.INSPECT: "access to another caller's run",
        Action.TRANSCRIPT: "the transcript",
        Action.CALL: f"the call to {called}",
        Action.APPROVE: "this approver",
        Action.RELEASE: f"a release to {measurement[:16]}",
        Action.DERIVE: "to have outputs kept",
        Action.WRITE: f"to be written by {agent[:-48]}",
        Action.DELEGATE: "calls to other agents",
        Action.GET: "the download",
        Action.REVEAL: "to reveal the tokens",
        Action.ACCEPT: f"to accept {request.finding}",
    }[request.action]
    options = None
    if refusal.remedy == Remedy.GRANT and (dataset or not subject):
        options = grant_hints.options(tx, verdict, refusal, to_allow)
    if refusal.remedy == Remedy.MACHINE:
        hint = f"Use or update another worker. {who} could also permit this one."
    elif refusal.remedy == Remedy.GRANT and called and subject and not dataset:
        hint = f"An admin can permit it: strongroom destination allow {to_allow}"
    elif options is not None:
        code = [f"--agent {agent}"] * bool(measurement)
        if request.action == Action.RELEASE:
            code = [f"--release --mrenclave {measurement}"]
        name = identities.for_a_command(tx, request.principal)
        derived = [options.pop(options.index("--derived"))] if "--derived" in options else []
        command = " ".join([f"strongroom grant{dataset}", *code, *options, "--to", name, *derived])
        hint = f"{who} can permit it: {command}"
        if not subject and request.action == Action.RUN and refusal.position is None:
            hint = f"Is an --input missing? A run on the task alone needs its own grant. {hint}"
    else:
        hint = f"{who} can change it: see `strongroom policy show{dataset}` and `policy set`."
    why = " It also governs everything that is made from its data." * bool(
        request.derived and dataset
    )
    why += " A called agent's runs and calls also count as those of the agents above it." * bool(
        verdict.height
    )
    return f"The {whose(verdict)} refuses {what}: {refusal.reason}.{why}", hint


def _unaccepted(verdict: Verdict, dataset: str, who: str) -> tuple[str, str]:
    finding, machine = verdict.request.finding, verdict.request.machine
    problem, remedy, option = "this is a debug enclave", "Use a production build", "--debug"
    if machine and finding != DEBUG:
        problem = f"the machine should be UpToDate, but is {machine.tcb_status}"
        remedy, option = "Update the worker's machine", f"--tcb {finding}"
        if machine.advisories:
            problem += f" ({', '.join(machine.advisories)})"
        if finding != machine.tcb_status:
            option = f"--advisory {','.join(machine.advisories)}"
    return (
        f"The {whose(verdict)} refuses: {problem}, and no current exception accepts {finding}.",
        f"{remedy}. {who} could also accept the risk: "
        f"strongroom policy accept{dataset} {option} --reason TEXT --expires 30d",
    )
