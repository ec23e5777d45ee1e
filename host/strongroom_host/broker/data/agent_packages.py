"""Which packages each version of an agent ships, for finding those that a flaw affects."""

import re
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from sqlalchemy import select

from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.image.natives import usual_name
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import agent_pb2 as pb

_TABLE = tables.agent_packages
_ROW = _TABLE.c


def record(tx: StoreTransaction, mrenclave: str, packages: Iterable[tuple[str, str]]) -> None:
    """In place of any that it had."""
    tx.execute(_TABLE.delete().filter_by(mrenclave=mrenclave))
    if rows := [
        {"package": package, "mrenclave": mrenclave, "package_version": version}
        for package, version in {(canonicalize_name(name), version) for name, version in packages}
    ]:
        tx.execute(_TABLE.insert(), rows)


def list_agent_versions(
    tx: StoreTransaction, request: pb.ListAgentVersionsRequest
) -> pb.ListAgentVersionsResponse:
    listed = tx.values(AgentVersion)
    if request.name:
        listed = tx.where(AgentVersion, agent_id=agents.named(tx, request.name).id)
    shipped = _ships(tx, request.package) if request.package else None
    if shipped is not None:
        listed = (version for version in listed if version.mrenclave in shipped)
    live = (version for version in listed if not version.deleted)
    found, token = paging.page(live, request, attrgetter("position"), newest_first=True)
    messages = [agents.describe(tx, version) for version in found]
    for message in messages:
        message.package_versions.extend(sorted((shipped or {}).get(message.mrenclave, ())))
        message.package_version = next(iter(message.package_versions), "")
    return pb.ListAgentVersionsResponse(agent_versions=messages, next_page_token=token)


def _ships(tx: StoreTransaction, wanted: str) -> dict[str, set[str]]:
    """`wanted` is a package's name, and perhaps a range. Gives its versions, by measurement."""
    try:
        if not (match := re.fullmatch(r"\s*([\w.+-]+)(.*)", wanted)):
            raise InvalidSpecifier
        name, specifier = match[1], SpecifierSet(match[2])
    except InvalidSpecifier:
        message = f"{quoted(wanted)} is not a package name, with or without a version range."
        hint = "Write it like six, 'six==1.16.0' or 'openssl<3.0.14'."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None

    def may_fit(version: str) -> bool:
        try:
            return specifier.contains(Version(version), prereleases=True)
        except InvalidVersion:
            return True  # not known to be safe

    named, found = _ROW.package.in_([canonicalize_name(name), usual_name(name)]), defaultdict(set)
    for row in tx.connection.execute(select(_TABLE).where(named)):
        if may_fit(row.package_version):
            found[row.mrenclave].add(row.package_version)
    return found
