"""A policy is decided in parts, by scope. It must say what Cedar says of the whole text."""

import random
from dataclasses import replace
from itertools import product

import cedarpy
import pytest

from strongroom_attestation.policy.evaluate import SCHEMA_TEXT, load
from strongroom_attestation.policy.request import Action, EnclaveFacts, MachineFacts, Request
from tests.spoils import NOW

PRINCIPALS = "principal", 'principal == Caller::"a"', 'principal == Caller::"b"'
PRINCIPALS += 'principal in Caller::"a"', "principal is Caller"
ACTIONS = "action", 'action == Action::"run"', 'action in [Action::"run", Action::"result"]'
ACTIONS += 'action in Action::"result"', 'action == Action::"inspect"'
RESOURCES = "resource", 'resource == Dataset::"x"', 'resource == Dataset::"y"', "resource is Task"
RESOURCES += 'resource in Dataset::"x"', 'resource == Task::"alone"'
OVERFLOW = "context.version * 9223372036854775807 > 0"  # an error, from version 2 on
CONDITIONS = [
    *[""] * 3,
    "when { context.version == -1 || context.run_number < 2 }",
    'unless { context.measurement like "a\\*;*" } // ; permit\n',
    f"when {{ {OVERFLOW} }}",
]


def request(principal, action, dataset, version=2):
    enclave = EnclaveFacts("agent", "a*;b" if version == 1 else "m", "s", 0, 0, False, True)
    machine = MachineFacts("UpToDate", (), True, 1, "m")
    return Request(
        principal, action, dataset, version, "a", NOW, version, 0, enclave, machine, True
    )


def test_parts_together_answer_as_the_whole_would():
    chance, schema, seen = random.Random(1), cedarpy.Schema.from_str(SCHEMA_TEXT), set()
    for _ in range(40):
        text = "".join(
            "{} ({}, {}, {}) {};\n".format(
                chance.choice(["permit"] * 5 + ["forbid"]),
                *map(chance.choice, (PRINCIPALS, ACTIONS, RESOURCES, CONDITIONS)),
            )
            for _ in range(chance.choice([2, 6, 40]))
        )
        policy, whole = load(text), cedarpy.PolicySet.from_str(text)
        for facts in product("ab", (Action.RUN, Action.RESULT), ("x", "y", None), (1, 2)):
            asked = request(*facts)
            said = cedarpy.is_authorized(asked.to_cedar(), whole, asked.entities(), schema)
            answer, failed = policy.decide(asked), bool(said.diagnostics.errors)
            assert (answer.permitted, bool(answer.errors)) == (said.allowed and not failed, failed)
            assert sorted(answer.deciding) == sorted(said.diagnostics.reasons), (text, facts)
            seen.add((said.allowed, failed, bool(answer.deciding)))
    assert len(seen) == 6


@pytest.mark.parametrize(
    ("operator", "terms", "permitted"),
    [
        ("&&", ["true"] * 140, True),
        ("&&", ["true"] * 139 + ["context.debug"], False),
        ("||", ["false"] * 139 + ["context.simulated"], True),
        ("||", ["false"] * 70 + ["context.simulated", OVERFLOW] + ["false"] * 70, True),
        ("||", ["false"] * 70 + [OVERFLOW, "context.simulated"] + ["false"] * 70, False),
        ("||", ['{"&&": context.simulated}["&&"]'], True),
    ],
)
def test_longest_chains_are_decided_from_left_to_right(operator, terms, permitted):
    policy = load(f"permit (principal, action, resource) when {{ {operator.join(terms)} }};")
    asked = request("a", Action.RUN, "x")
    for each in asked, replace(asked, machine=None):
        assert policy.decide(each).permitted == permitted


def test_others_grants_are_not_put_to_cedar(monkeypatch):
    def noting(request, policies, *rest, real=cedarpy.is_authorized):
        sizes.append(len(policies))
        return real(request, policies, *rest)

    grants = (f'permit (principal == Caller::"{name}", action, resource);' for name in "abcdef")
    policy, sizes = load("".join(grants)), []
    monkeypatch.setattr(cedarpy, "is_authorized", noting)
    assert policy.decide(request("c", Action.RUN, "x")).deciding == ["policy2"]
    assert sizes == [1]
