"""`doctor`: whether this machine can run enclaves."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.inputs import read_collateral
from strongroom_cli.machine import Backend, Jail, JailName
from strongroom_cli.options import Json


def doctor(
    backend: Backend = None,
    jail: Jail = JailName.BUBBLEWRAP,
    collateral: Annotated[
        Path | None, typer.Option(help="Intel's, to verify a hardware quote.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, then launch an enclave and verify its quote.

    Examples:
        strongroom doctor
        strongroom doctor --backend sgx --collateral collateral.json
    """
    from strongroom_cli.images import local_store

    store = local_store()
    from strongroom_host.jail.walls import JailKind
    from strongroom_host.worker import backends
    from strongroom_host.worker.doctor import examine

    name = backend or backends.default(simulated=not os.path.exists(backends.DEVICE))
    given = read_collateral(collateral) if collateral else {}
    findings = []
    for finding in examine(name, JailKind(jail), store, given):
        findings.append(finding)
        if not as_json:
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
    output.answer(as_json, document, f"\n{verdict} {output.SIMULATED * (name != 'sgx')}".rstrip())
    raise typer.Exit(0 if ready else 1)
