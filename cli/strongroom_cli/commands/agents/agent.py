from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker import lists
from strongroom._broker.witness import Witness
from strongroom._files import first_few
from strongroom._policy import sealed_brokers
from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_bytes
from strongroom_cli.arguments.options import AgentName, Project, wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, connect, dial, terminal
from strongroom_cli.output import counted
from strongroom_proto.v1 import agent_pb2 as pb


@command(PROFILE, JSON)
def add(
    folder: Project,
    base: Annotated[
        str,
        typer.Option(
            metavar="DIGEST",
            help="Build on this base, from `base list`. [default: the broker's default base]",
        ),
    ] = "",
) -> None:
    """Upload a project and its locked wheels. The broker builds the image and measures it.

    Examples:
        strongroom agent add ./aml
        strongroom agent add ./aml --json
    """
    from strongroom._images.projects import add_agent

    with dial() as broker:
        response = add_agent(broker, Witness(broker), folder, base, terminal())
    added = response.agent_version
    kind = "simulation-only measurement" if added.simulation_only else "measurement"
    text = f"Built {f'{added.name} {added.version}'.strip()}. Its {kind} is\n  {added.mrenclave}"
    output.answer(output.plain(added) | {"warnings": list(response.warnings)}, text)


@command(PROFILE, JSON)
def rebuild(
    agents: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="AGENT",
            help="NAME for the agent's versions that are in use, or NAME@MRENCLAVE for one "
            "version.",
        ),
    ] = None,
    stale: Annotated[
        bool,
        typer.Option(
            "--stale",
            help="Rebuild all your agents that are on a stale base. For an admin, this covers "
            "everyone's agents.",
        ),
    ] = False,
) -> None:
    """Rebuild agents on the default base, and request the grants that the old versions had.

    Examples:
        strongroom agent rebuild --stale
        strongroom agent rebuild aml triage@4025fd54
    """
    if stale == bool(agents):
        message = "Name the agents to rebuild, or give --stale for all of them, but not both."
        raise wrong_usage(message, "See `strongroom agent list`.")
    with connect() as broker, progress.bar("Rebuilding"):
        outcomes = list(broker.agents.RebuildAgents(pb.RebuildAgentsRequest(agents=agents)))
    document = {"rebuilds": [output.plain(outcome) for outcome in outcomes]}
    output.answer(document, "\n".join(_rebuild_report(outcomes)))
    if any(outcome.problem for outcome in outcomes):
        raise typer.Exit(1)


@command(PROFILE, JSON)
def sign(
    name: str,
    sigstruct: Annotated[Path, typer.Argument(help="The agent.sig that `image sign` wrote.")],
) -> None:
    """Run a version under your release key's signature instead of the broker's.

    Examples:
        strongroom agent sign aml aml-image/agent.sig
    """
    request = pb.SignAgentVersionRequest(
        name=name.partition("@")[0], sigstruct=read_bytes(sigstruct, 1 << 16)
    )
    with connect() as broker:
        if sealed_brokers.is_sealed(broker):  # owners who grant by signer rely on this
            from strongroom_attestation.sigstruct import read

            sealed_brokers.require_rebuilt(
                broker, [read(request.sigstruct).mrenclave.hex()], terminal()
            )
        signed = broker.agents.SignAgentVersion(request).agent_version
    text = f"{signed.name}@{signed.mrenclave[:16]} now has the signer {signed.mrsigner}."
    output.answer(output.plain(signed), text)


@command(PROFILE, JSON)
def list_(
    name: Annotated[str, typer.Argument(help="Only this agent.")] = "",
    package: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="List only the images that contain this package, such as six or 'six<1.17'.",
        ),
    ] = "",
) -> None:
    """List agent versions, newest first, and mark those on a stale base.

    Examples:
        strongroom agent list
        strongroom agent list --package 'openssl<3.0.14'
    """
    with connect() as broker:
        rows = [*map(output.plain, lists.agents(broker, name, package))]
    if package and not rows:
        output.notice(
            "No image's bill of materials lists that package. Libraries that are bundled inside "
            "wheels are not listed."
        )
    last = "package_versions" if package else "create_time"
    for row in () if output.as_json else rows:
        row["base"] = row["base"][:16] + " (stale)" * row["stale"]
        row["version"] += " (suspended)" * row["suspended"]
        row["package_versions"] = [version or "unknown" for version in row["package_versions"]]
    output.listing("agents", rows, ("name", "version", "mrenclave", "base", "author", last))


@command(PROFILE, JSON)
def show(agent: AgentName) -> None:
    """Show one version of an agent.

    Examples:
        strongroom agent show aml
        strongroom agent show aml@4025fd54 --json
    """
    with connect() as broker:
        found = broker.agents.GetAgentVersion(pb.GetAgentVersionRequest(agent=agent))
    output.show(output.plain(found.agent_version))


@command(PROFILE, JSON)
def export(
    agent: AgentName,
    folder: Annotated[Path, typer.Argument(help="A folder to create.")],
    whole: Annotated[
        bool, typer.Option("--image", help="Save the whole image, not only the source.")
    ] = False,
) -> None:
    """Save a version's source code for review, after checking it against the measurement.

    Examples:
        strongroom agent export aml@4025fd54 aml-source
        strongroom agent export aml@4025fd54 aml-image --image
    """
    from strongroom_cli.images import broker_image
    from strongroom_host.image.folder import require_free, write_folder

    require_free(folder)
    with broker_image(agent) as (version, image), progress.bar(f"Getting {agent}"):
        if whole:
            write_folder(image, folder)
        source = {path: image.read(digest) for path, digest in image.source.items() if not whole}
    if whole:
        return output.answer(output.plain(version), f"Saved the image in {folder}.")
    for path, data in source.items():
        # Exclusive, as two names might be one file here, and one would hide the other.
        if not (target := folder / path).resolve().is_relative_to(folder.resolve()):
            raise wrong_usage(f"{path!r} cannot be saved on this system.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(data)
    text = f"Saved the {len(source)} files of {version.name}@{version.mrenclave} in {folder}."
    return output.answer(output.plain(version) | {"files": list(source)}, text)


@command(PROFILE, JSON)
def share(
    name: str,
    author: Annotated[str, typer.Option("--with", metavar="NAME", help="The author to add.")],
) -> None:
    """Let another author add versions of an agent.

    Examples:
        strongroom agent share aml --with bob
    """
    with connect() as broker:
        broker.agents.AddAgentAuthor(pb.AddAgentAuthorRequest(name=name, author=author))
    output.answer({"name": name, "author": author}, f"{author} may now add versions of {name}.")


@command(PROFILE, JSON)
def delete(
    agent: Annotated[str, typer.Argument(metavar="NAME@MRENCLAVE", help="The version to delete.")],
) -> None:
    """Delete a version and its files. This works only if it never received a task or a key.

    Examples:
        strongroom agent delete aml@4025fd54
    """
    with connect() as broker:
        done = broker.agents.DeleteAgentVersion(pb.DeleteAgentVersionRequest(agent=agent))
    if done.kept_files:
        output.notice(
            "These files were kept, because other images use them too: "
            f"{first_few(done.kept_files)}."
        )
    output.notice(
        "Someone may already have read this version. Replace any secret that was in its files."
    )
    output.answer(output.plain(done), f"Deleted {done.name}@{done.mrenclave[:16]}.")


@command(PROFILE, JSON)
def suspend(agent: AgentName) -> None:
    """Stop an agent's runs now, and refuse new ones.

    Examples:
        strongroom agent suspend aml
        strongroom agent suspend aml@4025fd54
    """
    with connect() as broker:
        done = broker.agents.SuspendAgent(pb.SuspendAgentRequest(agent=agent))
    text = f"Suspended {agent}. Runs stopped: {', '.join(done.stopped_runs) or 'none'}."
    output.answer(output.plain(done), text)


@command(PROFILE, JSON)
def resume(agent: AgentName) -> None:
    """Let a suspended agent, or one suspended version, run again.

    Examples:
        strongroom agent resume aml
        strongroom agent resume aml@4025fd54
    """
    with connect() as broker:
        done = broker.agents.ResumeAgent(pb.ResumeAgentRequest(agent=agent))
    text = f"{agent} may run again."
    if others := ", ".join(done.still_suspended):
        text = f"Lifted the suspension of {agent}. Still suspended separately: {others}."
    output.answer({"agent": agent} | output.plain(done), text)


def _rebuild_report(outcomes: Sequence[pb.RebuildAgentsResponse]) -> Iterator[str]:
    """What was done, and what is left for people to do."""
    if not outcomes:
        yield "There is nothing to rebuild."
    for outcome in outcomes:
        old, new = _reference(outcome.old_version), _reference(outcome.new_version)
        if outcome.problem:
            yield f"{old} was NOT rebuilt. {outcome.problem}"
        else:
            yield f"Rebuilt {old} as {new}." if outcome.built else f"{old} is already {new}."
            yield from (f"  {line}" for line in _rebuild_details(outcome))
    if any(outcome.grants_requested for outcome in outcomes):
        yield "Callers keep the old versions until the datasets' owners approve the new ones with:"
        yield "  strongroom requests approve --base-only"


def _rebuild_details(outcome: pb.RebuildAgentsResponse) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in outcome.warnings)
    if count := outcome.grants_requested:
        yield f"Requested {counted(count, 'grant')} with the same terms as before."
    if count := outcome.operator_grants_copied:
        yield f"Copied {counted(count, 'grant')} in the operator's policy, with immediate effect."
    if count := outcome.operator_grants_left:
        yield (
            f"Left {counted(count, 'grant')} in the operator's policy, for outside calls or runs "
            "without data. Ask an admin to run this command too, before the owners approve."
        )
    if count := outcome.grants_left:
        yield (
            f"Left {counted(count, 'grant')} for the owners to give again. A grant is not copied "
            "if it tests run_number, was written by hand, or is for a version that a forbid "
            "statement names."
        )
    if outcome.needs_signing:
        yield (
            "The old version was signed with a release key. Grants by signer cover the new "
            "version only after you sign it too: see `strongroom image sign`."
        )


def _reference(version: pb.AgentVersion) -> str:
    return f"{version.name}@{version.mrenclave[:16]}"
