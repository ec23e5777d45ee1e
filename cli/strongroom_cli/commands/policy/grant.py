"""`grant` and `revoke`."""

from collections.abc import Callable
from typing import Annotated

import typer

from strongroom_cli import output, sealed
from strongroom_cli.arguments import names
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import (
    INT32,
    Agent,
    Machines,
    MinEvaluation,
    Repeated,
    Scope,
    To,
    listed,
    parsed,
    wrong_usage,
)
from strongroom_cli.arguments.times import parse_time
from strongroom_cli.commands.policy import proposing
from strongroom_cli.commands.policy.requests import rows_of
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_POLICY
from strongroom_proto.text import parse_size
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest, Grant, RevokeGrantsRequest
from strongroom_proto.v1.review_pb2 import RequestGrantRequest


@command(PROFILE, JSON)
def grant(
    arguments: Annotated[
        Repeated,
        typer.Argument(
            metavar="[request] DATASET",
            help="A dataset, or secret:NAME. Without one, the operator's policy is meant.",
            autocompletion=names.datasets,
        ),
    ] = None,
    agent: Agent = "",
    to: To = "",
    expires: Annotated[str, typer.Option(metavar="WHEN", help="Like 7d or 2027-01-31.")] = "",
    allow: Annotated[Repeated, typer.Option(metavar="DESTINATION", help="May be repeated.")] = None,
    passed: Annotated[
        Repeated,
        typer.Option(
            "--pass", metavar="KIND", help="Like card, card:calls or email:results: let it out."
        ),
    ] = None,
    max_runs: Annotated[
        Repeated, typer.Option(metavar="N[/PERIOD]", help="From now on, or per hour, day or month.")
    ] = None,
    max_calls: Annotated[
        Repeated, typer.Option(metavar="N[/PERIOD]", help="Per run, unless given a period.")
    ] = None,
    max_bytes_out: Annotated[
        Repeated, typer.Option(metavar="SIZE[/PERIOD]", help="Of calls, likewise.")
    ] = None,
    require_approval: Annotated[
        Repeated, typer.Option(metavar="run,call,result", help="Pause these for a person.")
    ] = None,
    approver: Annotated[
        Repeated, typer.Option(metavar="NAME", help="Who may see and approve them. [default: you]")
    ] = None,
    result_schema: Annotated[
        str, typer.Option(metavar="FILE", help="A JSON Schema that each result must fit.")
    ] = "",
    max_result: Annotated[
        str, typer.Option(metavar="SIZE", help="Like 4MiB. [default: 256KiB]")
    ] = "",
    version: Annotated[
        int | None, typer.Option(min=1, max=INT32, help="Only this version of the dataset.")
    ] = None,
    diagnostics: Annotated[
        bool | None, typer.Option(help="Permit prints and tracebacks. [default: only to yourself]")
    ] = None,
    failures: Annotated[
        bool | None,
        typer.Option(
            help="Tell the caller and the authors an exception's type and line. [default: yes]"
        ),
    ] = None,
    tracebacks: Annotated[
        bool,
        typer.Option(
            "--tracebacks", help="Only read its runs' prints and tracebacks, whoever called."
        ),
    ] = False,
    signer: Annotated[
        str,
        typer.Option(metavar="MRSIGNER", help="Permit, unseen, every version that this key signs."),
    ] = "",
    min_svn: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Needed with --signer.")
    ] = None,
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Only open the transcripts of its runs.")
    ] = False,
    outputs: Annotated[
        bool, typer.Option("--outputs", help="Let it write outputs, which stay under this policy.")
    ] = False,
    write: Annotated[
        bool, typer.Option("--write", help="Let it write new versions of this dataset.")
    ] = False,
    delegate: Annotated[
        bool, typer.Option("--delegate", help="Let it call other agents that have grants.")
    ] = False,
    reveal: Annotated[
        Repeated,
        typer.Option(
            metavar="N[/PERIOD]", help="Let the caller turn this many tokens into values."
        ),
    ] = None,
    derived: Annotated[
        bool, typer.Option("--derived", help="Only on what other runs made from this dataset.")
    ] = False,
    get: Annotated[
        str, typer.Option(metavar="outputs|uploads", help="Only download these, in the clear.")
    ] = "",
    machines: Machines = None,
    min_evaluation: MinEvaluation = None,
    release: Annotated[
        bool, typer.Option("--release", help="Give the data itself to an enclave outside the jail.")
    ] = False,
    mrenclave: Annotated[str, typer.Option(help="With --release, that enclave.")] = "",
    product_id: Annotated[
        int | None, typer.Option(min=0, max=65535, help="With --release and --signer.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="In place of the caller's grant, and of its limits.")
    ] = False,
) -> None:
    """Permit a caller to run one measurement, on a dataset or on a task alone.

    Where the caller may run it already, --allow, --outputs and the like add only that ability.
    With `request` before one or more datasets, an author asks their owners for the same.

    Examples:
        strongroom grant ledger --agent aml
        strongroom grant ledger --agent aml@4025fd54 --to reports --expires 30d --max-runs 100/day
        strongroom grant ledger --agent analyst --allow openai --require-approval call
        strongroom grant ledger --agent aml@4025fd54 --tracebacks
        strongroom grant ledger --agent aml --to reports --reveal 200/day
        strongroom grant --agent scorer --to reports
        strongroom grant request ledger payments --agent aml --to reports
    """
    # A request names a dataset, so the word alone can only be a dataset's name.
    dataset, *asked = arguments or [""]
    if asked and dataset != "request":
        hint = "An author can ask for several: strongroom grant request DATASET..."
        raise wrong_usage("A grant is for one dataset.", hint)
    if not release and (mrenclave or product_id is not None):
        message = "--mrenclave and --product-id go with --release."
        raise wrong_usage(message, "For an agent: --agent NAME@MRENCLAVE.")
    enclave = CreateGrantRequest.Release(mrenclave=mrenclave, product_id=product_id)
    budgets = _budgets("runs", max_runs, _count, "--max-runs")
    budgets |= _budgets("calls", max_calls, _count, "--max-calls")
    budgets |= _budgets("bytes", max_bytes_out, parse_size, "--max-bytes-out")
    budgets |= _budgets("reveals", reveal, _count, "--reveal")
    request = CreateGrantRequest(
        dataset="" if asked else dataset,
        agent=agent,
        caller=to,
        expire_time=parsed(parse_time, expires, "--expires") if expires else None,
        max_runs=budgets.pop("runs_in_total", None),
        budgets=budgets,
        destinations=listed(allow),
        passed=listed(passed),
        need_approval=listed(require_approval),
        approvers=listed(approver),
        result_schema=result_schema and (read_text(result_schema, MAX_POLICY, "The schema") or " "),
        max_result_bytes=parsed(parse_size, max_result, "--max-result") if max_result else None,
        version=version,
        diagnostics=diagnostics,
        failures=failures,
        tracebacks=tracebacks,
        mrsigner=signer,
        min_svn=min_svn,
        machines=listed(machines),
        min_evaluation_number=min_evaluation,
        transcripts=transcripts,
        outputs=outputs,
        write=write,
        delegate=delegate,
        derived=derived,
        get=get,
        replace=replace,
        release=enclave if release else None,
    )
    if asked:
        return _request(asked, request)
    try:
        with connect() as broker:
            if sealed.is_sealed(broker):
                sealed.pin(broker, request)
            made = broker.policies.CreateGrant(request)
            replaced = [old.id for old in made.replaced]
            fields = output.plain(made.grant) | {"replaced": replaced}
            summary = {
                "permits": "; ".join(made.grant.permits),
                "limits": "; ".join(made.grant.limits) or "none",
                "unlimited": "; ".join(made.grant.unlimited) or "nothing",
            } | ({"replaces": replaced} if replaced else {})
            text = f"{made.grant.cedar}\n\n{output.details(summary)}"
            proposing.conclude(broker, made.proposal, fields, text)
    except StrongroomError as error:
        if dataset == "request" and error.code in (Code.NOT_FOUND, Code.ROLE_REFUSED):
            error.hint = (
                "To ask for a grant, name its datasets: strongroom grant request DATASET..."
            )
        elif dataset and error.code == Code.ROLE_REFUSED and "needs the role" in error.message:
            error.hint += f" An author can ask: strongroom grant request {dataset} --agent NAME"
        raise
    return output.notices(made.notices)


def _request(datasets: list[str], terms: CreateGrantRequest) -> None:
    with connect() as broker:
        made = broker.review.RequestGrant(RequestGrantRequest(datasets=datasets, terms=terms))
    request, names = made.requests[0].id, ", ".join(request.dataset for request in made.requests)
    text = f"Asked the owners of {names}. Each runs:\n  strongroom requests show {request}"
    output.answer({"id": request, "requests": rows_of(made.requests)}, text)
    output.notices(made.notices)


@command(PROFILE, JSON)
def revoke(
    dataset: Scope = "",
    agent: Agent = "",
    to: Annotated[str, typer.Option("--to", metavar="NAME", help="The caller.")] = "",
    grant_id: Annotated[
        str, typer.Option("--grant", metavar="ID", help="From `dataset grants`.")
    ] = "",
) -> None:
    """Remove the grants that match every option given, and stop the runs that needed them.

    Examples:
        strongroom revoke ledger --agent aml --to reports
        strongroom revoke ledger --grant grant-15121e8aa747
    """
    request = RevokeGrantsRequest(dataset=dataset, agent=agent, caller=to, grant=grant_id)
    with connect() as broker:
        removed = broker.policies.RevokeGrants(request)
        if removed.proposal:
            return proposing.sign_own(broker, removed.proposal, output.plain(removed))
    return output.answer(output.plain(removed), "\n".join(map(_revoked, removed.grants)))


def _revoked(grant: Grant) -> str:
    if grant.agent:
        code = f"{grant.agent}@{grant.mrenclave[:16] or 'any signed'}"
        return f"Revoked {grant.id}: {code} for {grant.caller}."
    return f"Revoked {grant.id} for {grant.caller}." if grant.caller else f"Revoked {grant.id}."


def _budgets(
    what: str, options: Repeated, parse: Callable[[str], int], option: str
) -> dict[str, int]:
    """From AMOUNT or AMOUNT/PERIOD, to the name of the fact."""
    found, usual = {}, "total" if what in ("runs", "reveals") else "run"
    for word in listed(options):
        amount, _, period = word.lower().partition("/")
        if period not in ("", "hour", "day", "month", *["run"] * (usual == "run")):
            message = f"{option} cannot be {quoted(word)}."
            raise wrong_usage(message, "The period is hour, day or month.")
        if (fact := f"{what}_in_{period or usual}") in found:
            raise wrong_usage(f"{option} is given twice for one period.")
        found[fact] = parsed(parse, amount, option)
    return found


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) > INT32:
        raise ValueError("expected a whole number, like 100 or 100/day")
    return int(text)
