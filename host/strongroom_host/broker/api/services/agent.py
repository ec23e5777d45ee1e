"""AgentService: taking in an agent's files, building its image, and handing that out."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from strongroom_attestation import sigstruct
from strongroom_host.blobs import at_once, is_digest
from strongroom_host.broker import clock
from strongroom_host.broker.api.revocation import change_and_stop_runs, close_channels
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc, transactional, uninterrupted
from strongroom_host.broker.api.uploads import Allowed, receive
from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.governance import agent_deletion, rebuilds, stop_button
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.broker.data import agent_packages, usage
from strongroom_host.broker.data.intake import Staged
from strongroom_host.broker.operations import unused_images
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.image.built import Image
from strongroom_host.image.manifest import Manifest
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import agent_pb2 as pb

_T = TypeVar("_T")
_WORTH_KEEPING = 1 << 20


class _Build(NamedTuple):
    image: Image
    facts: agents.Built
    sizes: Mapping[str, int]  # of the blobs that it adds to its base


async def create_agent_version(rpc: Rpc, _: object) -> pb.CreateAgentVersionResponse:
    images, stored, chosen = rpc.broker.store.images, dict[str, str](), list[str]()
    staged, left = dict[str, Staged](), threading.Event()
    unsent = dict[str, str]()  # what the client only named

    def transact(work: Callable[..., _T], *given: object) -> _T:
        if left.is_set():
            raise StrongroomError(Code.CANCELLED, "The client left during the build.")
        return rpc.broker.store.submit(rpc.actor, work, *given).result()

    def other(request: pb.CreateAgentVersionRequest) -> None:
        if request.HasField("base"):
            chosen[:] = [request.base]
        else:
            path = limits.check_path(request.stored.path)
            stored[path] = unsent[path] = request.stored.sha256
            limits.check_at_most(len(stored), limits.MAX_UPLOADED_FILES, "The number of files", "")

    def held(path: str) -> tuple[str, Path]:
        if not images.has(stored[path]):
            raise _no_file_for(path)
        return path, images.path(stored[path])

    async def keep(file: Staged) -> None:
        """So that an upload which is cut need not send its wheels again."""
        if file.size >= _WORTH_KEEPING:
            await rpc.transact(usage.charge_image, {file.digest: file.size}, for_good=False)
            await rpc.at_length(images.keep, file.file, file.digest)
            stored[file.path] = file.digest
        else:
            staged[file.path] = file

    def make(base: str) -> pb.CreateAgentVersionResponse:
        """One thread does it all, so that the lock lasts even if the client leaves."""
        with images.locked():
            files = dict(at_once(held, stored)) | {path: staged[path].file for path in staged}
            transact(agents.require_author, rpc.broker.builder.name_of(files))
            if deleted := transact(agents.deleted_among, unsent.values()):
                raise _no_file_for(next(path for path in unsent if unsent[path] in deleted))
            rpc.broker.builder.refuse_secrets(files)
            for path, file in staged.items():
                images.adopt(file.file, file.digest)
                stored[path] = file.digest
            return transact(_register, _build(rpc.broker, stored, base))

    with images.staging() as folder:
        room = await rpc.consult(usage.room)
        allowed = Allowed("The agent", limits.MAX_AGENT, room, files=limits.MAX_UPLOADED_FILES)
        await receive(rpc, partial(Staged, images), folder, allowed, keep, other)
        try:
            response = await rpc.at_length(make, base := _listed_base(rpc.broker, *chosen))
        finally:
            left.set()
    if (process := rpc.broker.store.process).stale_default and base == process.default_base:
        response.warnings.append(process.stale_default)
    return response


def _no_file_for(path: str) -> StrongroomError:
    message = f"The broker has no file for {quoted(path)}."
    return StrongroomError(
        Code.NOT_FOUND, message, "Upload the file's content instead of its hash."
    )


@uninterrupted
async def delete_agent_version(
    rpc: Rpc, request: pb.DeleteAgentVersionRequest
) -> pb.DeleteAgentVersionResponse:
    store, bases, stopped = rpc.broker.store, rpc.broker.bases, None
    version = await rpc.consult(agent_deletion.choose, request.agent)
    while stopped is None:
        files = await rpc.at_length(unused_images.files_of, store, bases, version)
        stopped = await rpc.transact(_delete, version, files)
    await close_channels(rpc, stopped)
    await rpc.at_length(unused_images.remove_at_once, store, bases, files.own)
    return pb.DeleteAgentVersionResponse(
        name=version.name, mrenclave=version.mrenclave, kept_files=files.kept, stopped_runs=stopped
    )


async def rebuild_agents(rpc: Rpc, request: pb.RebuildAgentsRequest) -> None:
    base = _listed_base(rpc.broker)
    for old in await rpc.consult(rebuilds.choose, request.agents):
        try:
            if earlier := await rpc.transact(rebuilds.earlier_rebuild, old, base):
                response = await rpc.transact(rebuilds.reuse, old, earlier)
            else:
                new, warnings = await rpc.at_length(_rebuild, rpc, old, base)
                response = await rpc.consult(rebuilds.conclude, old, new)
                response.built = True
                response.warnings.extend(warnings)
        except StrongroomError as error:
            response = pb.RebuildAgentsResponse(
                old_version=await rpc.transact(agents.describe, old),
                problem=f"{error.message} {error.hint}",
            )
        await rpc.context.write(response)


def _rebuild(rpc: Rpc, old: AgentVersion, base: str) -> tuple[AgentVersion, list[str]]:
    """One thread does it all, so that the lock lasts even if the client leaves."""
    images = rpc.broker.store.images
    with images.locked():
        try:
            upload = Manifest(images.read(old.image), images.read).upload
            built = _build(rpc.broker, upload, base)
        except FileNotFoundError:
            message = "A file of this version's image is missing from the broker's store."
            raise StrongroomError(Code.DATA_CORRUPT, message, "Add the agent again.") from None
        except StrongroomError as error:
            if error.code != Code.INVALID_ARGUMENT:
                raise
            message = f"Its source and wheels do not fit the new base: {error.message}"
            hint = (
                "A rebuild cannot fix that. Update the project and its lock, then run "
                "`strongroom agent add` and `strongroom grant request`."
            )
            raise StrongroomError(error.code, message, hint) from None
        new = rpc.broker.store.submit(rpc.actor, _record_rebuild, old, built).result()
    return new, built.image.warnings


def _build(broker: Broker, upload: dict[str, str], base: str) -> _Build:
    """The caller holds the lock on the images until the version is recorded."""
    images = broker.store.images
    image = broker.builder.build(upload, base)
    manifest = Manifest(images.read(image.digest), images.read)
    images.share(manifest.blobs)
    own = manifest.blobs - {base, *broker.bases[base].layer.files.values()}
    today = clock.now().date()
    facts = agents.Built(
        project=image.project,
        mrenclave=image.mrenclave.hex(),
        image=image.digest,
        base=image.base,
        simulation_only=image.simulation_only,
        footprints=image.sizes.footprints,
        signature=sigstruct.sign(broker.keys.image_key, image.mrenclave, manifest.data, today),
        upload=manifest.upload,
        blobs=manifest.blobs,
    )
    return _Build(image, facts, {digest: images.size(digest) for digest in own})


def _register(tx: StoreTransaction, built: _Build) -> pb.CreateAgentVersionResponse:
    added = agents.describe(tx, _indexed(tx, agents.register(tx, built.facts), built, tx.actor.id))
    return pb.CreateAgentVersionResponse(agent_version=added, warnings=built.image.warnings)


def _record_rebuild(tx: StoreTransaction, old: AgentVersion, built: _Build) -> AgentVersion:
    new = rebuilds.record(tx, old, built.facts)
    return _indexed(tx, new, built, old.author_id) if new.image == built.image.digest else new


def _indexed(
    tx: StoreTransaction, version: AgentVersion, built: _Build, payer: str
) -> AgentVersion:
    with tx.acting_as(payer):
        usage.charge_image(tx, built.sizes, for_good=True)
    agent_packages.record(tx, version.mrenclave, built.image.packages)
    return version


def _delete(
    tx: StoreTransaction, version: AgentVersion, own: agent_deletion.Files
) -> stop_button.Stopped | None:
    if (stopped := agent_deletion.record(tx, version, own)) is not None:
        agent_packages.record(tx, version.mrenclave, ())
        usage.forget_images(tx, own.own)
    return stopped


async def sign_agent_version(
    rpc: Rpc, request: pb.SignAgentVersionRequest
) -> pb.SignAgentVersionResponse:
    version = await rpc.consult(agents.to_be_signed, request)
    manifest = await rpc.at_length(rpc.broker.store.images.read, version.image)
    return await rpc.transact(agents.sign_agent_version, request, manifest)


async def find_missing_files(
    rpc: Rpc, request: pb.FindMissingFilesRequest
) -> pb.FindMissingFilesResponse:
    limits.check_at_most(len(request.sha256), limits.MAX_UPLOADED_FILES, "The number of files", "")
    stored = await rpc.at_length(at_once, rpc.broker.store.images.offer, [*request.sha256])
    offered = {digest for digest, is_held in zip(request.sha256, stored, strict=True) if is_held}
    offered -= await rpc.consult(agents.deleted_among, offered)
    missing = [digest for digest in request.sha256 if digest not in offered]
    return pb.FindMissingFilesResponse(sha256=missing)


async def list_bases(rpc: Rpc, _: object) -> pb.ListBasesResponse:
    response = pb.ListBasesResponse()
    for digest, base in rpc.broker.bases.items():
        response.bases.append(base.message(digest))
        response.bases[-1].stale = digest != rpc.broker.store.process.fresh_base
    return response


def _listed_base(broker: Broker, digest: str = "") -> str:
    if not (digest := digest or next(iter(broker.bases), "")) or digest not in broker.bases:
        message = f"The operator has listed no base {quoted(digest) if digest else 'at all'}."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom base list`.")
    if not broker.store.constants.simulated and not broker.bases[digest].gramine:
        message = "That base has no Gramine, so it is for simulation only."
        raise StrongroomError(
            Code.UNSUPPORTED, message, "Run `strongroom base make` on a machine that has Gramine."
        )
    return digest


async def download_image_file(rpc: Rpc, request: pb.DownloadImageFileRequest) -> None:
    broker, digest = rpc.broker, request.sha256
    try:
        in_a_base = any(digest in base.layer.files.values() for base in broker.bases.values())
        asked = [digest] if is_digest(digest) and not in_a_base else []
        if await rpc.consult(agents.deleted_among, asked):
            raise FileNotFoundError
        file = await asyncio.to_thread(broker.store.images.open, digest)
    except FileNotFoundError:
        message = f"No image has a file with the SHA-256 {quoted(request.sha256)}."
        raise StrongroomError(Code.NOT_FOUND, message) from None
    with file:
        while piece := await asyncio.to_thread(file.read, limits.PIECE):
            await rpc.context.write(pb.DownloadImageFileResponse(data=piece))


@uninterrupted
async def suspend_agent(rpc: Rpc, request: pb.SuspendAgentRequest) -> pb.SuspendAgentResponse:
    def change(tx: Transaction) -> tuple[pb.SuspendAgentResponse, stop_button.Stopped]:
        stopped = stop_button.suspend(tx, request.agent)
        return pb.SuspendAgentResponse(stopped_runs=stopped), stopped

    return await change_and_stop_runs(rpc, change)


async def resume_agent(rpc: Rpc, request: pb.ResumeAgentRequest) -> pb.ResumeAgentResponse:
    others = await rpc.transact(stop_button.resume, request.agent)
    return pb.ResumeAgentResponse(still_suspended=others)


HANDLERS: dict[str, Handler] = {
    "CreateAgentVersion": create_agent_version,
    "RebuildAgents": rebuild_agents,
    "FindMissingFiles": find_missing_files,
    "SignAgentVersion": sign_agent_version,
    "ListBases": list_bases,
    "GetAgentVersion": transactional(agents.get_agent_version),
    "ListAgentVersions": transactional(agent_packages.list_agent_versions),
    "AddAgentAuthor": transactional(agents.add_agent_author),
    "DownloadImageFile": download_image_file,
    "DeleteAgentVersion": delete_agent_version,
    "SuspendAgent": suspend_agent,
    "ResumeAgent": resume_agent,
}
