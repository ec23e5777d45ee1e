"""What the broker that conducts a run keeps in memory about it, besides the run's record."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from strongroom_attestation.policy.question import Input
from strongroom_attestation.policy.request import EnclaveFacts
from strongroom_host.gateway.outgoing import Directory
from strongroom_wire import statement


@dataclass
class Cage:
    run_id: str
    enclave: EnclaveFacts
    inputs: Mapping[str, Input]  # by the names that the agent opens
    salt: bytes = field(repr=False)
    destinations: Directory
    parents: "Sequence[Cage]"  # nearest first
    tools: Collection[str] = ()  # the names in `ctx.tools`
    closed: bool = False  # the enclave has sent its last message

    def commit(self, number: int, part: str, value: bytes) -> str:
        return statement.commit(statement.call_salt(self.salt, number, part), value)
