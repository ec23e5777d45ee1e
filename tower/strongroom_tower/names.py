"""Policies and the log have ids and measurements. People want names."""

import math
import time
from collections.abc import Iterator
from typing import Any

from strongroom._broker.connection import Connection, pages
from strongroom_proto.v1.agent_pb2 import ListAgentVersionsRequest
from strongroom_proto.v1.dataset_pb2 import ListDatasetsRequest
from strongroom_proto.v1.destination_pb2 import ListDestinationsRequest
from strongroom_proto.v1.identity_pb2 import ListIdentitiesRequest

_FRESH = 2  # seconds, for which what is unknown is not asked about again
_KEPT = 60  # as an identity may have been revoked since


class Names:
    def __init__(self, broker: Connection, with_identities: bool) -> None:
        self._broker, self._with_identities = broker, with_identities
        self._known: dict[str, tuple[float, dict[str, str]]] = {}  # by kind, with when

    def __call__(self, key: str) -> str:
        """What has no name that this identity may see stays as it is."""
        kind = key.partition("-")[0] if "-" in key else "agent" * (len(key) == 64)
        when, known = self._known.get(kind, (-math.inf, {}))
        if time.monotonic() - when > (_KEPT if key in known else _FRESH):
            known = dict(self._listed(kind))
            self._known[kind] = time.monotonic(), known
        return known.get(key, key)

    def _listed(self, kind: str) -> Iterator[tuple[str, str]]:
        broker = self._broker
        if kind == "id" and self._with_identities:
            for identity in _all(
                broker.identities.ListIdentities, ListIdentitiesRequest, "identities"
            ):
                yield identity.id, identity.name + " (revoked)" * identity.revoked
        elif kind == "ds":
            for dataset in _all(broker.datasets.ListDatasets, ListDatasetsRequest, "datasets"):
                yield dataset.id, dataset.name
        elif kind == "dest":
            listing = broker.destinations.ListDestinations
            for destination in _all(listing, ListDestinationsRequest, "destinations"):
                yield destination.id, f"{destination.name} ({destination.url})"
        elif kind == "agent":
            versions = broker.agents.ListAgentVersions
            for version in _all(versions, ListAgentVersionsRequest, "agent_versions"):
                yield version.agent_id, version.name
                yield version.mrenclave, f"{version.name}@{version.mrenclave[:12]}"


def _all(method: Any, request: Any, field: str) -> Iterator[Any]:
    for page in pages(method, request(page_size=500)):
        yield from getattr(page, field)
