"""`steward`: holding a share of a sealed broker's key, and witnessing its log."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strongroom._broker.profiles import default_home
from strongroom_attestation.dcap.appraisal import Expectations
from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.receipt.documents import Trust
from strongroom_cli import machine, output, progress
from strongroom_cli.arguments import consent
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import parsed, wrong_usage
from strongroom_cli.invocation import JSON, command
from strongroom_proto.errors import Code, StrongroomError

if TYPE_CHECKING:
    from strongroom_host.steward.home import Home, Record

_Token = Annotated[
    str,
    typer.Argument(
        help="The steward token that the operator's `init` printed, or a file that contains it."
    ),
]


@contextmanager
def _opened() -> Iterator["Home"]:
    machine.require_linux()
    from strongroom_host.steward.home import Home

    with closing(Home(default_home() / "steward")) as home:
        yield home


@command(JSON)
def init(
    name: Annotated[
        str, typer.Option(help="Your organisation's name, as errors and receipts will show it.")
    ],
    simulation: Annotated[
        bool,
        typer.Option(
            "--simulation", help="Serve only a simulated broker. This cannot be changed later."
        ),
    ] = False,
    accept_status: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STATUS",
            help="Accept this TCB status for the broker's machine, as well as UpToDate.",
        ),
    ] = None,
    accept_advisory: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Accept this Intel advisory on the broker's machine."),
    ] = None,
    machine_: Annotated[
        list[str] | None,
        typer.Option(
            "--machine",
            metavar="PPID",
            help="Unlock the broker only on the machine with this PPID. May be repeated.",
        ),
    ] = None,
) -> None:
    """Create a steward's key and secret share. Give the printed key to the broker's operator.

    Examples:
        strongroom steward init --simulation --name bank-a
        strongroom steward init --name bank-a --accept-status SWHardeningNeeded
    """
    machine.require_linux()
    from strongroom_host.steward.home import Home

    wanted = Expectations(accept_status or (), accept_advisory or (), machines=machine_ or ())
    with closing(Home.create(default_home() / "steward", name, simulation, wanted)) as home:
        key = str(home.read().steward.key)
    text = f"Made the steward {name} in {home.folder}. Keep a safe copy of that folder."
    fields = {"key": key, "name": name, "folder": str(home.folder), "simulated": simulation}
    output.answer(fields, f"{output.marked(text, simulation)}\nIts key:\n{key}")


@command()
def serve(
    token: _Token = "",
    approve: Annotated[
        str,
        typer.Option(
            metavar="MEASUREMENT",
            help="Approve this measurement as the first release, without rebuilding it.",
        ),
    ] = "",
    address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Connect to the broker at this address from now on. May be repeated. [default: "
            "the address in the token]",
        ),
    ] = None,
    monitor: machine.Monitor = "",
    log_format: machine.LogFormat = machine.LogFormatName.TEXT,
) -> None:
    """Unlock the broker and witness its log, until SIGTERM.

    Only the first start needs arguments.

    Examples:
        strongroom steward serve TOKEN --approve MEASUREMENT
        strongroom steward serve --monitor 127.0.0.1:9466
    """
    with _opened() as home:
        from strongroom_host.broker.settings.broker import check_address
        from strongroom_host.steward import service
        from strongroom_host.telemetry.process import observed

        with home.changing() as record:
            _take(record, token)
            if address:
                record.addresses = [parsed(check_address, given, "--address") for given in address]
            if approve and record.approved not in ("", _measurement(approve)):
                message = f"This steward has already approved another release: {record.approved}."
                raise wrong_usage(message, "Leave out --approve, or use `steward approve`.")
            record.approved = record.approved or (approve and _measurement(approve))
        if not record.approved:
            hint = "Run `strongroom steward approve MEASUREMENT`, or give --approve."
            raise wrong_usage("This steward has approved no release.", hint)
        with observed("steward", log_format):
            if record.simulation:
                service.log.warning("%s", output.SIMULATED)
            service.serve(home, monitor)


@command(JSON)
def status() -> None:
    """Show what this steward has approved and witnessed, and any fork that it has refused.

    Examples:
        strongroom steward status
        strongroom steward status --json
    """
    with _opened() as home:
        from strongroom_host.steward import review, service

        record, forks = home.read(), home.forks()
        facts, (noted, state) = home.note(record.approved), home.note("state") or (0, "")
    witnessed = record.witnessed
    checkpoint = LogKey.parse(witnessed.log_key).open(witnessed.note) if witnessed.note else None
    is_running = time.time() < noted + 3 * service.STATE_SECONDS
    fields = {
        "name": record.name,
        "key": str(record.steward.key),
        "state": state if is_running else "It is not running.",
        "addresses": record.addresses,
        "approved": record.approved,
        "log_key": witnessed.log_key,
        "log_size": checkpoint.size if checkpoint else 0,
        "forks": [*map(str, forks)],
    }
    described = review.describe(facts) if facts else []
    more = {"checkpoint": witnessed.note, "release": described, "simulated": record.simulation}
    text = "\n".join([output.details(fields), *described])
    output.answer(fields | more, output.marked(text, record.simulation))


@command(JSON)
def approve(
    measurement: Annotated[
        str,
        typer.Argument(
            help="The release's measurement, which the operator's `init` or `upgrade` printed."
        ),
    ],
    token: Annotated[
        str,
        typer.Option(
            help="The steward token from the operator, if this steward has no broker yet."
        ),
    ] = "",
    rebuild: Annotated[
        bool,
        typer.Option(
            help="First rebuild the release from this installation, and compare the measurements."
        ),
    ] = True,
    accept_ca: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHA256",
            help="Accept a public CA that the release's gateway trusts but this machine does not "
            "have.",
        ),
    ] = None,
    jail: machine.BestJail = None,
    yes: consent.Yes = False,
) -> None:
    """Rebuild a release, show what it changes, and approve it in place of the previous release.

    The release is fetched from the launcher, which must be running. After the approval, the broker
    stops answering until it is restarted with the new release.

    Examples:
        strongroom steward approve MEASUREMENT
        strongroom steward approve MEASUREMENT --token TOKEN --yes
    """
    measurement = _measurement(measurement)
    with _opened() as home:
        from strongroom_host.image.store import Store
        from strongroom_host.jail.walls import Jail
        from strongroom_host.steward import review

        token = _take(record := home.read(), token)
        release, before = review.fetch(record.addresses, measurement), home.note(record.approved)
        release.require_fit(record, before)
        release.require_known_cas(accept_ca or (), before)
        if rebuild:
            walls = Jail.prepare(machine.chosen_jail(jail))
            with progress.bar("Rebuilding the release"):
                release.rebuild(Store(default_home() / "images"), walls, before)
        changes = review.changes(before, release.facts) if before else []
        lines = [f"The release {measurement}:", *review.describe(release.facts)]
        lines += [f"Since {record.approved[:16]}, which is approved now:"] * bool(changes) + changes
        if measurement != record.approved and home.note(measurement):
            lines.append(
                "This release was approved before, and then replaced. It may have flaws that "
                "were fixed later."
            )
        lines.append("This machine builds the same image." if rebuild else "It was NOT rebuilt.")
        output.notices(lines)
        if not yes:
            consent.require("This release will be given the steward's share.", "approve")
        with home.changing() as record:
            _take(record, token)
            record.approved = measurement
            home.keep_note(measurement, release.facts)
    fields = {"approved": measurement, "rebuilt": rebuild, "changes": changes}
    text = output.marked(f"Approved {measurement}.", record.simulation)
    output.answer(fields | {"simulated": record.simulation}, text)


@command(JSON)
def accept(
    checkpoint: Annotated[
        str, typer.Argument(help="A file with the restored log's checkpoint, or - for stdin.")
    ],
    yes: consent.Yes = False,
) -> None:
    """Accept an earlier checkpoint, after a restore that you agreed to.

    `steward status` lists the checkpoint's file.

    Examples:
        strongroom steward accept restored.checkpoint
        strongroom steward accept restored.checkpoint --yes
    """
    note = read_text(checkpoint, 1 << 20, "The checkpoint")
    with _opened() as home:
        last = (record := home.read()).witnessed
        size = record.steward.accept(note).size  # on a copy, which checks it
        lost = max(LogKey.parse(last.log_key).open(last.note).size - size, 0)
        if not yes:
            consequence = (
                f"The log will continue from entry {size}. It loses at least {lost} entries that "
                "this steward witnessed, and possibly more if the operator added entries to the "
                "copy. Any revocation, spent budget or destruction in the lost entries is undone."
            )
            consent.require(consequence, "accept")
        with home.deciding() as steward:
            steward.accept(note)
    text = (
        f"Accepted the log at {size} entries. After the restore, each owner must run `strongroom "
        "reconfirm`."
    )
    fields = {"log_size": size, "forgotten_at_least": lost, "simulated": record.simulation}
    output.answer(fields, output.marked(text, record.simulation))


@command(JSON)
def trust(file: Annotated[Path, typer.Argument(dir_okay=False)]) -> None:
    """Save a trust file with the broker's keys as this steward attested them, for `login` and
    `verify`.

    Examples:
        strongroom steward trust trust.json
        strongroom steward trust trust.json --json
    """
    with _opened() as home:
        witnessed = (record := home.read()).witnessed
    if not witnessed.ca:
        message = "This steward has not witnessed its broker yet."
        raise StrongroomError(Code.NOT_SET_UP, message, "See `strongroom steward status`.")
    log_key = LogKey.parse(witnessed.log_key).open(witnessed.note).signer
    made = Trust(log_key, witnessed.broker_key, record.root * record.simulation, witnessed.ca)
    file.write_bytes(made.write())
    text = f"Saved {file}, whose fingerprint is {made.fingerprint}."
    fields = {"file": str(file), "fingerprint": made.fingerprint, "simulated": record.simulation}
    output.answer(fields, output.marked(text, record.simulation))


def _take(record: "Record", token: str) -> str:
    """Returns the token itself, as stdin can be read only once."""
    from strongroom_host.steward.home import Token

    if token == "-" or os.path.isfile(token):  # noqa: S105
        token = read_text(token, 1 << 16, "The token")
    if token:
        record.take(Token.parse(token))
    if not record.addresses:
        raise wrong_usage(
            "This steward has no broker yet.",
            "Give the steward token that the operator's `init` printed.",
        )
    return token


def _measurement(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", measurement := text.strip().lower()):
        raise wrong_usage(
            "A measurement is 64 hexadecimal digits.", "Copy the whole measurement again."
        )
    return measurement
