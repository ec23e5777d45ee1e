"""`grant` and `revoke`."""

from typing import Annotated, Any

import typer

from strongroom._policy import grants, job_grants
from strongroom._policy.grant_terms import draft, repeatable
from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import (
    INT32,
    Agent,
    Machines,
    MinEvaluation,
    Repeated,
    To,
)
from strongroom_cli.commands.policy import jobs, proposing
from strongroom_cli.commands.policy.requests import rows_of
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.job_grants import Job
from strongroom_proto.limits import MAX_POLICY
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest, RevokeGrantsRequest

_DATASETS = (
    "A dataset, the inputs of a job, or secret:NAME. With none, it changes the operator's policy."
)


def _dataset_option(name: str, text: str, metavar: str = "DATASET") -> Any:
    return typer.Option(name, metavar=metavar, help=text, autocompletion=names.datasets)


@command(PROFILE, JSON)
def grant(
    arguments: Annotated[
        Repeated,
        typer.Argument(
            metavar="[request] DATASET",
            help=_DATASETS,
            autocompletion=names.datasets,
        ),
    ] = None,
    agent: Agent = "",
    to: To = "",
    job_outputs: Annotated[
        Repeated,
        _dataset_option(
            "--output",
            "A dataset that the job writes. It is created if missing. NAME is the agent's name for "
            "that output, as in `run`.",
            "[NAME=]DATASET",
        ),
    ] = None,
    downloads: Annotated[
        Repeated,
        _dataset_option(
            "--download", "An output's dataset, which the caller may download in the clear."
        ),
    ] = None,
    ancestors: Annotated[
        Repeated,
        _dataset_option(
            "--ancestor", "A dataset that an input was made from. Runs may not read it."
        ),
    ] = None,
    expires: Annotated[
        str, typer.Option(metavar="WHEN", help="When it ends, like 7d or 2027-01-31.")
    ] = "",
    allow: Annotated[
        Repeated,
        typer.Option(metavar="DESTINATION", help="Let the agent call it. May be repeated."),
    ] = None,
    passed: Annotated[
        Repeated,
        typer.Option(
            "--pass",
            metavar="KIND",
            help="Do not block this kind of data, like card, card:calls or email:results.",
        ),
    ] = None,
    max_runs: Annotated[
        Repeated,
        typer.Option(metavar="N[/PERIOD]", help="The most runs in all, or per hour, day or month."),
    ] = None,
    max_calls: Annotated[
        Repeated,
        typer.Option(metavar="N[/PERIOD]", help="The most outside calls per run, or per period."),
    ] = None,
    max_bytes_out: Annotated[
        Repeated,
        typer.Option(
            metavar="SIZE[/PERIOD]", help="The most that calls send per run, or per period."
        ),
    ] = None,
    require_approval: Annotated[
        Repeated, typer.Option(metavar="run,call,result", help="Make these wait for an approver.")
    ] = None,
    approver: Annotated[
        Repeated, typer.Option(metavar="NAME", help="Who may see and approve them. [default: you]")
    ] = None,
    result_schema: Annotated[
        str, typer.Option(metavar="FILE", help="A JSON Schema that each result must fit.")
    ] = "",
    max_result: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest result, like 4MiB. [default: 256KiB]")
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
            "--tracebacks", help="Permit only reading prints and tracebacks, of anyone's runs."
        ),
    ] = False,
    signer: Annotated[
        str,
        typer.Option(
            metavar="MRSIGNER", help="Permit every version that this key signs, without review."
        ),
    ] = "",
    min_svn: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The lowest security version. Needed with --signer."),
    ] = None,
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Permit only opening the transcripts of its runs.")
    ] = False,
    outputs: Annotated[
        bool,
        typer.Option(
            "--outputs", help="On one dataset: let runs on it write outputs, under its policy."
        ),
    ] = False,
    write: Annotated[
        bool,
        typer.Option("--write", help="On one dataset: let the agent write new versions of it."),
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
        bool,
        typer.Option(
            "--derived", help="Cover only what runs made from the dataset, not the dataset itself."
        ),
    ] = False,
    get: Annotated[
        str,
        typer.Option(
            metavar="outputs|uploads", help="Permit only downloading these, in the clear."
        ),
    ] = "",
    output_name: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="With --get outputs: only what the agent wrote under this name. "
            "[default: every output]",
        ),
    ] = "",
    machines: Machines = None,
    min_evaluation: MinEvaluation = None,
    release: Annotated[
        bool, typer.Option("--release", help="Give the data itself to an enclave outside the jail.")
    ] = False,
    mrenclave: Annotated[str, typer.Option(help="With --release: the enclave's measurement.")] = "",
    product_id: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="With --release and --signer: the enclave's product id."
        ),
    ] = None,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace",
            help="Revoke the caller's earlier grant, and so lift its limits. For a job, also "
            "revoke the runs, writes and downloads that it no longer has on its datasets.",
        ),
    ] = False,
) -> None:
    """Permit a caller to run one version of an agent, on datasets or on a task alone.

    To grant a whole job, name its inputs, each --output, and each output to --download. You grant
    only on the datasets that you own. Repeating the command makes only the grants that are missing.

    If the caller may run the agent already, an option like --allow adds only that ability.
    With `request` before the datasets, an author asks their owners for the same grants.

    Examples:
        strongroom grant ledger --agent aml
        strongroom grant ledger payees --agent aml --output report --download report --to ann
        strongroom grant ledger --agent aml@4025fd54 --to reports --expires 30d --max-runs 100/day
        strongroom grant ledger --agent analyst --allow openai --require-approval call
        strongroom grant ledger --agent aml@4025fd54 --tracebacks
        strongroom grant ledger --agent aml --to reports --reveal 200/day
        strongroom grant --agent scorer --to reports
        strongroom grant request ledger payments --agent aml --to reports --output report
    """
    datasets = arguments or []
    # A request names a dataset, so the word alone can only be a dataset's name.
    is_request = len(datasets) > 1 and datasets[0] == "request"
    is_job = len(datasets) > 1 or bool(job_outputs or ancestors or downloads)
    dataset = datasets[0] if datasets and not is_job else ""
    request = (repeatable if is_job and not is_request else draft)(
        dataset,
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
        output_name=output_name,
        machines=machines,
        min_evaluation=min_evaluation,
        release=release,
        mrenclave=mrenclave,
        product_id=product_id,
        replace=replace,
    )
    if is_request:
        return _request(job_grants.job_of(datasets[1:], job_outputs, ancestors, downloads), request)
    if is_job:
        request.unless_granted.renew = True
        job = job_grants.job_of(datasets, job_outputs, ancestors, downloads)
        return jobs.grant(job, request)
    try:
        with connect() as broker:
            _show(made := grants.make(broker, request, terminal()))
    except StrongroomError as error:
        if dataset == "request" and error.code in (Code.NOT_FOUND, Code.ROLE_REFUSED):
            error.hint = (
                "To ask for a grant, name its datasets: strongroom grant request DATASET..."
            )
        elif dataset and error.code == Code.ROLE_REFUSED and "needs the role" in error.message:
            error.hint += f" An author can ask: strongroom grant request {dataset} --agent NAME"
        raise
    return output.notices(made.response.notices)


def _show(made: grants.Made) -> None:
    granted, replaced = made.response.grant, [old.id for old in made.response.replaced]
    fields = output.plain(granted) | {"replaced": replaced}
    if made.signed:
        return proposing.show_signed(made.signed, fields)
    summary = output.details({**grants.summary(granted), "replaces": replaced})
    return output.answer(fields, f"{granted.cedar}\n\n{summary}")


def _request(job: Job, terms: CreateGrantRequest) -> None:
    with connect() as broker:
        made = job_grants.request(broker, job, terms)
    request, names = made.requests[0].id, ", ".join(request.dataset for request in made.requests)
    text = f"Asked the owners of {names}. Each runs:\n  strongroom requests show {request}"
    output.answer({"id": request, "requests": rows_of(made.requests)}, text)
    output.notices(made.notices)


@command(PROFILE, JSON)
def revoke(
    datasets: Annotated[
        Repeated,
        typer.Argument(metavar="DATASET", help=_DATASETS, autocompletion=names.datasets),
    ] = None,
    agent: Agent = "",
    to: Annotated[
        str, typer.Option("--to", metavar="NAME", help="Only this caller's grants.")
    ] = "",
    job_outputs: Annotated[
        Repeated,
        _dataset_option("--output", "An output of the job. Revoke there too.", "[NAME=]DATASET"),
    ] = None,
    downloads: Annotated[
        Repeated, _dataset_option("--download", "Accepted as in `grant`. It changes nothing here.")
    ] = None,
    ancestors: Annotated[
        Repeated, _dataset_option("--ancestor", "An ancestor of the job. Revoke there too.")
    ] = None,
    grant_id: Annotated[
        str,
        typer.Option(
            "--grant", metavar="ID", help="Only this grant. `dataset grants` lists the ids."
        ),
    ] = "",
) -> None:
    """Remove the grants that match every option given, and stop the runs that needed them.

    To revoke a job, name its datasets as you did for `grant`. That removes every matching grant on
    those that you own, including grants that were made for other jobs. It also withdraws your open
    proposals of such grants.

    Examples:
        strongroom revoke ledger --agent aml --to reports
        strongroom revoke ledger --grant grant-15121e8aa747
        strongroom revoke ledger payees --agent aml --output report --to ann
    """
    datasets = datasets or []
    request = RevokeGrantsRequest(agent=agent, caller=to, grant=grant_id)
    if len(datasets) > 1 or job_outputs or ancestors or downloads:
        job = job_grants.job_of(datasets, job_outputs, ancestors, downloads)
        return jobs.revoke(job, request)
    request.dataset = datasets[0] if datasets else ""
    with connect() as broker:
        removed, signed = grants.revoke(broker, request, terminal())
    output.notices(
        f"{proposal} would make such a grant again. Tell the other owners not to sign it, or "
        f"its proposer can run: strongroom proposals withdraw {proposal}"
        for proposal in removed.still_proposed
    )
    if signed:
        return proposing.show_signed(signed, output.plain(removed))
    lines = (f"Revoked {jobs.whose(grant)}." for grant in removed.grants)
    return output.answer(output.plain(removed), "\n".join(lines))
