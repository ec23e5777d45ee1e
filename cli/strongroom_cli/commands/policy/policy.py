from typing import Annotated, Any

import typer

from strongroom import _sealed
from strongroom._connection import pages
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
    reason: Annotated[str, typer.Option(help="Why the risk is bearable, for auditors.")],
    expires: Annotated[str, typer.Option(metavar="WHEN", help="Like 30d or 2027-01-31.")],
    dataset: Scope = "",
    tcb: Annotated[
        list[str] | None, typer.Option(metavar="STATUS,...", help="Like OutOfDate.")
    ] = None,
    advisory: Annotated[
        list[str] | None, typer.Option(metavar="ID,...", help="Like INTEL-SA-00615.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Enclaves that their host can read.")
    ] = False,
) -> None:
    """Let keys go, for a time, to machines that are not up to date. `revoke --grant` undoes it.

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
        output.notice("This covers runs on a task alone. Each dataset's owner decides for it.")


@command(PROFILE, JSON)
def scan(
    dataset: Scope = "",
    block: Annotated[
        str, typer.Option(metavar="KIND[=PATTERN]", help="Refuse calls that hold it.")
    ] = "",
    redact: Annotated[
        str, typer.Option(metavar="KIND[=PATTERN]", help="Take it out of them.")
    ] = "",
) -> None:
    """Block or redact a card, iban, secret, email, ssn or pattern. `revoke --grant` undoes it.

    Examples:
        strongroom policy scan ledger --redact card
        strongroom policy scan ledger --block 'account=ACC-[0-9]{8}'
    """
    if bool(block) == bool(redact):
        hint = "Like --redact card, or --block 'account=ACC-[0-9]{8}'."
        raise wrong_usage("Give one --block or one --redact.", hint)
    kind, _, pattern = (block or redact).partition("=")
    _add_rule(dataset=dataset, detect=kind, pattern=pattern, redact=bool(redact))


@command(PROFILE, JSON)
def suspend(
    dataset: Scope = "",
    on: Annotated[
        str, typer.Option(metavar="ALERT,...", help="Which alerts.")
    ] = "refusals,calls,bytes",
) -> None:
    """Have a run stopped when it raises an alert. `revoke --grant` undoes it.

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
    schema: Annotated[bool, typer.Option("--schema", help="Show what a policy can test.")] = False,
    version: Annotated[
        int, typer.Option(min=0, max=INT32, show_default=False, help="An earlier version.")
    ] = 0,
) -> None:
    """Print a policy, ready to edit and `set`.

    Examples:
        strongroom policy show ledger > ledger.cedar
        strongroom policy show --schema
    """
    request = pb.GetPolicyRequest(dataset=dataset, version=version)
    with connect() as broker:
        policy = broker.policies.GetPolicy(request).policy
    text = policy.schema if schema else policy.cedar.strip() or "// Nothing is permitted."
    output.answer(output.plain(policy), text.rstrip())
    output.notices(f"Warning: {warning}" for warning in policy.warnings if not schema)


@command(PROFILE, JSON)
def set_(
    arguments: Annotated[
        list[str], typer.Argument(metavar="[DATASET] FILE", help="The file may be - for stdin.")
    ],
    operator: Annotated[bool, typer.Option("--operator", help="In place of a dataset.")] = False,
    replaces: Annotated[
        int,
        typer.Option(
            min=0, max=INT32, show_default=False, help="Fail unless this is the current version."
        ),
    ] = 0,
    identities: Identities = None,
) -> None:
    """Replace a policy, grants and all.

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
        if dataset and _sealed.is_sealed(broker):
            old = broker.policies.GetPolicy(pb.GetPolicyRequest(dataset=dataset)).policy
            _sealed.rebuild_for(broker, old.cedar, request.cedar, terminal())
        made = broker.policies.SetPolicy(request)
        whose = f"policy of {dataset}" if dataset else "operator's policy"
        text = f"The {whose} is now at version {made.policy.version}."
        proposing.conclude(broker, made.proposal, output.plain(made.policy), text)


@command(PROFILE, JSON)
def check(
    datasets: Annotated[list[str] | None, typer.Argument(help="Each NAME or NAME@VERSION.")] = None,
    agent: Agent = "",
    release_to: Annotated[str, typer.Option(metavar="MRENCLAVE", help="In place of --agent.")] = "",
    against_log: Annotated[
        bool, typer.Option("--against-log", help="Show the past decisions that it would flip.")
    ] = False,
    to: To = "",
    action: Annotated[
        str,
        typer.Option(
            help="run, result, failure, diagnostics, inspect, transcript, derive, delegate or get."
        ),
    ] = "run",
    url: Annotated[str, typer.Option(help="In place of an action, a call to this.")] = "",
    method: Annotated[str, typer.Option(help="With --url.")] = "GET",
    approved: Annotated[bool, typer.Option("--approved", help="As if a person had.")] = False,
    file: Annotated[str, typer.Option(help="Try this policy in place of the stored one.")] = "",
    at: Annotated[str, typer.Option(metavar="WHEN", help="Like 7d or 2027-01-31.")] = "",
    result_size: Annotated[str, typer.Option(metavar="SIZE", help="Suppose such a result.")] = "0",
    tcb_status: Annotated[str, typer.Option(metavar="STATUS", help="Of the machine.")] = "UpToDate",
    advisory: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="That affects it.")
    ] = None,
    machine: Annotated[str, typer.Option(metavar="PPID", help="Suppose this machine.")] = "",
) -> None:
    """Say what would be decided and why, without running anything.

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
            message = "--against-log takes its facts from the log, and tries one policy."
            raise wrong_usage(message, "Use --file, --agent and --to.")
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
        message = "The policy is empty, as it is when the command that feeds it fails."
        raise wrong_usage(message, "To permit nothing, give a // comment.")
    check_at_most(len(text.encode()), MAX_POLICY, "The policy")
    return text
