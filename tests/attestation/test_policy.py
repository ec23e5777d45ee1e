"""What is worked out from a policy's text, with no broker."""

import pytest

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.narrowing import no_wider
from strongroom_attestation.policy.request import Action, EnclaveFacts, Request
from tests.spoils import NOW

ANA = 'principal == Caller::"ana"'
RUN = 'action == Action::"run"'


def statement(principal="principal", action="action", resource="resource", when="true"):
    return f"permit ({principal}, {action}, {resource}) when {{ {when} }};"


def pinned(measurement, **scope):
    return statement(**scope, when=f'context.measurement == "{measurement}" && context.svn > 0')


@pytest.mark.parametrize(
    ("statements", "permitted"),
    [
        ([], set()),
        ([pinned("a", principal=ANA), pinned("b")], {"a", "b"}),
        ([pinned("a"), statement(principal='principal == Caller::"bo"')], {"a"}),
        ([pinned("a"), statement(action='action == Action::"get"')], {"a"}),
        ([pinned("a"), statement(resource="resource is Secret")], {"a"}),
        ([pinned("a"), statement().replace("permit", "forbid")], {"a"}),
        ([pinned("a"), statement(principal=ANA)], None),
        ([statement(action='action in [Action::"result", Action::"run"]')], None),
        ([statement(resource="resource is Dataset")], None),
        ([statement(when='context.measurement == "a" || context.svn > 0')], None),
        ([statement(when="context.measurement == context.signer")], None),
        ([pinned("a").replace("when", "unless")], None),
    ],
)
def test_measurements_are_listed_only_if_no_permit_fits_another(statements, permitted):
    assert load("\n".join(statements)).measurements_permitted("ana", "Dataset") == permitted


def test_permit_for_any_action_is_wider_than_one_that_names_its_actions():
    run, anything = (syntax.parse(statement(action=action)) for action in (RUN, "action"))
    assert no_wider(run, run)
    assert no_wider(anything, anything)
    assert not no_wider(anything, run)


def test_many_large_policies_are_each_parsed_once():
    texts = [f"// {number} {'.' * 20_000}\n{statement()}" for number in range(50)]
    parsed = [*map(load, texts)]
    assert all(load(text) is policy for text, policy in zip(texts, parsed, strict=True))


def test_parsed_policies_are_dropped_once_their_texts_are_too_many():
    first = load(text := statement())
    for number in range(9):
        load(f"// {number} {'.' * 1_000_000}")
    assert load(text) is not first


COUNT = 'context.run_counts.getTag("runs_in_day/a")'


@pytest.mark.parametrize(
    ("test", "permitted"),
    [
        (f"{COUNT} <= 3", [0, 1, 2, 3]),
        (f"{COUNT} <= 5 && !({COUNT} <= 1)", [2, 3, 4, 5]),
        (f"{COUNT} <= 5 && {COUNT} != 2", [0, 1, 3, 4, 5]),
        (f"{COUNT} * 2 <= 5", [0, 1, 2]),
        (f"{COUNT} < 2", [0, 1]),
        (f"{COUNT} <= context.svn", [0, 1, 2, 3, 4]),
    ],
)
def test_remembered_answer_is_never_given_for_a_count_that_differs_to_the_policy(test, permitted):
    policy = load(statement(when=f'context.run_counts.hasTag("runs_in_day/a") && {test}'))
    enclave = EnclaveFacts("agent", "m", "s", 0, 4, False, True)
    facts = "ana", Action.RUN, "data", 1, "ana", NOW, 1, 0, enclave, None, True

    def permits(counts):
        return policy.decide(Request(*facts, counts=counts)).permitted

    assert [count for count in range(8) if permits({"runs_in_day/a": count})] == permitted
    assert not permits({"runs_in_day/b": 0})


@pytest.mark.parametrize("length", [50, 51, 70])
def test_long_chain_of_else_if_takes_its_first_branch_that_holds(length):
    def decide(svn):
        enclave = EnclaveFacts("agent", "m", "s", 0, svn, False, True)
        request = Request("ana", Action.RUN, "data", 1, "ana", NOW, 1, 0, enclave, None, True)
        answer = policy.decide(request)
        return "error" if answer.errors else answer.permitted

    branches = [(f"context.svn <= {step}", step % 3 == 0) for step in range(length - 2)]
    branches += [(f"context.svn + {2**63 - length} == 0", True), ("context.svn == 0", False)]
    chain = "".join(f"if {test} then {str(value).lower()} else " for test, value in branches)
    policy = load(statement(when=f"{chain}true"))
    expected = [step % 3 == 0 for step in range(length - 2)] + [True, True, "error"]  # overflow
    assert [*map(decide, range(length + 1))] == expected


def test_chain_within_a_chains_test_is_not_repeated():
    def chain(first):
        return f"if ({first}) then true else {'if false then true else ' * 51}false"

    (short,), (nested,) = (
        syntax.conditions(*syntax.parse(statement(when=when)))
        for when in (chain("context.debug"), chain("if context.debug then true else false"))
    )
    assert [syntax.render(each).count("context.debug") for each in (short, nested)] == [2, 1]


@pytest.mark.parametrize("test", [f"{2**63 - 1} + 1 > 0", "1" + " + 1" * 70 + " > 0"])
def test_forbid_of_diagnostics_that_cannot_be_evaluated_still_withholds_a_failure(test):
    permit = statement(action='action == Action::"failure"')
    forbid = statement(action='action == Action::"diagnostics"', when=test)
    enclave = EnclaveFacts("agent", "m", "s", 0, 4, False, True)
    request = Request("ana", Action.FAILURE, "data", 1, "ana", NOW, 1, 0, enclave, None, True)
    assert load(permit).decide(request).permitted
    assert not load(permit + forbid.replace("permit", "forbid")).decide(request).permitted


def test_answer_of_a_set_that_was_dropped_is_never_given_for_another():
    """Two threads may each compile a set, and a later one may get the address of the loser's."""
    policy = load(statement(when="context.svn > 9"))
    enclave = EnclaveFacts("agent", "m", "s", 0, 4, False, True)
    request = Request("ana", Action.RUN, "data", 1, "ana", NOW, 1, 0, enclave, None, True)
    lenient = {"policy0": syntax.with_conditions(policy.statements["policy0"], [])}
    for _ in range(20):
        assert policy.ask_once(syntax.compile_all(lenient), request).permitted
        assert not policy.ask_once(syntax.compile_all(policy.statements), request).permitted
