"""Commands for backups, restoring one, and reconfirming what it brought back."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from strongroom._policy import restore_holds
from strongroom_cli import output, progress
from strongroom_cli.arguments import age_keys, consent
from strongroom_cli.arguments.options import listed, wrong_usage
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_cli.machine import broker_folder, require_linux
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import writing
from strongroom_proto.text import format_size
from strongroom_proto.v1 import lifecycle_pb2 as pb


@command(PROFILE, JSON)
def backup(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="A new file, or - for stdout.")],
) -> None:
    """Back up a running broker. The backup is encrypted to the broker's backup recipients.

    Examples:
        strongroom backup backup.age
    """
    if (piped := str(file) == "-") and (output.as_json or sys.stdout.isatty()):
        message = "A backup to stdout must be piped or redirected, and cannot be used with --json."
        raise wrong_usage(message, "Name a file.")
    if not piped and file.is_file():
        raise StrongroomError(Code.ALREADY_EXISTS, f"{file} already exists.")
    size = 0
    with (
        connect() as broker,
        nullcontext(sys.stdout.buffer) if piped else writing(file) as out,
        progress.bar("Backing up", "bytes") as bar,
    ):
        for reply in broker.lifecycle.CreateBackup(pb.CreateBackupRequest()):
            bar.at(size := size + out.write(reply.data), 0)
    made = reply.summary
    text = f"Saved {format_size(size)}, with the fingerprint {made.fingerprint}."
    output.notices(
        f"Damaged or missing on the broker, and therefore in this backup: {name}"
        for name in made.damaged
    )
    if piped:
        output.notice(text)
    else:
        output.answer({"file": str(file), "size_bytes": size} | output.plain(made), text)
    raise typer.Exit(1 if made.damaged else 0)


@command(JSON)
def restore(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="A backup, or - for stdin.")],
    identity: Annotated[
        Path | None,
        typer.Option(
            metavar="KEYFILE",
            help="The private age key of a backup recipient. Without it, FILE must be already "
            "decrypted.",
        ),
    ] = None,
    trust: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The broker's trust file, from `trust export`, to check that the backup is "
            "genuine.",
        ),
    ] = None,
    fingerprint: Annotated[
        str, typer.Option(help="The fingerprint that `backup` printed, instead of --trust.")
    ] = "",
    revoke: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Identities that were revoked after the backup. They are revoked again.",
        ),
    ] = None,
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="The address to serve on. [default: the address in the backup]",
        ),
    ] = "",
    host: Annotated[
        list[str] | None,
        typer.Option(
            help="A host name that other machines use to reach this one. May be repeated."
        ),
    ] = None,
) -> None:
    """Create a broker from a backup, and print the code that an admin needs to unlock it.

    Examples:
        strongroom restore backup.age --identity recovery.key --trust trust.json
    """
    require_linux()
    from strongroom_host.broker.app import restore
    from strongroom_host.broker.operations import backup_reader

    fingerprint = fingerprint.strip().lower()
    if not re.fullmatch("" if trust else "[0-9a-f]{64}", fingerprint):
        raise wrong_usage(
            "The backup must be authenticated, because anyone can encrypt a file to a recovery "
            "recipient.",
            "Give either --trust FILE, or the whole --fingerprint that `backup` printed.",
        )
    pin = evidence.read_trust(trust) if trust else fingerprint
    keys = age_keys.read_identities(identity) if identity else []
    folder = broker_folder()
    with (
        nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as source,
        progress.bar("Restoring", "bytes") as bar,
    ):
        done = restore.restore(
            folder,
            lambda room: backup_reader.unpack(bar.reading(source), keys, room, pin),
            changes={name: value for name, value in (("listen", listen), ("hosts", host)) if value},
            revoke=listed(revoke),
        )
    when = f"{done.backed_up:%Y-%m-%dT%H:%M:%SZ}"
    lines = [
        f"Restored the broker in {folder} as it was at {when}. Later changes are lost.",
        "Next: strongroom serve",
        _unlocking(done.code),
        "After the admin has done that, each owner runs: strongroom reconfirm",
        "For a profile on this machine: strongroom identity recover NAME",
    ]
    document = {
        "folder": str(folder),
        "address": done.address,
        "simulated": done.simulated,
        "fingerprint": done.fingerprint,
        "backup_time": when,
        "log_size": done.log_size,
        "code": done.code,
        "damaged": done.damaged,
    }
    output.notices(f"A file of {version} is damaged or missing." for version in done.damaged)
    output.answer(document, "\n".join(lines))
    raise typer.Exit(1 if done.damaged else 0)


@command(PROFILE, JSON)
def reconfirm(
    digests: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DIGEST",
            help="The digest that this command showed for a policy that you have read.",
        ),
    ] = None,
    code: Annotated[
        str,
        typer.Option(
            help="The code that `restore` printed, or - for stdin. One admin must give it before "
            "anyone can reconfirm."
        ),
    ] = "",
    new_code: Annotated[
        bool,
        typer.Option(
            "--new-code", help="Replace a lost code. Run this on the broker's own machine."
        ),
    ] = False,
) -> None:
    """After a restore, review the policies of everything that you own, and confirm them.

    Examples:
        strongroom reconfirm --code 7c1e0b9a52d84f36a0c47be19d2f6e83
        strongroom reconfirm
        strongroom reconfirm 3f9a1c0de2b47788
    """
    if new_code:
        if digests or code:
            raise wrong_usage(
                "--new-code only prints a code.", "Use --new-code without --code or a digest."
            )
        code = _replace_code()
        output.answer({"code": code}, _unlocking(code))
        return
    with connect() as broker:
        if code:
            restore_holds.unlock(broker, sys.stdin.readline() if code == "-" else code)
        holds = restore_holds.waiting(broker)
        if not digests and not (holds and consent.can_ask()):
            text = "\n\n".join(map(_shown, holds)) or "You have nothing to reconfirm."
            output.answer({"holds": [*map(output.plain, holds)]}, text)
            return
        matches = (restore_holds.matching(holds, digest) for digest in digests or ())
        chosen = {hold.scope: hold for hold in matches}
        awaiting = {}
        for hold in chosen.values() or filter(_agreed, holds):
            awaiting[hold.scope] = others = restore_holds.reconfirm(broker, hold)
            if not output.as_json:
                rest = f" It still waits for {', '.join(others)}." if others else ""
                output.say(f"Reconfirmed {restore_holds.title(hold)}.{rest}")
    if output.as_json:
        output.document({"awaiting": awaiting})


def _replace_code() -> str:
    require_linux()
    from strongroom_host.broker.app.installation import open_installation
    from strongroom_host.broker.core.governance import restore_lock

    with open_installation(broker_folder()) as opened:
        return opened.run(restore_lock.new_code)


def _agreed(hold: pb.Hold) -> bool:
    output.say(f"\n{_shown(hold)}")
    return not hold.confirmed and typer.confirm("Is all of this still wanted?", err=True)


def _unlocking(code: str) -> str:
    return (
        "Give this command only to someone who you know is still an admin: strongroom reconfirm "
        f"--code {code}"
    )


def _shown(hold: pb.Hold) -> str:
    when = output.plain(hold)["backup_time"]
    policy = hold.cedar.strip().splitlines() or ["(permits nothing)"]
    lines = [f"== {restore_holds.title(hold)}, from a backup of {when}", *hold.facts]
    lines += [f"policy version {hold.policy_version}:", *(f"| {line}" for line in policy)]
    lines.append(f"Waits for {', '.join(hold.awaiting)}.")
    if not hold.confirmed:
        lines.append(
            "If anything was revoked or destroyed after the backup, do that again. When all is "
            f"correct: strongroom reconfirm {hold.digest[: restore_holds.SHORT]}"
        )
    return "\n".join(lines)
