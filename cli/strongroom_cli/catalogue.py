"""Every command, and where it is. Only the one that is asked for is imported."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup
from typer.main import get_command, get_group

from strongroom_cli.help import Command, write_examples
from strongroom_cli.invocation import declared

if TYPE_CHECKING:
    from typer import _click

# Each names its module in `commands`. A verb is one command there, and a noun is all of them.
SECTIONS = {
    "The main job, in order": {
        "demo": (
            "operations.demo",
            "Watch an agent be refused, granted and run on a sealed ledger.",
        ),
        "init": ("operations.broker", "Create a broker and its first profile."),
        "serve": ("operations.broker", "Run the broker in the foreground."),
        "status": ("operations.broker", "Check that the broker and a worker are ready."),
        "dataset": ("data.dataset", "Seal, list, share, retain and destroy datasets."),
        "agent": ("agents.agent", "Add, list and review agents."),
        "grant": (
            "policy.grant",
            "Permit a caller to run one version of an agent, or request that.",
        ),
        "run": ("runs.run", "Run an agent in an attested enclave."),
        "trust": ("audit.trust", "Export and show the broker's public keys, for `verify`."),
        "verify": ("audit.verify", "Verify a receipt offline."),
    },
    "Writing agents": {
        "new": ("agents.authoring", "Create a working agent, with a test and sample data."),
        "dev": ("agents.authoring", "Try an agent's project on a temporary broker."),
        "image": ("agents.image", "Build, measure, compare and sign images."),
    },
    "Calling agents": {
        "login": ("operations.login", "Log in to a broker that someone else runs."),
        "runs": ("runs.runs", "List, follow, read and cancel runs."),
        "sessions": ("runs.sessions", "List and close sessions. `run --interactive` opens one."),
        "mcp": ("runs.mcp", "Offer the agents that you may run as MCP tools."),
    },
    "Governing data": {
        "tower": ("policy.tower", "Serve the web console for owners, approvers and auditors."),
        "policy": ("policy.policy", "Show, replace and test Cedar policies."),
        "revoke": ("policy.grant", "Remove grants, and stop their runs."),
        "requests": ("policy.requests", "Review the grants that authors have requested."),
        "proposals": (
            "policy.proposals",
            "Review and sign changes to datasets with several owners.",
        ),
        "approvals": (
            "policy.approvals",
            "Approve or deny runs, calls and results that are waiting.",
        ),
        "steward": ("operations.steward", "Unlock and witness a sealed broker."),
        "secret": ("data.secret", "Store secrets for destinations and enclaves."),
        "storage": ("data.storage", "Show storage use, and delete unfinished uploads."),
    },
    "Auditing": {
        "log": ("audit.log", "Read, export and verify the transparency log."),
        "audit": ("audit.audit", "Export bundles and write reports for auditors."),
        "transcript": ("audit.transcript", "Show a run's task and its outside calls."),
        "quote": ("audit.quote", "Read and verify SGX and TDX quotes offline."),
    },
    "Operating": {
        "identity": ("operations.identity", "Add, renew, revoke and export identities."),
        "destination": ("policy.destination", "Register the outside servers that agents may call."),
        "worker": ("operations.worker", "Run a worker for a broker."),
        "doctor": ("operations.checks", "Check that this machine can launch an enclave."),
        "redteam": ("operations.checks", "Test this machine's isolation with misbehaving agents."),
        "pool": ("runs.pool", "Set how many enclaves are kept ready for each agent."),
        "base": ("agents.base", "Manage the bases that images are built on."),
        "collateral": ("audit.collateral", "Fetch Intel's collateral, and give it to a broker."),
        "keys": ("operations.keys", "Rotate the log key, the CA and the token key."),
        "custody": ("operations.custody", "Show where the master key is kept, and rotate it."),
        "cluster": ("operations.cluster", "Move a broker to PostgreSQL and S3."),
        "upgrade": ("operations.broker", "Upgrade a cluster or a sealed broker to this release."),
        "backup": ("operations.backups", "Back up a running broker."),
        "restore": ("operations.backups", "Create a broker from a backup."),
        "reconfirm": (
            "operations.backups",
            "After a restore, confirm that your policies still apply.",
        ),
    },
    "Your shell": {
        "completion": ("completion", "Print a script for Tab completion in your shell."),
    },
}
COMMANDS = {name: command for section in SECTIONS.values() for name, command in section.items()}
_MORE_MODULES = {"dataset": ("data.pipelines", "data.owners", "data.retention", "data.pseudonyms")}

# Every noun answers to `list` and `show`. These are no collection, or another noun's.
ALIASES = {
    "audit list": "log list",
    "audit show": "log show",
    "cluster list": "status",
    "cluster show": "status",
    "custody list": "custody status",
    "custody show": "custody status",
    "image list": "agent list",
    "quote list": "quote inspect",
    "quote show": "quote inspect",
    "steward list": "steward status",
    "steward show": "steward status",
    "storage list": "storage usage",
    "storage show": "storage usage",
    "transcript list": "runs list",
    "transcript show": "transcript open",
    "trust list": "trust show",
}

_Resolved = tuple[str | None, "_click.Command | None", list[str]]


class _Group(TyperGroup):
    def invoke(self, ctx: "_click.Context") -> object:
        if not ctx._protected_args:
            _show_usage(ctx)
        return super().invoke(ctx)

    def list_commands(self, ctx: "_click.Context") -> list[str]:
        return [*self.commands, *self._aliases()]

    def get_command(self, ctx: "_click.Context", cmd_name: str) -> "_click.Command | None":
        meant = self._aliases().get(cmd_name)
        return load(meant) if meant else self.commands.get(cmd_name)

    def _aliases(self) -> dict[str, str]:
        return {
            verb: ALIASES[words]
            for verb in ("list", "show")
            if (words := f"{self.name} {verb}") in ALIASES
        }

    def format_commands(self, ctx: "_click.Context", formatter: "_click.HelpFormatter") -> None:
        rows = [(name, command.short_help or "") for name, command in self.commands.items()]
        rows += [(verb, f"The same as `{meant}`.") for verb, meant in self._aliases().items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def format_epilog(self, ctx: "_click.Context", formatter: "_click.HelpFormatter") -> None:
        first = [
            command.examples[:1]
            for command in self.commands.values()
            if isinstance(command, Command)
        ]
        write_examples(formatter, [line for examples in first[:3] for line in examples])


class _Top(_Group):
    def resolve_command(self, ctx: "_click.Context", args: list[str]) -> _Resolved:
        if args[0] == "help":
            args = [*args[1:], "--help"]
        name, _, rest = super().resolve_command(ctx, args)
        return name, load(name) if name else None, rest

    def format_commands(self, ctx: "_click.Context", formatter: "_click.HelpFormatter") -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), command[1]) for name, command in section.items()]
                )
        formatter.write("\nFor options and examples: strongroom COMMAND --help\n")


@cache
def top() -> "_click.Command":
    """It has a stand-in for each command, which is enough for help, suggestions and Tab."""
    summary = "Run AI agents on sensitive data in attested enclaves. Try: strongroom demo"
    app = _app(cls=_Top, help=summary, callback=_top_options)
    for name, (_, summary) in COMMANDS.items():
        app.command(name, cls=Command, help=summary)(lambda: None)
    return get_group(app)


@cache
def load(words: str) -> "_click.Command":
    """Such as "run", "dataset" or "dataset add"."""
    name, _, verb = words.partition(" ")
    place, summary = COMMANDS[name]
    callbacks: dict[str, Callable[..., None]] = {}
    for module in (place, *_MORE_MODULES.get(name, ())):
        callbacks |= declared[import_module(f"strongroom_cli.commands.{module}").__name__]
    if name in callbacks:
        (app := _app()).command(name, cls=Command)(callbacks[name])
        return get_command(app)
    app = _app(name=name, cls=_Group, help=summary)
    for word, callback in callbacks.items():
        app.command(word, cls=Command)(callback)
    noun = get_group(app)
    return noun.commands[verb] if verb else noun


def every_command() -> Iterator[tuple[str, Command]]:
    """Each that can be run, by its words. This imports them all."""
    for name in COMMANDS:
        found = load(name)
        for verb, command in (
            found.commands.items() if isinstance(found, TyperGroup) else [("", found)]
        ):
            if isinstance(command, Command):
                yield f"{name} {verb}".strip(), command


def _app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        **settings,
    )


def _show_usage(ctx: "_click.Context") -> NoReturn:
    typer.echo(ctx.get_help(), err=True)
    raise typer.Exit(2)


def _show_version(ctx: typer.Context, given: bool) -> None:
    if given and not ctx.resilient_parsing:
        from importlib.metadata import version

        typer.echo(f"strongroom {version('strongroom')}")
        raise typer.Exit


def _top_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
