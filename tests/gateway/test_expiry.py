"""A destination's chain must be in date by the broker's time, whatever its machine's."""

import asyncio
import ssl
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from strongroom_host.gateway.destination import Destination
from strongroom_host.gateway.upstream import Upstream
from strongroom_proto.pem import key_pem
from strongroom_proto.v1 import destination_pb2
from tests import outside, pcs
from tests.keys import pki
from tests.site import fails

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


@contextmanager
def serving(folder, root=DAY, intermediate=DAY, leaf=DAY):
    """With certificates that last that long."""
    top = pki.root("CN=Root", life=root)
    issuer = top.intermediate("CN=Issuer", life=intermediate)
    own = issuer.leaf("localhost", purposes=(), life=leaf)
    (folder / "own.pem").write_text(key_pem(own.key) + own.chain)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(folder / "own.pem")
    with pcs.running(outside.Handler, tls) as server:
        server.seen, server.routes, server.ca = [], {}, top.pem
        yield server


async def status(server, ahead):
    """`ahead` gives how far the broker's time is from its machine's."""
    url = f"https://localhost:{server.server_port}"
    settings = destination_pb2.Destination(
        name="api", url=url, ca=server.ca, networks=["127.0.0.0/8"]
    )
    upstream = Upstream(Destination(settings), "", lambda: datetime.now(UTC) + ahead())
    try:
        async with upstream.request("GET", f"{url}/ok", [], b"") as response:
            return response.status
    finally:
        await upstream.close()


@pytest.mark.parametrize(
    ("lives", "ahead", "words"),
    [
        ({"leaf": 3 * MINUTE}, 4 * MINUTE, r"could not be verified by TLS\."),
        ({"intermediate": 3 * MINUTE}, 10 * MINUTE, "clock of the broker's machine"),
        ({"root": 3 * MINUTE}, 10 * MINUTE, "clock of the broker's machine"),
        ({}, -DAY, "clock of the broker's machine"),  # before any had begun
    ],
)
def test_chain_that_is_out_of_date_by_the_brokers_time_is_sent_nothing(
    tmp_path, lives, ahead, words
):
    with serving(tmp_path, **lives) as server:
        with fails("DESTINATION_FAILED", words):
            asyncio.run(status(server, lambda: ahead))
        assert not server.seen
        assert asyncio.run(status(server, lambda: MINUTE)) == 200


def test_clock_that_is_put_right_during_the_handshake_does_not_help(tmp_path):
    offsets = iter([10 * MINUTE])
    with serving(tmp_path) as server, fails("DESTINATION_FAILED", "clock"):
        asyncio.run(status(server, lambda: next(offsets, timedelta())))
