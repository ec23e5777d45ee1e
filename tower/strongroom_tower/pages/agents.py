import json
from collections.abc import Sequence
from typing import Any

from strongroom._connection import pages
from strongroom_proto.v1 import agent_pb2 as pb
from strongroom_tower import lists
from strongroom_tower.visit import Download, Page, Visit

_VERSIONS = 10


def every(visit: Visit, name: str = "", package: str = "") -> dict[str, list[pb.AgentVersion]]:
    """Each name's versions, newest first."""
    request = pb.ListAgentVersionsRequest(page_size=500, name=name, package=package)
    found: dict[str, list[pb.AgentVersion]] = {}
    for page in pages(visit.broker.agents.ListAgentVersions, request):
        for version in page.agent_versions:
            found.setdefault(version.name, []).append(version)
    return dict(sorted(found.items()))


def listing(visit: Visit) -> Page:
    return lists.filtered(visit, "agents", "Agents", _matching)


def _matching(visit: Visit) -> dict[str, Any]:
    """With a package, every version that holds it, as an older one may still be granted."""
    agents = every(visit, package=(package := visit.get("package")))
    versions = [version for versions in agents.values() for version in versions]
    listed: Sequence[object] = versions if package else [*agents.values()]
    rows, after = lists.page_of(visit, listed)
    return {
        "agents": agents,
        "versions": versions,
        "package": package,
        "rows": rows,
        "after": after,
    }


def show(visit: Visit, name: str, mrenclave: str = "") -> Page:
    version = _version(visit, name, mrenclave, include_deleted=True)
    versions = every(visit, version.name).get(version.name, [])
    contents = compared = difference = None
    if visit.may("images") and not version.HasField("delete_time"):
        contents = visit.tower.images.contents(_pinned(version))
        if compared := _older_and_newer(visit, version, versions):
            difference = visit.tower.images.difference(*map(_pinned, compared))
    rows, after = lists.page_of(visit, versions, _VERSIONS)
    return Page(
        "agent",
        version.name,
        version=version,
        versions=rows,
        after=after,
        compared=compared,
        contents=contents,
        components=contents and json.loads(contents["sbom"])["components"],
        difference=difference,
    )


def _older_and_newer(
    visit: Visit, version: pb.AgentVersion, versions: list[pb.AgentVersion]
) -> list[pb.AgentVersion]:
    """This version and the one that was chosen, or else the one before. Empty if there is none."""
    measurements = [other.mrenclave for other in versions]
    if version.mrenclave not in measurements:  # it has just been deleted
        return []
    chosen = measurements[measurements.index(version.mrenclave) + 1 :][:1]
    if since := visit.get("since"):
        chosen = [_version(visit, version.name, since).mrenclave]
    pair = [
        other for other in reversed(versions) if other.mrenclave in (version.mrenclave, *chosen)
    ]
    return pair if len(pair) == 2 else []


def sbom_file(visit: Visit, name: str, mrenclave: str) -> Download:
    contents = visit.tower.images.contents(_pinned(_version(visit, name, mrenclave)))
    return Download("sbom.cdx.json", contents["sbom"])


def _version(
    visit: Visit, name: str, mrenclave: str, include_deleted: bool = False
) -> pb.AgentVersion:
    agent = f"{name}@{mrenclave}" if mrenclave else name
    request = pb.GetAgentVersionRequest(agent=agent, include_deleted=include_deleted)
    found: pb.AgentVersion = visit.broker.agents.GetAgentVersion(request).agent_version
    return found


def _pinned(version: pb.AgentVersion) -> str:
    return f"{version.name}@{version.mrenclave}"
