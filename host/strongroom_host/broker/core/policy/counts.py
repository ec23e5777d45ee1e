"""The usage counts that policies can test.

A count is read and increased in the transaction that permits the action, so every limit is exact.
Run counts increase when the log entry of a release is applied: see `fold`. Call counts increase
here, because the sizes of calls must not be logged.
"""

from collections.abc import Iterable, Mapping

from strongroom_attestation.log import fold
from strongroom_attestation.log.fold import Count
from strongroom_attestation.policy import counters
from strongroom_attestation.policy.question import OPERATOR, Question, Verdict
from strongroom_attestation.policy.request import PERIODS
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.transaction import Transaction

Counts = dict[str, dict[str, int]]  # by scope, and then by the name of a fact or a permit's tag
Amounts = Mapping[str, int]  # of "runs", "calls" and "bytes"


def shared_after(
    tx: Transaction, scope: str, caller_id: str, agent_id: str, amounts: Amounts
) -> dict[str, int]:
    """The counts that all permits share, after adding `amounts`."""
    found: dict[str, int] = {}
    for what in ("runs", "calls", "bytes"):
        name, amount = f"{what}:{agent_id}", amounts.get(what, 0)
        spent = fold.count_after(tx, scope, caller_id, name, amount, tx.now).spent
        found |= {f"{what}_in_{period}": spent[period] for period in PERIODS}
    return found


def own_after(
    tx: Transaction, scope: str, caller_id: str, measurement: str, amounts: Amounts
) -> dict[str, int]:
    """The counters of individual permits that could apply, after adding `amounts`."""
    in_force = [policies.in_force(tx, ruling).policy for ruling in {scope, OPERATOR}]
    tags = {tag for policy in in_force for tag in counters.tags_for(policy, caller_id, measurement)}
    return {
        tag: spent_under(tx, scope, caller_id, tag) + amounts[what]
        for tag in sorted(tags)
        if (what := tag.partition("_")[0]) in amounts
    }


def spent_under(tx: Transaction, scope: str, caller_id: str, tag: str) -> int:
    """A counter's value, in total or for the current period.

    Per-run counts are in the run's tally instead.
    """
    period = counters.budget_of(tag).rpartition("_")[2]
    return fold.count_after(tx, scope, caller_id, tag, 0, tx.now).spent.get(period, 0)


def runs_so_far(tx: Transaction, scope: str, caller_id: str, measurement: str) -> int:
    return count.spent["total"] if (count := tx.find(Count, scope, caller_id, measurement)) else 0


def charged(verdicts: Iterable[Verdict]) -> Counts:
    """The new value of each permit's counter that this run or call increases."""
    found: Counts = {}
    for verdict in verdicts:
        request = verdict.request
        for tag in counters.charged(verdict.policy, request) if request.counters else ():
            found.setdefault(request.dataset or OPERATOR, {})[tag] = request.counts[tag]
    return found


def spend_on_a_call(tx: Transaction, run: Question, charges: Counts, size: int) -> None:
    """Increases each count once, even if the run and its parents share that count."""
    raised = {
        (scope, f"{what}:{member.enclave.agent}")
        for member in (run, *run.parents)
        for scope in member.run_numbers
        for what in ("calls", "bytes")
    }
    raised |= {
        (scope, tag) for scope in charges for tag in charges[scope] if not is_of_one_run(tag)
    }
    for scope, name in raised:
        amount = size if name.startswith("bytes") else 1
        tx.put(fold.count_after(tx, scope, run.caller, name, amount, tx.now))


def is_of_one_run(tag: str) -> bool:
    return counters.budget_of(tag).endswith("_in_run")
