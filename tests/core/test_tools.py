"""Which tools a run is told of, and that it pays nothing for the others."""

import re

import cedarpy
import pytest

from strongroom_host.broker.core.catalog import datasets, destinations
from strongroom_host.broker.core.policy import policies
from strongroom_host.gateway.destination import Destination
from strongroom_proto.v1 import destination_pb2 as pb
from tests.core.world import Core

CALLS = 'permit (principal, action == Action::"call", resource)'


def id_of(name):
    return f"dest-{name.encode().hex():0>20}"


def register(core, name, *tools):
    offered = [{"name": tool, "input_schema": "{}"} for tool in tools]
    settings = pb.Destination(
        id=id_of(name), name=name, url=f"https://example.com/{name}", mcp=True, tools=offered
    )
    core.do("admin", destinations.register, Destination(settings))


def told(core, condition):
    """In the condition of the owner's permit, $name stands for a destination."""
    condition = re.sub(r"\$(\w+)", lambda name: f'Destination::"{id_of(name[1])}"', condition)

    def store(tx):
        anything = "permit (principal, action, resource);"
        policies.store(
            tx, datasets.named(tx, "ledger").id, f"{anything} {CALLS} when {{ {condition} }};"
        )
        policies.store(tx, "operator", anything)

    core.do("owner", store)
    released = core.release("ann", core.plan("ann"))
    return [tool["name"] for tool in released.fields["tools"]]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("false", ""),
        ("true", "bank__pay bank__look news__look"),
        ("context.destination == $news", "news__look"),
        ("context.destination != $news", "bank__pay bank__look"),
        ("context.destination == $gone", ""),
        ('context.tool == "look"', "bank__look news__look"),
        (
            '[$bank].contains(context.destination) && context.tool == "pay"',
            "bank__pay",
        ),
        (
            'context.destination == $news || context.tool == "pay"',
            "bank__pay news__look",
        ),
    ],
)
def test_run_is_told_of_the_tools_that_might_be_permitted(condition, expected):
    register(core := Core(), "bank", "pay", "look")
    register(core, "news", "look")
    assert told(core, condition) == expected.split()


@pytest.mark.parametrize(("permitted", "expected"), [("a", []), ("a__b", ["a__b__c"])])
def test_name_that_two_tools_have_is_the_newer_ones(permitted, expected):
    register(core := Core(), "a", "b__c")
    register(core, "a__b", "c")
    assert told(core, f"context.destination == ${permitted}") == expected


def test_cedar_is_not_asked_about_destinations_that_the_owner_does_not_name(monkeypatch):
    def noting(request, *rest, real=cedarpy.is_authorized):
        asked.add(request["context"].get("destination", {}).get("id"))
        return real(request, *rest)

    core, asked = Core(), set()
    for name in "bank", "news", "mail":
        register(core, name, "send")
    monkeypatch.setattr(cedarpy, "is_authorized", noting)
    assert told(core, "context.destination == $mail") == ["mail__send"]
    assert [id_of(name) in asked for name in ("bank", "news", "mail")] == [False, False, True]
