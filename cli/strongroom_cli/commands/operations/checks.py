"""`doctor` and `redteam`: whether this machine can run enclaves, and whether its cage holds."""

import os
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_collateral
from strongroom_cli.arguments.options import listed, wrong_usage
from strongroom_cli.invocation import JSON, command
from strongroom_cli.machine import Backend, Jail, JailName, require_linux
from strongroom_proto.errors import FAILED, StrongroomError, quoted


@command(JSON)
def doctor(
    backend: Backend = None,
    jail: Jail = JailName.BUBBLEWRAP,
    collateral: Annotated[
        Path | None,
        typer.Option(help="Intel's collateral, which is needed to verify a hardware quote."),
    ] = None,
) -> None:
    """Check this machine, then launch an enclave and verify its quote.

    Examples:
        strongroom doctor
        strongroom doctor --backend sgx --collateral collateral.json
    """
    from strongroom_cli.commands.agents.building import local_store

    store = local_store()
    from strongroom_host.jail.walls import JailKind
    from strongroom_host.worker import backends
    from strongroom_host.worker.doctor import examine

    name = backend or backends.default(simulated=not os.path.exists(backends.DEVICE))
    given = read_collateral(collateral) if collateral else {}
    findings = []
    for finding in examine(name, JailKind(jail), store, given):
        findings.append(finding)
        if not output.as_json:
            output.say(
                f"{finding.status:7} {finding.check:11} {finding.detail}"
                + f"\n{'':20}{finding.remedy}" * bool(finding.remedy)
            )
    ready = all(finding.status != "failed" for finding in findings)
    document = {
        "backend": name,
        "ready": ready,
        "simulated": name != "sgx",
        "checks": [*map(asdict, findings)],
    }
    verdict = f"This machine {'can' if ready else 'cannot'} run the {name} backend."
    output.answer(document, output.marked(f"\n{verdict}", name != "sgx"))
    raise typer.Exit(0 if ready else 1)


@command(JSON)
def redteam(
    jail: Annotated[
        list[JailName] | None,
        typer.Option(
            help="The jail to test. May be repeated. [default: all that work on this machine]"
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CASE,...", help="Run only these groups or cases, such as files or files/read."
        ),
    ] = None,
) -> None:
    """Test this machine's isolation with harmless misbehaving agents, on a temporary broker.

    Examples:
        strongroom redteam
        strongroom redteam --jail bubblewrap --only files,paths/dots
        strongroom redteam --jail none --only sandbox
    """
    require_linux()
    from strongroom_cli.redteam import addresses, report, trials
    from strongroom_cli.redteam.cases import CASES, SANDBOX
    from strongroom_host.jail import walls

    names = {case.name: {case.name, case.name.partition("/")[0]} for case in CASES}
    if unknown := set(wanted := listed(only)).difference(*names.values()):
        groups = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
        raise wrong_usage(f"There is no case {quoted(min(unknown))}.", f"The groups are {groups}.")
    if wanted:
        cases = [case for case in CASES if names[case.name].intersection(wanted)]
    else:
        cases = [case for case in CASES if SANDBOX not in names[case.name]]
        output.notice(
            "The sandbox cases were skipped, because they download wheels. To run them, give "
            f"--only {SANDBOX}."
        )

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
    output.answer(found, report.text(found))
    raise typer.Exit(0 if found["passed"] else FAILED)
