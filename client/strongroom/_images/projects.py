"""Gathering what is uploaded for a project, and adding it to a broker as an agent."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from strongroom._agents import agent_versions, project
from strongroom._agents.source_files import Source
from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._workspace import Workspace
from strongroom_proto.target import COMPILING, SANDBOX, WHEELS
from strongroom_proto.v1.agent_pb2 import Base, CreateAgentVersionResponse


def add_agent(
    broker: Connection, witness: Witness, folder: Path, base: str, workspace: Workspace
) -> CreateAgentVersionResponse:
    """A project that cannot be sent needs no broker to say so."""
    from strongroom_host.image.secret_scan import refuse_secrets

    chosen = cache(lambda: agent_versions.listed_base(broker, base))
    source = gather(folder, chosen, workspace)
    refuse_secrets(source.files)  # the broker does too, but by then they have left this machine
    warn_of_compiling(source, workspace)
    with witness.watching(), workspace.working("Uploading, building and measuring"):
        response = agent_versions.add_agent(broker, source, chosen().digest)
    workspace.notices(f"Warning: {warning}" for warning in response.warnings)
    return response


def gather(folder: Path, base: Callable[[], Base], workspace: Workspace) -> Source:
    with workspace.working("Gathering source and wheels"):
        source = project.gather(folder, base, workspace.home / "wheels")
    workspace.notices(source.notices())
    return source


def warn_of_compiling(source: Source, workspace: Workspace) -> None:
    """Before a broker builds it, as only the broker knows whether this is the first time."""
    if any(path.startswith(WHEELS + SANDBOX) for path in source.files):
        workspace.notice(COMPILING)
