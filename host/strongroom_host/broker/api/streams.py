"""A stream of replies ends when its caller's identity or certificate is revoked."""

from dataclasses import dataclass
from typing import Any

import grpc

from strongroom_host.broker.api.callers import Caller
from strongroom_host.broker.api.gate import Gate
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.catalog import company_crls, identities
from strongroom_proto.errors import Code, StrongroomError


@dataclass(frozen=True)
class CheckedContext:
    """A call's context, which checks the caller again before each reply."""

    _context: "grpc.aio.ServicerContext[Any, Any]"
    _broker: Broker
    _caller: Caller
    _method: str
    _gate: Gate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def write(self, reply: object) -> None:
        if not await self._caller_stands():
            message = "This identity or its certificate was revoked or replaced during the call."
            raise StrongroomError(Code.UNAUTHENTICATED, message)
        await self._gate.before_a_reply()
        await self._context.write(reply)

    async def _caller_stands(self) -> bool:
        """A certificate that only expires meanwhile ends nothing, as some last for minutes."""
        caller, authority = self._caller, await self._broker.store.current()
        if self._method == "WatchRun":  # it carries no data, and may outlast many certificates
            return identities.is_live(authority, caller.actor.id)
        if caller.member and (
            self._broker.companies.has_revoked(caller.member, caller.certificate)
            or company_crls.has_revoked(authority, caller.member.company, caller.certificate)
        ):
            return False
        return identities.is_still_valid(authority, caller.actor)
