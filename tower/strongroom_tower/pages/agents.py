import json

from strongroom._connection import pages
from strongroom_proto.v1 import agent_pb2 as pb
from strongroom_tower.visit import Download, Page, Visit


def every(visit: Visit, name: str = "", package: str = "") -> dict[str, list[pb.AgentVersion]]:
    """Each name's versions, newest first."""
    request = pb.ListAgentVersionsRequest(page_size=500, name=name, package=package)
    found: dict[str, list[pb.AgentVersion]] = {}
    for page in pages(visit.broker.agents.ListAgentVersions, request):
        for version in page.agent_versions:
            found.setdefault(version.name, []).append(version)
    return dict(sorted(found.items()))


def listing(visit: Visit) -> Page:
    """With a package, every version that holds it, as an older one may still be granted."""
    agents = every(visit, package=(package := visit.get("package")))
    versions = [version for versions in agents.values() for version in versions]
    return Page("agents", "Agents", agents=agents, versions=versions, package=package)


def show(visit: Visit, name: str, mrenclave: str = "") -> Page:
    version = _version(visit, name, mrenclave)
    versions = every(visit, version.name)[version.name]
    place = [version.mrenclave for version in versions].index(version.mrenclave)
    earlier = next(iter(versions[place + 1 :]), None)
    if since := visit.get("since"):
        earlier = _version(visit, version.name, since)
    contents = difference = None
    if visit.may("images"):
        contents = visit.tower.images.contents(_pinned(version))
        if earlier:
            difference = visit.tower.images.difference(_pinned(earlier), _pinned(version))
    return Page(
        "agent",
        version.name,
        version=version,
        versions=versions,
        earlier=earlier,
        contents=contents,
        components=contents and json.loads(contents["sbom"])["components"],
        difference=difference,
    )


def sbom_file(visit: Visit, name: str, mrenclave: str) -> Download:
    contents = visit.tower.images.contents(_pinned(_version(visit, name, mrenclave)))
    return Download("sbom.cdx.json", contents["sbom"])


def _version(visit: Visit, name: str, mrenclave: str) -> pb.AgentVersion:
    request = pb.GetAgentVersionRequest(agent=f"{name}@{mrenclave}" if mrenclave else name)
    found: pb.AgentVersion = visit.broker.agents.GetAgentVersion(request).agent_version
    return found


def _pinned(version: pb.AgentVersion) -> str:
    return f"{version.name}@{version.mrenclave}"
