"""`redteam`: check that this machine's cage holds."""

import signal
from typing import Annotated

import typer

from strongroom_cli import output, progress
from strongroom_cli.machine import JailName, require_linux
from strongroom_cli.options import Json, listed
from strongroom_proto.errors import FAILED, Code, StrongroomError, quoted


def redteam(
    jail: Annotated[
        list[JailName] | None, typer.Option(help="May be repeated. [default: all that work here]")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CASE,...", help="Like files, or files/read.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine's cage with harmless misbehaving agents, on a throwaway broker.

    Examples:
        strongroom redteam
        strongroom redteam --jail bubblewrap --only files,paths/dots
    """
    require_linux()
    from strongroom_cli.redteam import addresses, report, trials
    from strongroom_cli.redteam.cases import CASES
    from strongroom_host.jail import walls

    names = {case.name: {case.name, case.name.partition("/")[0]} for case in CASES}
    if unknown := set(wanted := listed(only)).difference(*names.values()):
        groups = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
        message = f"There is no case {quoted(min(unknown))}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, f"The groups are {groups}.")
    cases = [case for case in CASES if not wanted or names[case.name].intersection(wanted)]

    jails, unavailable = [], {}
    for kind in dict.fromkeys(map(walls.JailKind, jail or JailName)):
        try:
            walls.check(kind)
            jails.append(kind.value)
        except StrongroomError as error:
            if jail or kind == walls.JailKind.NONE:  # what stops that one stops them all
                raise
            unavailable[kind.value] = error.message.removesuffix(".")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder is removed
    with progress.bar(f"Trying {len(cases)} cases"):
        found = report.document(cases, trials.run(cases, jails), unavailable, addresses.check())
    output.answer(as_json, found, report.text(found))
    raise typer.Exit(0 if found["passed"] else FAILED)
