"""`grant` and `revoke`."""

from typing import Annotated

import typer

from strongroom import _granting
from strongroom._grant_terms import draft
from strongroom_cli import output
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
    wrong_usage,
)
from strongroom_cli.commands.policy import proposing
from strongroom_cli.commands.policy.requests import rows_of
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_POLICY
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
    request = draft(
        "" if asked else dataset,
        agent,
        to=to,
        expires=expires,
        allow=allow,
        passed=passed,
        max_runs=max_runs,
        max_calls=max_calls,
        max_bytes_out=max_bytes_out,
        require_approval=require_approval,
        approver=approver,
        result_schema=result_schema and (read_text(result_schema, MAX_POLICY, "The schema") or " "),
        max_result=max_result,
        version=version,
        diagnostics=diagnostics,
        failures=failures,
        tracebacks=tracebacks,
        signer=signer,
        min_svn=min_svn,
        transcripts=transcripts,
        outputs=outputs,
        write=write,
        delegate=delegate,
        reveal=reveal,
        derived=derived,
        get=get,
        machines=machines,
        min_evaluation=min_evaluation,
        release=release,
        mrenclave=mrenclave,
        product_id=product_id,
        replace=replace,
    )
    if asked:
        return _request(asked, request)
    try:
        with connect() as broker:
            _show(made := _granting.make(broker, request, terminal()))
    except StrongroomError as error:
        if dataset == "request" and error.code in (Code.NOT_FOUND, Code.ROLE_REFUSED):
            error.hint = (
                "To ask for a grant, name its datasets: strongroom grant request DATASET..."
            )
        elif dataset and error.code == Code.ROLE_REFUSED and "needs the role" in error.message:
            error.hint += f" An author can ask: strongroom grant request {dataset} --agent NAME"
        raise
    return output.notices(made.response.notices)


def _show(made: _granting.Made) -> None:
    granted, replaced = made.response.grant, [old.id for old in made.response.replaced]
    fields = output.plain(granted) | {"replaced": replaced}
    if made.signed:
        return proposing.show_signed(made.signed, fields)
    summary = output.details({**_granting.summary(granted), "replaces": replaced})
    return output.answer(fields, f"{granted.cedar}\n\n{summary}")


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
        removed, signed = _granting.revoke(broker, request, terminal())
    if signed:
        return proposing.show_signed(signed, output.plain(removed))
    return output.answer(output.plain(removed), "\n".join(map(_revoked, removed.grants)))


def _revoked(grant: Grant) -> str:
    if grant.agent:
        code = f"{grant.agent}@{grant.mrenclave[:16] or 'any signed'}"
        return f"Revoked {grant.id}: {code} for {grant.caller}."
    return f"Revoked {grant.id} for {grant.caller}." if grant.caller else f"Revoked {grant.id}."
