import re
from typing import Annotated, Any

import typer

from strongroom._broker.connection import pages
from strongroom._policy import sealed_brokers
from strongroom_cli import output
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import (
    INT32,
    Agent,
    Identities,
    Scope,
    To,
    listed,
    parsed,
    wrong_usage,
)
from strongroom_cli.arguments.times import parse_time
from strongroom_cli.commands.policy import proposing
from strongroom_cli.commands.policy.grants import may_read
from strongroom_cli.invocation import JSON, PROFILE, command, connect, terminal
from strongroom_proto.errors import REFUSED
from strongroom_proto.limits import MAX_POLICY, check_at_most
from strongroom_proto.text import parse_size
from strongroom_proto.v1 import broker_pb2, dataset_pb2, secret_pb2
from strongroom_proto.v1 import policy_pb2 as pb


@command(PROFILE, JSON)
def accept(
    reason: Annotated[str, typer.Option(help="Why the risk is acceptable. Auditors see this.")],
    expires: Annotated[
        str,
        typer.Option(metavar="WHEN", help="When the exception expires, like 30d or 2027-01-31."),
    ],
    dataset: Scope = "",
    tcb: Annotated[
        list[str] | None,
        typer.Option(metavar="STATUS,...", help="Accept these TCB statuses, like OutOfDate."),
    ] = None,
    advisory: Annotated[
        list[str] | None,
        typer.Option(metavar="ID,...", help="Accept these Intel advisories, like INTEL-SA-00615."),
    ] = None,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Accept debug enclaves, whose memory their host can read."),
    ] = False,
) -> None:
    """Accept machines that are not up to date, for a limited time.

    `revoke --grant` undoes this.

    Examples:
        strongroom policy accept ledger --advisory INTEL-SA-00615 --reason Mitigated --expires 90d
    """
    request = pb.CreateExceptionRequest(
        dataset=dataset,
        findings=[*listed(tcb), *map(str.upper, listed(advisory)), *["debug"] * debug],
        reason=reason,
        expire_time=parsed(parse_time, expires, "--expires"),
    )
    with connect() as broker:
        made = broker.policies.CreateException(request)
        fields = output.plain(made.exception)
        proposing.conclude(broker, made.proposal, fields, made.exception.cedar)
    if not dataset:
        output.notice(
            "This covers only runs that have no dataset. Each dataset's owner decides for that "
            "dataset."
        )


@command(PROFILE, JSON)
def scan(
    dataset: Scope = "",
    block: Annotated[
        str,
        typer.Option(
            metavar="KIND[=PATTERN]", help="Refuse outside calls that contain this kind of data."
        ),
    ] = "",
    redact: Annotated[
        str,
        typer.Option(metavar="KIND[=PATTERN]", help="Remove this kind of data from outside calls."),
    ] = "",
) -> None:
    """Block or redact sensitive data in outside calls.

    KIND is card, iban, secret, email, ssn, or your own name with a pattern. `revoke --grant` undoes
    this.

    Examples:
        strongroom policy scan ledger --redact card
        strongroom policy scan ledger --block 'account=ACC-[0-9]{8}'
    """
    if bool(block) == bool(redact):
        hint = "For example: --redact card, or --block 'account=ACC-[0-9]{8}'."
        raise wrong_usage("Give one --block or one --redact.", hint)
    kind, _, pattern = (block or redact).partition("=")
    _add_rule(dataset=dataset, detect=kind, pattern=pattern, redact=bool(redact))


@command(PROFILE, JSON)
def suspend(
    dataset: Scope = "",
    on: Annotated[
        str, typer.Option(metavar="ALERT,...", help="The alerts that stop a run.")
    ] = "refusals,calls,bytes",
) -> None:
    """Stop any run that raises an alert.

    `revoke --grant` undoes this.

    Examples:
        strongroom policy suspend ledger --on refusals
    """
    _add_rule(dataset=dataset, suspend_on=listed([on]))


def _add_rule(**fields: Any) -> None:
    with connect() as broker:
        made = broker.policies.CreateRule(pb.CreateRuleRequest(**fields))
        proposing.conclude(broker, made.proposal, output.plain(made.rule), made.rule.cedar)


@command(PROFILE, JSON)
def list_() -> None:
    """List the policies that you may read: the operator's, and each dataset's and secret's.

    Examples:
        strongroom policy list
    """
    rows = []
    with connect() as broker:
        you = broker.broker.GetStatus(broker_pb2.GetStatusRequest()).identity
        owners: dict[str, list[str]] = {"": [you.name]}
        for page in pages(broker.datasets.ListDatasets, dataset_pb2.ListDatasetsRequest()):
            kept = (dataset for dataset in page.datasets if not dataset.HasField("destroy_time"))
            owners |= {dataset.name: [*dataset.owners] for dataset in kept}
        for more in pages(broker.secrets.ListSecrets, secret_pb2.ListSecretsRequest()):
            owners |= {f"secret:{secret.name}": [secret.owner] for secret in more.secrets}
        for scope, theirs in owners.items():
            if may_read(you, theirs):
                found = broker.policies.GetPolicy(pb.GetPolicyRequest(dataset=scope)).policy
                fields = {key: output.plain(found)[key] for key in ("version", "update_time")}
                rows.append({"of": scope or "(operator)", "grants": len(found.grants)} | fields)
    output.listing("policies", rows, ("of", "version", "grants", "update_time"))


@command(PROFILE, JSON)
def show(
    dataset: Scope = "",
    schema: Annotated[
        bool,
        typer.Option(
            "--schema", help="Print the Cedar schema, which lists what a policy can test."
        ),
    ] = False,
    version: Annotated[
        int,
        typer.Option(
            min=0, max=INT32, show_default=False, help="Print this earlier version of the policy."
        ),
    ] = 0,
) -> None:
    """Print a policy, in a form that you can edit and pass to `policy set`.

    Examples:
        strongroom policy show ledger > ledger.cedar
        strongroom policy show --schema
    """
    request = pb.GetPolicyRequest(dataset=dataset, version=version)
    with connect() as broker:
        policy = broker.policies.GetPolicy(request).policy
    text = policy.schema if schema else policy.cedar.strip() or "// Nothing is permitted."
    # A lone CR ends a comment. Printed as an escape, it would hide the statement after it.
    output.answer(output.plain(policy), re.sub("\r\n?", "\n", text).rstrip())
    output.notices(f"Warning: {warning}" for warning in policy.warnings if not schema)


@command(PROFILE, JSON)
def set_(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[DATASET] FILE",
            help="The dataset, and a file with its new policy. Use - to read the policy from "
            "stdin.",
        ),
    ],
    operator: Annotated[
        bool,
        typer.Option("--operator", help="Replace the operator's policy instead of a dataset's."),
    ] = False,
    replaces: Annotated[
        int,
        typer.Option(
            min=0,
            max=INT32,
            show_default=False,
            help="Fail unless the policy's current version is this number.",
        ),
    ] = 0,
    identities: Identities = None,
) -> None:
    """Replace a whole policy, including its grants.

    Examples:
        strongroom policy set ledger ledger.cedar
        strongroom policy set --operator operator.cedar
    """
    if len(arguments) + operator != 2:
        raise wrong_usage("Give a dataset or --operator, and one file.")
    dataset, file = ["", *arguments][-2:]
    request = pb.SetPolicyRequest(
        dataset=dataset, cedar=_read(file), replaces_version=replaces, identities=identities
    )
    with connect() as broker:
        if dataset and sealed_brokers.is_sealed(broker):
            old = broker.policies.GetPolicy(pb.GetPolicyRequest(dataset=dataset)).policy
            sealed_brokers.rebuild_for(broker, old.cedar, request.cedar, terminal())
        made = broker.policies.SetPolicy(request)
        whose = f"policy of {dataset}" if dataset else "operator's policy"
        text = f"The {whose} is now at version {made.policy.version}."
        proposing.conclude(broker, made.proposal, output.plain(made.policy), text)


@command(PROFILE, JSON)
def check(
    datasets: Annotated[
        list[str] | None, typer.Argument(help="The run's datasets, each as NAME or NAME@VERSION.")
    ] = None,
    agent: Agent = "",
    release_to: Annotated[
        str,
        typer.Option(
            metavar="MRENCLAVE",
            help="Check a key release to the enclave with this measurement, instead of --agent.",
        ),
    ] = "",
    against_log: Annotated[
        bool,
        typer.Option(
            "--against-log", help="Show which past decisions in the log the policy would change."
        ),
    ] = False,
    to: To = "",
    action: Annotated[
        str,
        typer.Option(
            help="The action to check: run, result, failure, diagnostics, inspect, transcript, "
            "derive, delegate or get."
        ),
    ] = "run",
    url: Annotated[
        str, typer.Option(help="Check an outside call to this URL, instead of --action.")
    ] = "",
    method: Annotated[str, typer.Option(help="With --url: the HTTP method.")] = "GET",
    approved: Annotated[
        bool, typer.Option("--approved", help="Assume that an approver has approved the request.")
    ] = False,
    file: Annotated[
        str, typer.Option(help="Check the policy in this file instead of the stored policy.")
    ] = "",
    at: Annotated[
        str, typer.Option(metavar="WHEN", help="Assume this time, like 7d from now or 2027-01-31.")
    ] = "",
    result_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Assume a result of this size.")
    ] = "0",
    tcb_status: Annotated[
        str, typer.Option(metavar="STATUS", help="Assume that the machine has this TCB status.")
    ] = "UpToDate",
    advisory: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Assume that this Intel advisory affects the machine."),
    ] = None,
    machine: Annotated[
        str, typer.Option(metavar="PPID", help="Assume the machine with this PPID.")
    ] = "",
) -> None:
    """Show what the policies would decide and why, without running anything.

    Examples:
        strongroom policy check ledger --agent aml --to reports
        strongroom policy check ledger --against-log --file stricter.cedar
    """
    if against_log:
        from strongroom_cli.commands.policy.hindsight import show_flips

        supposed = (
            at or url or approved or advisory or machine or release_to or len(datasets or ()) > 1
        )
        if supposed or (action, result_size, tcb_status) != ("run", "0", "UpToDate"):
            message = "--against-log checks one policy, and takes every fact from the log."
            raise wrong_usage(
                message,
                "With --against-log, give at most one dataset, and only --file, --agent and --to.",
            )
        proposed = _read(file) if file else None
        return show_flips("".join(datasets or ()), proposed, agent, to)
    if not agent and not release_to:
        raise wrong_usage("Give --agent, --release-to or --against-log.")
    request = pb.CheckPolicyRequest(
        release_to_mrenclave=release_to,
        agent=agent,
        datasets=datasets,
        caller=to,
        action=action,
        url=url,
        method=method,
        approved=approved,
        proposed_cedar=_read(file) if file else None,
        time=parsed(parse_time, at, "--at") if at else None,
        result_bytes=parsed(parse_size, result_size, "--result-size"),
        tcb_status=tcb_status,
        advisories=listed(advisory),
        machine=machine,
    )
    with connect() as broker:
        checked = broker.policies.CheckPolicy(request)
    lines = ["Permitted." if checked.permitted else "Refused."]
    for verdict in checked.verdicts:
        lines += [f"  {verdict.explanation}", *[f"    {verdict.hint}"] * bool(verdict.hint)]
    output.answer(output.plain(checked), "\n".join(lines))
    raise typer.Exit(0 if checked.permitted else REFUSED)


def _read(file: str) -> str:
    text = read_text(file, MAX_POLICY, "The policy").replace("\r\n", "\n")
    if not text.strip():
        message = (
            "The policy is empty. If it was piped in, the command before the pipe may have failed."
        )
        raise wrong_usage(
            message, "To set a policy that permits nothing, give a file with only a // comment."
        )
    check_at_most(len(text.encode()), MAX_POLICY, "The policy")
    return text
