"""PseudonymService: where tables of pseudonyms are sealed to, and revealing."""

from strongroom_host.broker.api.rpc import Handler, Rpc, with_keys
from strongroom_host.broker.core.runs import reveals
from strongroom_host.broker.data import pseudonym_tables
from strongroom_proto.v1 import pseudonym_pb2 as pb


async def reveal(rpc: Rpc, request: pb.RevealRequest) -> pb.RevealResponse:
    opened = await rpc.consult(pseudonym_tables.open_for, rpc.broker.keys, request.run_id)
    found = await rpc.at_length(pseudonym_tables.look_up, opened, rpc.broker.store.datasets)
    receipt = await rpc.transact(reveals.settle, opened.permitted, found.marks)
    withheld = (
        f"{refusal.message} {refusal.hint}" for refusal in opened.permitted.withheld.values()
    )
    return pb.RevealResponse(values=found.values, withheld=withheld, receipt_id=receipt)


HANDLERS: dict[str, Handler] = {
    "GetTableRecipient": with_keys(pseudonym_tables.get_recipient),
    "Reveal": reveal,
}
