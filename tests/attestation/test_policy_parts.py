"""A policy is decided in parts, by scope. It must say what Cedar says of the whole text."""

import random
from itertools import product

import cedarpy

from strongroom_attestation.policy.evaluate import SCHEMA_TEXT, load
from strongroom_attestation.policy.request import Action, EnclaveFacts, MachineFacts, Request
from tests.spoils import NOW

PRINCIPALS = "principal", 'principal == Caller::"a"', 'principal == Caller::"b"'
PRINCIPALS += 'principal in Caller::"a"', "principal is Caller"
ACTIONS = "action", 'action == Action::"run"', 'action in [Action::"run", Action::"result"]'
ACTIONS += 'action in Action::"result"', 'action == Action::"inspect"'
RESOURCES = "resource", 'resource == Dataset::"x"', 'resource == Dataset::"y"', "resource is Task"
RESOURCES += 'resource in Dataset::"x"', 'resource == Task::"alone"'
CONDITIONS = [
    *[""] * 3,
    "when { context.version == -1 || context.run_number < 2 }",
    'unless { context.measurement like "a\\*;*" } // ; permit\n',
    "when { context.version * 9223372036854775807 > 0 }",  # an overflow, and so an error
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


def test_others_grants_are_not_put_to_cedar(monkeypatch):
    def noting(request, policies, *rest, real=cedarpy.is_authorized):
        sizes.append(len(policies))
        return real(request, policies, *rest)

    grants = (f'permit (principal == Caller::"{name}", action, resource);' for name in "abcdef")
    policy, sizes = load("".join(grants)), []
    monkeypatch.setattr(cedarpy, "is_authorized", noting)
    assert policy.decide(request("c", Action.RUN, "x")).deciding == ["policy2"]
    assert sizes == [1]
