"""A policy's grants, as rows."""

import re

from strongroom._broker import lists
from strongroom._broker.connection import Connection
from strongroom_cli import output
from strongroom_cli.arguments.names import Row
from strongroom_proto.v1.access_pb2 import ROLE_AUDITOR
from strongroom_proto.v1.identity_pb2 import Identity

COLUMNS = "id", "caller", "agent", "mrenclave", "until", "summary", "now"


def may_read(you: Identity, owners: list[str]) -> bool:
    """Lets a command check first, because the broker logs each read that it refuses."""
    return you.name in owners or ROLE_AUDITOR in you.roles


def grants_of(broker: Connection, scope: str) -> list[Row]:
    """The summary is the comment that `grant` wrote. Decisions use only the Cedar."""
    rows = []
    for grant in lists.grants(broker, scope):
        summary = " ".join(re.findall("^// (.*)", grant.cedar, re.MULTILINE))
        now = " ".join([grant.inactive or "; ".join(grant.limits), *grant.cautions]).strip()
        more = {"until": lists.expiry_of(grant), "summary": summary, "now": now}
        rows.append(output.plain(grant) | more)
    return rows
