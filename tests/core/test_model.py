"""Random grants, revocations, runs, crashes and restarts, against a model that is a few counters.

Every commit goes through the real journal, and a restart has nothing but its rows.
"""

import os
from datetime import datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from strongroom_attestation.log.fold import Count, Identity, Ownership
from strongroom_attestation.log.history import History
from strongroom_host.broker.core import effects
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.governance import stop_button
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import release, run_records
from strongroom_host.broker.store import journal
from strongroom_proto.v1.identity_pb2 import RevokeIdentityRequest
from tests.core.world import AGENT, Core

CALLERS = st.sampled_from(["ann", "bob"])
# When the broker dies during a step: not at all, or just before or just after its commit.
CRASHES = st.sampled_from([None] * 6 + ["before", "after"])


class Crash(Exception):
    pass


class Journalled(Core):
    def __init__(self):
        keys = {0: os.urandom(journal.KEY_SIZE)}
        self.journal, self.position = journal.Journal(keys.__getitem__), journal.START
        self.batches, self.crash = [], None
        super().__init__()

    def commit(self, tx):
        if not tx.effects:
            return
        if self.crash == "before":
            raise Crash
        changes = {each[:2]: each for each in tx.effects if isinstance(each, effects.Changed)}
        self.position, (batch, head) = self.journal.append(self.position, "w", tx, changes.values())
        self.batches, self.head = [*self.batches, *batch.rows], (-1, *head.rows[0])
        super().commit(tx)
        self.authority = self.position.authority
        if self.crash == "after":
            raise Crash

    def restart(self):
        self.crash = None
        self.position = self.journal.follow(journal.START, [self.head, *self.batches])
        self.authority = self.position.authority
        self.do("broker", run_records.fail_unfinished)


class Broker(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.core, self.audited, self.history = Journalled(), 0, History()
        self.left, self.revoked, self.suspended = {}, set(), False  # runs left, by caller
        self.planned, self.running = [], []

    def step(self, crash, work):
        """Whether it committed, and what it gave, which is None if the broker died."""
        self.core.crash, size = crash, len(self.core.batches)
        try:
            return True, work()
        except Crash:
            committed = len(self.core.batches) > size
            self.restart()
            return committed, None
        finally:
            self.core.crash = None

    def may_run(self, caller):
        return self.left.get(caller, 0) > 0 and not self.suspended

    @rule()
    def restart(self):
        self.core.restart()
        self.planned, self.running = [], []

    @rule(caller=CALLERS, runs=st.integers(1, 3), crash=CRASHES)
    def grant(self, caller, runs, crash):
        is_new = caller not in self.left and caller not in self.revoked
        if is_new and self.step(crash, lambda: self.core.grant(caller, max_runs=runs))[0]:
            self.left[caller] = runs

    @rule(caller=CALLERS, crash=CRASHES)
    def revoke(self, caller, crash):
        is_granted = caller in self.left and caller not in self.revoked
        if is_granted and self.step(crash, lambda: self.core.revoke(caller))[0]:
            del self.left[caller]
            self.running = [each for each in self.running if each[0] != caller]

    @precondition(lambda self: self.running and not self.revoked)
    @rule(caller=CALLERS, crash=CRASHES)
    def revoke_identity(self, caller, crash):
        work = identities.revoke_identity, RevokeIdentityRequest(name=caller)
        if self.step(crash, lambda: self.core.do("admin", *work))[0]:
            self.revoked.add(caller)

    @precondition(lambda self: self.planned or self.running or self.suspended)
    @rule(crash=CRASHES)
    def suspend_or_resume(self, crash):
        work = stop_button.resume if self.suspended else stop_button.suspend
        if self.step(crash, lambda: self.core.do("admin", work, AGENT))[0]:
            self.suspended, self.planned, self.running = not self.suspended, [], []

    @rule(caller=CALLERS, crash=CRASHES, times=st.integers(1, 3))
    def ask(self, caller, crash, times):
        for _ in range(times):
            if plan := self.step(crash, lambda: self.core.plan(caller))[1]:
                assert isinstance(plan, str) != self.may_run(caller)
                self.planned += [(caller, plan)] * self.may_run(caller)

    @precondition(lambda self: self.planned)
    @rule(crash=CRASHES, choice=st.integers(0, 9))
    def release(self, crash, choice):
        caller, plan = self.planned.pop(choice % len(self.planned))
        permitted = self.may_run(caller) and caller not in self.revoked
        committed, given = self.step(crash, lambda: self.core.release(caller, plan))
        assert given is None or isinstance(given, release.Release) == permitted
        if committed and permitted:
            self.left[caller] -= 1
            self.running += [(caller, plan)] * bool(given)

    @precondition(lambda self: self.running)
    @rule(crash=CRASHES, choice=st.integers(0, 9))
    def conclude(self, crash, choice):
        caller, plan = self.running.pop(choice % len(self.running))

        committed, _ = self.step(crash, lambda: self.core.conclude(caller, plan))
        assert (self.core.ending(plan.id) == "OK") == (committed and caller not in self.revoked)

    @invariant()
    def only_the_models_runs_are_unfinished(self):
        expected = {plan.id for _, plan in (*self.planned, *self.running)}
        assert {run.id for run in self.core.authority.every(Run)} == expected

    @invariant()
    def an_auditor_folds_the_same_authority_from_the_entries(self):
        for entry in self.core.entries[self.audited :]:
            self.history.follow(entry, datetime.fromisoformat(entry["time"]))
        self.audited = len(self.core.entries)
        for kind in (Identity, Ownership, Count):
            assert self.history.authority.every(kind) == self.core.authority.every(kind)


TestAgainstAModel = Broker.TestCase
TestAgainstAModel.settings = settings(max_examples=40, stateful_step_count=50)
