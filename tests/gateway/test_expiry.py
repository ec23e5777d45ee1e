"""A destination's certificate must be in date by the broker's time, whatever its machine's."""

import asyncio
from datetime import UTC, datetime, timedelta

from strongroom_host.gateway.destination import Destination
from strongroom_host.gateway.upstream import Upstream
from strongroom_proto.v1 import destination_pb2
from tests.outside import serving
from tests.site import fails


def test_certificate_that_has_ended_by_the_brokers_time_is_sent_nothing(tmp_path):
    async def status(ahead):
        settings = destination_pb2.Destination(
            name="api", url=server.url, ca=server.ca.read_text(), networks=["127.0.0.0/8"]
        )
        upstream = Upstream(Destination(settings), "", lambda: datetime.now(UTC) + ahead)
        try:
            async with upstream.request("GET", f"{server.url}/ok", [], b"") as response:
                return response.status
        finally:
            await upstream.close()

    with serving(tmp_path) as server:
        with fails("DESTINATION_FAILED", "could not be verified by TLS"):
            asyncio.run(status(timedelta(days=800)))
        assert not server.seen
        assert asyncio.run(status(timedelta())) == 200
