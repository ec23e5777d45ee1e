"""How many outside calls a run may make, so that its receipt can still be read."""

import json
from types import SimpleNamespace

import pytest

from strongroom_attestation.receipt.documents import MAX_RECEIPT
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.runs import calls
from strongroom_host.broker.execution.gateway import MAX_CALLS
from strongroom_proto.limits import MAX_INPUTS
from strongroom_proto.v1.destination_pb2 import Destination
from tests.core.test_tools import CALLS, id_of, register
from tests.core.world import Core

ANYTHING = f"permit (principal, action, resource); {CALLS};"
PROOF = 30 * 52  # of one entry in a log of a billion


@pytest.fixture
def core():
    return Core()


@pytest.fixture
def call(core):
    """Decides the call with a given number, of a run with the most inputs."""
    register(core, "model")
    core.do("admin", policies.store, "operator", ANYTHING)
    for name in (inputs := [f"data-{number}" for number in range(MAX_INPUTS)]):
        core.add_dataset(name)
        core.do("owner", policies.store, core.do("owner", datasets.named, name).id, ANYTHING)
    core.release("ann", plan := core.plan("ann", *inputs))
    to = Destination(id=id_of("model"), url="https://example.com/model")
    cage = SimpleNamespace(run_id=plan.id, parents=(), commit=lambda *_: "0" * 64)
    outgoing = SimpleNamespace(destination=SimpleNamespace(settings=to), text=b"")

    def decide(number):
        attempt = calls.Attempt(number, b"", outgoing)
        return core.do("ann", calls.decide, cage, attempt, outgoing, calls.CallFacts(to.id))

    return decide


def test_run_ends_before_its_receipt_is_too_large_to_read(core, call):
    most = calls.MAX_DECISIONS // (2 * MAX_INPUTS)
    assert most >= MAX_CALLS
    assert isinstance(call(most), calls.Permit)
    as_a_receipt_has_it = json.dumps(json.dumps(core.entries[-1], separators=(",", ":")))
    assert most * (len(as_a_receipt_has_it) + 2 * PROOF) < MAX_RECEIPT

    entries, denial = len(core.entries), call(most + 1)
    assert (denial.error.code.name, denial.ends_the_run) == ("CALL_LIMIT", True)
    assert len(core.entries) == entries
