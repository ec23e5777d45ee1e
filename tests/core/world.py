"""The core with plain values around it: no broker, no database, no enclave and no clock."""

import json
from datetime import date, timedelta
from functools import cache
from types import SimpleNamespace

from strongroom_attestation import sigstruct
from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy.grants import FIRST_OPERATOR_POLICY
from strongroom_host.broker.core import effects
from strongroom_host.broker.core.catalog import (
    agents,
    collateral,
    dataset_versions,
    datasets,
    identities,
)
from strongroom_host.broker.core.governance import grant_edits, stop_button
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.records.installation import Constants
from strongroom_host.broker.core.runs import attestation, plans, release, run_records
from strongroom_host.broker.core.transaction import (
    BROKER,
    Actor,
    NotLoaded,
    Process,
    Transaction,
)
from strongroom_host.broker.settings.broker import Settings
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import dataset_pb2, policy_pb2, run_pb2
from strongroom_proto.v1.access_pb2 import ROLE_CALLER, ROLE_OWNER, ROLE_WORKER
from strongroom_wire import handshake
from tests.spoils import NOW, World

MEASUREMENT = "ab" * 32
AGENT = f"analyst@{MEASUREMENT}"
PEOPLE = {
    "admin": identities.HUMAN_ROLES,
    "owner": {ROLE_OWNER, ROLE_CALLER},
    "ann": {ROLE_CALLER},
    "bob": {ROLE_CALLER},
    "worker": {ROLE_WORKER},
}
_MANIFEST = b"[sgx]\ndebug = false\n"


@cache
def _hardware():
    """A simulated vendor, an image's signature, and the evidence of an enclave of that image."""
    key, world = sigstruct.generate_key(), World()
    signature = sigstruct.sign(key, bytes.fromhex(MEASUREMENT), _MANIFEST, date(2026, 1, 1))
    signed, keys = sigstruct.read(signature), (b"k" * 32, b"s" * 32)
    quote = world.quote(
        mrenclave=signed.mrenclave,
        mrsigner=signed.mrsigner,
        product_id=signed.product_id,
        svn=signed.svn,
        attributes=signed.reported_flags.to_bytes(8, "little") + bytes(8),
        report_data=handshake.report_data(bytes(32), *keys),
    )
    return world, signature, handshake.Evidence(*keys, quote)


class Core:
    """Has the identities of PEOPLE, the agent AGENT, and the owner's dataset "ledger"."""

    def __init__(self, **settings):
        self.authority, self.archive, self.entries, self.now = Authority(), {}, [], NOW
        self.process = Process(Settings(listen="127.0.0.1:1", **settings))
        self.actors = {
            name: Actor(f"id-{name.encode().hex():0>20}", name, frozenset(roles))
            for name, roles in PEOPLE.items()
        } | {"broker": BROKER}
        self.do("broker", self._found)
        self.do("admin", agents.register, self._built())
        self.add_dataset("ledger")

    def do(self, who, work, *arguments):
        outcome, tx = self.decide(who, work, *arguments)
        self.commit(tx)
        return outcome

    def decide(self, who, work, *arguments):
        loaded = {}
        while True:
            tx = Transaction(self.authority, self.process, self.actors[who], self.now, loaded)
            try:
                return work(tx, *arguments), tx
            except NotLoaded as missing:
                loaded[missing.kind, missing.key] = self.archive.get((missing.kind, missing.key))

    def commit(self, tx):
        self.authority = Authority(tx)
        for effect in tx.effects:
            if isinstance(effect, effects.Archived):
                self.archive[type(effect.record), effect.record.key] = effect.record
            elif isinstance(effect, effects.Logged):
                self.entries.append(json.loads(effect.text))

    def wait(self, **time):
        self.now += timedelta(**time)

    def add_dataset(self, name):
        request = dataset_pb2.CreateDatasetRequest(name=name, key_type="KEY_TYPE_X25519")
        self.do("owner", datasets.create_dataset, request)
        header, file = (
            dataset_versions.Header(dataset=name),
            Segment("a", "0" * 64, 9, 4, bytes(64)),
        )
        self.do(
            "owner", dataset_versions.commit, header, dataset_versions.prepare(header, [file]), None
        )

    def grant(self, caller, dataset="ledger", **terms):
        request = policy_pb2.CreateGrantRequest(
            dataset=dataset, agent=AGENT, caller=caller, **terms
        )
        return self._narrowing(grant_edits.create_grant, request)

    def revoke(self, caller, dataset="ledger"):
        request = policy_pb2.RevokeGrantsRequest(dataset=dataset, caller=caller)
        return self._narrowing(grant_edits.revoke_grants, request)

    def plan(self, caller, *inputs, key="", outputs=(), streams=False, recipient=""):
        """A plan, or the id of a run that was refused or is a repeat."""
        spec = run_pb2.RunSpec(
            agent=AGENT,
            inputs={name.partition("@")[0]: name for name in inputs or ["ledger"]},
            outputs={name: name for name in outputs},
            recipient=recipient,
        )
        asked = plans.RunRequest(
            spec,
            (key, spec.SerializeToString(deterministic=True).hex()) if key else None,
            streams=streams,
        )
        return self.do(caller, plans.create, asked)

    def release(self, caller, plan):
        def attest(tx):
            challenge = attestation.Challenge(bytes(32), tx.now, self.actors["worker"].id)
            return attestation.attest(tx, plan.version, challenge, _hardware()[2])

        waiting = release.ReadyEnclave(self.do(caller, attest), {})
        return self.do(caller, release.release, plan, waiting)

    def conclude(self, caller, plan, result=b"1", detected=()):
        file = Segment("", "1" * 64, 9, 4, bytes(64))
        written = {name: [file] for name in plan.outputs}
        findings = release.Findings(detected=frozenset(detected), written=written)
        outcome = release.Outcome(release.Content(run_pb2.FORMAT_JSON, result), b"", None)
        return self.do(caller, release.conclude, plan, outcome, findings, None)

    def run(self, caller, *inputs, result=b"1", detected=(), **options):
        """From the request to its end. Gives "OK", or the name of the code with which it ended."""
        try:
            plan = self.plan(caller, *inputs, **options)
        except StrongroomError as error:
            return error.code.name
        self.last = plan if isinstance(plan, str) else plan.id
        if not isinstance(plan, str) and isinstance(self.release(caller, plan), release.Release):
            self.conclude(caller, plan, result, detected)
        return self.ending(self.last)

    def ending(self, run_id):
        run = self.do("broker", run_records.get, run_id)
        return run.error["reason"] if run.error else "OK" if run.ended else "UNFINISHED"

    def _narrowing(self, work, request):
        def change(tx):
            work(tx, request)
            return stop_button.stop_unpermitted(tx, datasets.named(tx, request.dataset).id)

        return self.do("owner", change)

    def _found(self, tx):
        world = _hardware()[0]
        tx.put(Constants(world.root, "strongroom/log-test", self.actors["worker"].id, ""))
        policies.store(tx, "operator", FIRST_OPERATOR_POLICY)
        collateral.admit_all(tx, [*world.collateral.pieces()])
        for name, roles in PEOPLE.items():
            identities.create(tx, name, roles, self.actors[name].id)

    def _built(self):
        limits = SimpleNamespace(timeout=60, memory=1 << 28, interface=None)
        project = SimpleNamespace(name="analyst", version="1.0", settings=limits)
        return agents.Built(
            project, MEASUREMENT, "c" * 64, "d" * 64, True, {}, _hardware()[1], {}, ()
        )
