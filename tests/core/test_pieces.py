"""What the core decides about the pieces that an agent emits."""

import pyrage
import pytest

from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.governance import stop_button
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.runs import pieces, release, run_records
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.channel import MAX_RESULT
from strongroom_wire.pieces import frame
from tests.core.test_decisions import CHANGES, REFUSED, read

RUN = 'permit (principal, action == Action::"run", resource);'
PERMIT = 'permit (principal, action == Action::"result", resource)'
FORBID = f'{PERMIT}; forbid (principal, action == Action::"result", resource)'
FORBID_CALLS = 'forbid (principal, action == Action::"call", resource)'


def set_policy(core, cedar):
    core.do("owner", lambda tx: policies.store(tx, datasets.named(tx, "ledger").id, RUN + cedar))


def begin(core, **options):
    plan = core.plan("ann", streams=True, **options)
    return plan, core.release("ann", plan).wants_pieces


def emit(core, plan, data=b"1", detected=()):
    """Whether it left, or the name of the code with which it was refused."""
    batch = pieces.Batch(frame("bytes", data), frozenset(detected))
    try:
        answer = core.do("ann", pieces.release_batch_or_fail, plan, batch)
    except StrongroomError as error:
        answer = error
    return answer.code.name if isinstance(answer, StrongroomError) else answer


def logged(core):
    return [entry for entry in core.entries if entry["kind"].startswith("pieces.")]


def may_be_sent(core, plan, who="ann"):
    def ask(tx):
        run = run_records.get(tx, plan.id)
        return bool(pieces.verdicts_on_reading(tx, run)) and not pieces.was_stopped(tx, run)

    return core.do(who, ask)


@pytest.mark.parametrize(("result", "ending"), [(b"1234", "OK"), (b"12345", REFUSED)])
def test_pieces_with_their_framing_and_the_result_share_one_limit(core, result, ending):
    core.grant("ann", max_result_bytes=20)
    plan, _ = begin(core)
    assert [emit(core, plan, b"abc"), emit(core, plan, b"def")] == [True, True]
    core.conclude("ann", plan, result)
    assert core.ending(plan.id) == ending


def test_empty_pieces_are_not_free(core):
    core.grant("ann", max_result_bytes=20)
    plan, _ = begin(core)
    assert [emit(core, plan, b"") for _ in range(6)] == [*[True] * 4, REFUSED, False]
    assert (core.ending(plan.id), len(logged(core))) == (REFUSED, 4)


def test_policy_with_no_limit_still_has_the_brokers(core):
    set_policy(core, f"{PERMIT};")
    plan, _ = begin(core)
    assert emit(core, plan) is True
    core.conclude("ann", plan, bytes(MAX_RESULT - 5))
    assert core.ending(plan.id) == "RESULT_INVALID"


@pytest.mark.parametrize(("terms", "answer"), [({}, REFUSED), ({"passed": ["card"]}, True)])
def test_what_the_scanner_found_is_decided(core, terms, answer):
    core.grant("ann", **terms)
    assert emit(core, begin(core)[0], detected=["card"]) == answer


def test_log_has_a_salted_commitment_and_nothing_of_the_content(core):
    core.grant("ann", passed=["card"])
    for plan in (begin(core)[0], begin(core)[0]):
        assert emit(core, plan) is emit(core, plan) is emit(core, plan, bytes(77), ["card"]) is True
    entries = logged(core)
    assert len({entry.pop("commitment") for entry in entries}) == 6
    places = "index", "previous", "after", "batch"
    small, _, large = ({**entry, **dict.fromkeys(places)} for entry in entries[:3])
    assert small == large


@pytest.mark.parametrize(
    ("cedar", "is_early"),
    [
        (f"{PERMIT};", True),
        (
            f"{PERMIT} when {{ 100 > context.result_bytes && context.result_detected.isEmpty() }};",
            True,
        ),
        (f"{PERMIT} unless {{ context.result_bytes >= 100 || context.debug }};", True),
        (f'{PERMIT} when {{ ["iban"].containsAll(context.result_detected) }};', True),
        (f'{FORBID} when {{ context.result_detected.contains("card") }};', True),
        (f"{FORBID} when {{ context.result_bytes > 100 }};", True),
        (f"{FORBID} when {{ context.debug && !context.approved }};", True),
        (
            f"{PERMIT}; {FORBID_CALLS} unless {{ context.approved }};",
            True,
        ),
        (f"{PERMIT} when {{ context.approved }};", False),
        (f"{PERMIT} when {{ !context.approved }};", False),
        (f"{PERMIT} when {{ context.result_bytes <= 100 || context.approved }};", False),
        (f"{FORBID} when {{ context.result_bytes > 100 }} unless {{ context.approved }};", False),
        (f"{PERMIT} when {{ context.result_bytes >= 2 }};", False),
        (f"{FORBID} when {{ context.result_bytes < 2 }};", False),
        (f"{PERMIT} when {{ context.result_bytes != 50 }};", False),
        (f"{PERMIT} when {{ 0 - context.result_bytes <= 0 - 2 }};", False),
        (f"{PERMIT} when {{ [6, 7].contains(context.result_bytes) }};", False),
        (f"{PERMIT} when {{ if context.result_bytes <= 5 then false else true }};", False),
        (f"{PERMIT} when {{ (context.result_bytes <= 5) == false }};", False),
        (f'{FORBID} when {{ context.result_fits.contains("{"a" * 64}") }};', False),
        (f'{FORBID} unless {{ context.result_detected.contains("iban") }};', False),
        (f"{PERMIT}; forbid (principal, action, resource) when {{ context.approved }};", False),
    ],
)
def test_policy_that_needs_the_whole_result_shows_nothing_early(core, cedar, is_early):
    set_policy(core, cedar)
    plan, wants_pieces = begin(core)
    assert (wants_pieces, emit(core, plan), len(logged(core))) == (is_early, is_early, is_early)
    assert core.ending(plan.id) == "UNFINISHED"


def test_schema_or_recipient_shows_nothing_early_but_only_in_its_own_runs(core):
    core.grant("bob", result_schema='{"type": "number"}')
    core.grant("ann")
    assert begin(core)[1]
    plan, wants_pieces = begin(core, recipient=str(pyrage.x25519.Identity.generate().to_public()))
    assert (wants_pieces, emit(core, plan)) == (False, False)
    core.grant("ann", result_schema='{"type": "number"}')
    plan, wants_pieces = begin(core)
    assert (wants_pieces, emit(core, plan), logged(core)) == (False, False, [])


def test_run_that_was_not_asked_to_stream_lets_no_piece_out(core):
    core.grant("ann")
    assert not core.release("ann", plan := core.plan("ann")).wants_pieces
    assert emit(core, plan) is False


@pytest.mark.parametrize(("result", "ending"), [(b"1", REFUSED), (b"12345", "OK")])
def test_withheld_midway_is_for_good_and_earlier_pieces_help_no_result(core, result, ending):
    core.grant("ann")
    plan, _ = begin(core)
    assert emit(core, plan, b"enough") is True
    set_policy(core, f"{PERMIT};")
    assert may_be_sent(core, plan)
    set_policy(core, at_least := f"{PERMIT} when {{ context.result_bytes >= 5 }};")
    assert (emit(core, plan), may_be_sent(core, plan)) == (False, False)
    set_policy(core, f"{PERMIT};")
    assert emit(core, plan) is False
    assert [entry["kind"] for entry in logged(core)] == ["pieces.released", "pieces.withheld"]
    set_policy(core, at_least)
    core.conclude("ann", plan, result)
    assert core.ending(plan.id) == ending


def cancel(core):
    error = StrongroomError(Code.CANCELLED, "Stop.")
    core.do("owner", stop_button.stop, [core.entries[-1]["run"]], error)


def permit_only_results(core):
    def change(tx):
        policies.store(tx, scope := datasets.named(tx, "ledger").id, f"{PERMIT};")
        stop_button.stop_unpermitted(tx, scope)

    core.do("owner", change)


@pytest.mark.parametrize(
    "change", [*(make for make, _ in CHANGES.values()), cancel, permit_only_results]
)
def test_change_stops_the_next_piece_and_those_that_a_slow_caller_has_not_read(core, change):
    core.grant("ann")
    plan, _ = begin(core)
    assert (emit(core, plan), may_be_sent(core, plan)) == (True, True)
    change(core)
    assert emit(core, plan) is not True
    assert (len(logged(core)), may_be_sent(core, plan)) == (1, False)


def test_pieces_outlast_their_runs_own_failure_and_are_for_its_caller_alone(core):
    set_policy(core, f"{PERMIT} when {{ context.result_bytes <= 6 }};")
    failed, refused = begin(core)[0], begin(core)[0]
    assert [emit(core, plan) for plan in (failed, refused, refused)] == [True, True, REFUSED]
    outcome = release.Outcome(StrongroomError(Code.AGENT_FAILED, "It failed."), b"", None)
    core.do("ann", release.conclude, failed, outcome, release.Findings(), None)
    assert [may_be_sent(core, plan) for plan in (failed, refused)] == [True, True]
    assert not may_be_sent(core, failed, "owner")


def test_stored_pieces_and_result_are_read_under_todays_limit_on_both(core):
    core.grant("ann")
    plan, _ = begin(core)
    assert emit(core, plan) is True
    core.conclude("ann", plan, b"123456")
    for limit, answers in ((12, ("OK", True)), (11, (REFUSED, False))):
        set_policy(core, f"{PERMIT} when {{ context.result_bytes <= {limit} }};")
        assert (read(core, "ann", plan.id), may_be_sent(core, plan)) == answers
