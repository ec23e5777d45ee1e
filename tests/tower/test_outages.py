from dataclasses import replace

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_proto.errors import REFUSED, USAGE, Code, StewardsMissing, StrongroomError
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_tower.outages import is_outage
from tests.site import fails
from tests.tower.conftest import proxy_of_a_broker_that_is_down


def test_no_refusal_and_no_mistake_is_asked_again():
    final = [code for code in Code if code.exit_code in (REFUSED, USAGE)]
    assert [code for code in final if is_outage(StrongroomError(code, "No."))] == []
    assert is_outage(StewardsMissing(["bank-a"]))


def test_proxy_that_answers_for_a_broker_that_is_down_is_an_outage(template):
    with proxy_of_a_broker_that_is_down() as address:
        credentials = replace(Profiles(template).load(None), address=address, sealed=False)
        with fails("UNAUTHENTICATED") as caught, Connection(credentials) as broker:
            broker.broker.GetStatus(GetStatusRequest(), 10)
    assert is_outage(caught.value)
