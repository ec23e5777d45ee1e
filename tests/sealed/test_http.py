"""HTTP on a sealed broker, whose launcher only passes the connection on."""

import pytest

from tests.again import again
from tests.connect import test_broker
from tests.connect.client import framed
from tests.connect.test_broker import STATUS, data, http, site  # noqa: F401

globals().update(again({test_broker: "the_page run_ends"}))


@pytest.fixture(scope="module")
def template(sealed_template):
    return sealed_template


def test_nothing_is_answered_without_the_stewards(site, http):  # noqa: F811
    http.ask(STATUS)
    site.stewards[0].stop()
    replies = [
        http.post(STATUS),
        http.post("AgentService/ListBases"),  # which is answered from memory
        http.post("RunService/RunAgent", b"{"),
        http.stream("LogService/ReadLog", framed({})),
    ]
    assert {(reply.reason, len(reply.messages)) for reply in replies} == {("STEWARDS_MISSING", 1)}
    assert replies[0].status == 503
