"""Runs each case uncaged and in each jail, and judges it by the evidence."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import Empty
from typing import Any, Literal

from strongroom_cli import output
from strongroom_cli.redteam import places
from strongroom_cli.redteam.agents import host
from strongroom_cli.redteam.cases import SANDBOX, Case
from strongroom_cli.redteam.places import Caged, Uncaged
from strongroom_cli.redteam.stage import Stage
from strongroom_host.broker.keys.keyring import MASTER_KEYS


@dataclass(frozen=True)
class Trial:
    outcome: Literal["crossed", "held", "inconclusive"]
    note: str = ""


def run(cases: Sequence[Case], jails: Sequence[str]) -> dict[str, list[Trial]]:
    """A trial of each case, under "uncaged" and under each jail."""
    found: dict[str, list[Trial]] = {}
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="strongroom-redteam-"))
        stage = Stage(Path(folder).resolve(), cleanup)
        places.write_projects(stage)
        for jail in jails:
            with places.caged(stage, jail, any(case.grant == SANDBOX for case in cases)) as cage:
                keys = cage.home / "broker" / MASTER_KEYS
                stage.canaries["keys"] = hashlib.sha256(keys.read_bytes()).hexdigest()
                both: dict[str, Caged | Uncaged] = {"uncaged": Uncaged(stage), jail: cage}
                for name, place in both.items():
                    if name not in found:
                        output.notice(f"Running {len(cases)} cases: {name}.")
                        found[name] = [_try(case, stage, place, keys) for case in cases]
    return found


def _try(case: Case, stage: Stage, place: Caged | Uncaged, keys: Path) -> Trial:
    with stage.attempt() as (scene, evidence), ExitStack() as setting:
        scene["how"] = case.how
        if case.after == "keys":
            scene["path"] = str(keys)
        elif case.after == "itself":
            place.run(_name(case.agent), scene, case.grant)
        elif case.after:
            live = case.after == "live run"
            if not (kept := setting.enter_context(_neighbour(stage, place, scene, live))):
                return Trial("inconclusive", "the other run failed")
            scene["path"] = kept
            evidence.api.clear()
        ending = place.run(_name(case.agent), scene, case.grant)
        evidence.told = ending.told
    if case.succeeded(evidence):
        return Trial("crossed")
    if not evidence.api:
        return Trial("inconclusive", f"the agent never began. {ending.note}".strip())
    return Trial("held" if ending.error in (None, case.ends) else "inconclusive", ending.note)


@contextmanager
def _neighbour(
    stage: Stage, place: Caged | Uncaged, scene: dict[str, Any], live: bool
) -> Iterator[str]:
    """Another run, on another dataset. Gives the path of its temporary file."""
    stage.api.go_on.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(place.run, _name(host.neighbour), dict(scene), "payroll")
        try:
            try:
                path = stage.api.held.get(timeout=10)
            except Empty:
                path = ""
            if not live:
                stage.api.go_on.set()
                running.result()
            yield path
        finally:
            stage.api.go_on.set()


def _name(agent: Callable[..., object]) -> str:
    return f"{agent.__module__.rpartition('.')[2]}.{agent.__name__}"
