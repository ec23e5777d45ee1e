"""Turns the tokens in a result back into their values.

1. Only the run's caller may do this, and only while current policies let them read the result.
2. Each pseudonymised dataset that bound the run must permit `reveal`. Datasets that share a key
   must all permit it, whichever has the token, because the token joins their rows.
3. Each dataset's budget must have room for all uncounted tokens of its kinds, even those not in its
   table. A refusal costs nothing, so it must not reveal what the table contains.
4. Each dataset is charged for the tokens in its own table that it has not yet counted.

`permit` decides before any table is opened. `settle` decides again with the counts, under the write
lock. Its cost depends on the result and the budget, but not on the size of the tables.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from strongroom_attestation.log import fold
from strongroom_attestation.policy import counters
from strongroom_attestation.policy.question import Input, Question, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import blocks, identities
from strongroom_host.broker.core.policy import counts, decisions, reveal_counts
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import release, run_records
from strongroom_host.broker.core.transaction import Transaction, new_id
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb


@dataclass(frozen=True)
class Permitted:
    run: Run
    # The datasets whose policies permit the reveal.
    asked: list[Input] = field(default_factory=list)
    issuers: list[Input] = field(default_factory=list)  # those of them that still have tables
    withheld: dict[str, StrongroomError] = field(default_factory=dict)  # by a dataset's id


@dataclass(frozen=True)
class Marks:
    """The marks of a result's tokens, for one dataset that issued tokens."""

    sought: set[bytes]  # all tokens of that dataset's kinds
    found: set[bytes]  # those that are in its tables


def permit(tx: Transaction, run_id: str) -> Permitted:
    run, _ = _with_a_readable_result(tx, run_id)
    by_key: dict[str, list[Input]] = {}
    for dataset in dict.fromkeys(run_records.release_facts(run).inputs):
        if key_id := key_of(tx, dataset.dataset_id):
            by_key.setdefault(key_id, []).append(dataset)
    if not by_key:
        message = f"No dataset of {run.id} is pseudonymised, so there is nothing to reveal."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Leave out --reveal.")
    permitted = Permitted(run)
    for sharing in by_key.values():
        try:
            if not (issuers := [dataset for dataset in sharing if _is_intact(tx, dataset)]):
                blocks.require_intact(tx, sharing[0].dataset_id)
            decisions.require(tx, question(tx, _about(tx, run), sharing, {}))
        except StrongroomError as refusal:
            permitted.withheld[sharing[0].dataset_id] = refusal
        else:
            permitted.asked.extend(sharing)
            permitted.issuers.extend(issuers)
    if not permitted.asked:
        raise next(iter(permitted.withheld.values()))
    tx.require_master_key()
    return permitted


def settle(tx: Transaction, permitted: Permitted, marks: Mapping[str, Marks]) -> str:
    """Decides the reveal again, charges and logs it, and returns the receipt's id."""
    run, on_the_result = _with_a_readable_result(tx, permitted.run.id)
    about, fresh = _about(tx, run), dict[tuple[str, str], Sequence[bytes]]()
    for dataset_id, own in marks.items():
        blocks.require_intact(tx, dataset_id)
        reveal_counts.forget_what_has_ended(tx, dataset_id)
        for tag in _counters(tx, about, dataset_id):
            fresh[dataset_id, tag] = reveal_counts.uncounted(tx, dataset_id, tag, own.sought)
    decisions.require(tx, question(tx, about, permitted.asked, _sizes(fresh)))
    fresh = {
        counter: [*marks[counter[0]].found.intersection(new)] for counter, new in fresh.items()
    }
    verdicts = decisions.require(tx, question(tx, about, permitted.asked, _sizes(fresh)))
    for dataset_id, raised in counts.charged(verdicts).items():
        for tag in raised:
            if new := fresh.get((dataset_id, tag)):
                tx.put(fold.count_after(tx, dataset_id, run.caller_id, tag, len(new), tx.now))
                reveal_counts.remember(tx, dataset_id, tag, new)
    tx.require_master_key()
    tx.log(
        "pseudonyms.revealed",
        receipt=(receipt := new_id("reveal")),
        run=run.id,
        names={tx.actor.id: tx.actor.name},
        tokens={dataset_id: len(own.found) for dataset_id, own in marks.items()},
        withheld=sorted(permitted.withheld),
        **decisions.for_the_log(tx, [*on_the_result, *verdicts]),
    )
    return receipt


def key_of(tx: Transaction, dataset_id: str) -> str:
    """The id of the dataset's pseudonym key, or empty if the dataset has no tokens."""
    pseudonyms = tx.get(Dataset, dataset_id).pseudonyms
    return pseudonyms.key_id if pseudonyms else ""


def question(
    tx: Transaction, run: Question, asked: Sequence[Input], more: Mapping[tuple[str, str], int]
) -> Question:
    """`more` is the amount to add to each counter, by dataset and tag."""
    spent = {
        scope: {**run.counts.get(scope, {})}
        | {
            tag: count + more.get((scope, tag), 0)
            for tag, count in _counters(tx, run, scope).items()
        }
        for scope in (dataset.dataset_id for dataset in asked)
    }
    numbers = {scope: run.run_numbers[scope] for scope in spent}
    return replace(run, inputs=asked, run_numbers=numbers, counts=spent, parents=())


def _sizes(fresh: Mapping[tuple[str, str], Sequence[bytes]]) -> dict[tuple[str, str], int]:
    return {counter: len(new) for counter, new in fresh.items()}


def _about(tx: Transaction, run: Run) -> Question:
    return decisions.later_question(tx, run_records.release_facts(run), Action.REVEAL)


def _counters(tx: Transaction, run: Question, dataset_id: str) -> dict[str, int]:
    whose = dataset_id, run.caller, run.enclave.measurement
    return counts.own_after(tx, *whose, {counters.REVEALS: 0})


def _with_a_readable_result(tx: Transaction, run_id: str) -> tuple[Run, list[Verdict]]:
    identities.require_live(tx, tx.actor.id)
    run = run_records.visible(tx, run_id)
    if run.caller_id != tx.actor.id or run.parents:
        message = "Tokens are revealed only in the result of a run that you called yourself."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "Run the agent, with --reveal.")
    blocks.require_unerased(tx, run)
    if not run.result:
        hint = "It may be unfinished, or have been stopped first: see `strongroom runs show`."
        raise StrongroomError(Code.NOT_FOUND, f"The run {run.id} has no result.", hint)
    asked = release.question_for_result(tx, run, run.result)
    verdicts = release.raise_if_refused(tx, asked, decisions.decide(tx, asked))
    if run.result.format == pb.FORMAT_SEALED:
        message = "The result is sealed to a recipient, so the broker cannot see its tokens."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Run it without --recipient.")
    return run, verdicts


def _is_intact(tx: Transaction, dataset: Input) -> bool:
    with suppress(StrongroomError):
        blocks.require_intact(tx, dataset.dataset_id)
        return True
    return False
