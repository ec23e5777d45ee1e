"""`demo --sealed`: two banks share a broker, whose operator then tries to undo a revocation."""

import json
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

from strongroom_cli.commands.operations.demo_stage import Stage, made_up_ledger
from strongroom_cli.machine import free_port
from strongroom_proto.errors import FAILED, REFUSED

_RUN = "run rings --input first=north-ledger --input second=south-ledger"
# Even accounts bank at north, and odd ones at south. Each ring has a transfer inside each bank.
_RINGS = (1414, 1732, 2237, 2449), (1202, 1618, 2718, 1123, 2357)
_EVIDENCE_SECONDS = 120


def tell(stage: Stage) -> None:
    operator, north, south = map(stage.of, ("operator", "north", "south"))
    banks, serve = (north, south), f"serve --jail {stage.jail}"

    stage.heading("Two banks distrust a broker's operator, so each makes a steward.")
    stage.show("It is all simulated: nothing here runs on SGX hardware, or protects any data.")
    init = "steward init --simulation --name"
    keys = ",".join(bank.ask(f"{init} {bank.party}", "key")["key"] for bank in banks)

    stage.heading("The operator builds the broker as a measured image. It has no keys yet.")
    init = f"init --simulation --listen 127.0.0.1:{free_port()} --stewards {keys}"
    made = operator.ask(init, "measurement", "simulated")
    (stage.folder / "steward.token").write_text(made["steward_token"])

    with ExitStack() as stewards:
        stage.heading("Each steward unlocks only that measurement, and then cosigns its log.")
        approve = f"steward serve steward.token --approve {made['measurement']}"
        for bank in banks:
            stewards.enter_context(bank.serving(approve))
        with operator.serving(serve):
            operator.run("status --wait 120")
            _find_the_rings(operator, north, south)

            stage.heading("The operator copies the database. Then north revokes its grant.")
            _copy_database(operator, "operator-home/broker/broker.db", "old.db")
            north.run("revoke north-ledger --agent rings")
            south.run(_RUN, expect=REFUSED)

        stage.heading("The operator stops the broker, and puts back the copy, which has the grant.")
        _copy_database(operator, "old.db", "operator-home/broker/broker.db")
        with operator.serving(serve):
            for bank in banks:
                _wait_for_a_fork(bank)
            south.run(_RUN, expect=FAILED)

            stage.heading("It released nothing, as no steward cosigns it. Each keeps the evidence.")
            for bank in banks:
                _show_evidence(bank)


def _find_the_rings(operator: Stage, north: Stage, south: Stage) -> None:
    operator.heading("Each bank logs in, and trusts only the broker that its own steward attested.")
    _log_in(operator, north, "--role owner")
    _log_in(operator, south, "--role owner --role caller")

    operator.heading("Each seals its own ledger. Neither has all the transfers of a ring.")
    operator.copy_example("joint")
    planted = [(ring[at - 1], payee, 80) for ring in _RINGS for at, payee in enumerate(ring)]
    (operator.folder / "transactions.csv").write_text(made_up_ledger(planted))
    operator.of("").run("joint/split.py transactions.csv", program="python")
    for bank in (north, south):
        bank.run(f"dataset add {bank.party}-ledger {bank.party}")

    operator.heading("Both grant one agent. Each learns which of its own accounts are in rings.")
    agent = "rings@" + operator.ask("agent add joint/rings", "mrenclave")["mrenclave"][:16]
    north.run(f"grant north-ledger --agent {agent} --to {_known_as(south)}")
    south.run(f"grant south-ledger --agent {agent}")
    south.run(f"{_RUN} --out rings.json")
    for bank in (north, south):
        bank.run(f"joint/match.py {bank.party} rings.json", program="python")


def _log_in(operator: Stage, bank: Stage, roles: str) -> None:
    name = bank.party
    operator.save(f"identity add {name} {roles} --invite", f"{name}.token")
    bank.run(f"steward trust {name}-trust.json")
    bank.run(f"login {name}.token --trust {name}-trust.json")


def _known_as(bank: Stage) -> str:
    """For a grant. The bank itself gives its fingerprint, since the operator chooses names."""
    return "{name}@{fingerprint}".format_map(bank.ask("identity fingerprint", "fingerprint"))


def _copy_database(operator: Stage, source: str, target: str) -> None:
    operator.prompt(f"sqlite3 {source} '.backup {target}'")
    with (
        closing(sqlite3.connect(operator.folder / source)) as original,
        closing(sqlite3.connect(operator.folder / target)) as copy,
    ):
        original.backup(copy)


def _wait_for_a_fork(bank: Stage) -> None:
    give_up = time.monotonic() + _EVIDENCE_SECONDS
    while not bank.ask("steward status")["forks"]:
        if time.monotonic() > give_up:
            raise bank.failure(f"The steward {bank.party} should have refused the old database.")
        time.sleep(0.5)


def _show_evidence(bank: Stage) -> None:
    path = Path(bank.ask("steward status", "log_size")["forks"][0]).with_suffix(".json")
    evidence = json.loads(path.read_text())
    bank.show(f"{path.relative_to(bank.folder)} has two checkpoints that the broker signed:")
    for which in ("cosigned", "refused"):
        _, size, root, *_ = evidence[which]["note"].splitlines()
        bank.show(f"  {which}: {size} entries, with the root {root}")
    bank.show(evidence["problem"], "yellow")
