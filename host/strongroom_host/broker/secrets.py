"""Secrets: small values, each with an owner and a policy of its own."""

from typing import TYPE_CHECKING

from sqlalchemy import select

from strongroom_attestation.policy.question import Input
from strongroom_host.broker import identities
from strongroom_host.broker.call import Call, Record, new_id, not_found, timestamp
from strongroom_host.broker.store.tables import destination_secrets, destinations, secrets
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import secret_pb2 as pb

if TYPE_CHECKING:
    from strongroom_host.broker.state import State

PREFIX = "secret:"  # where a dataset could be meant. No name has a colon


def named(call: Call, name: str) -> Record:
    name = name.removeprefix(PREFIX)
    if row := call.first(select(secrets).filter_by(name=name)):
        return row
    raise not_found("secret", name)


def owned(call: Call, name: str) -> Record:
    if (row := named(call, name)).owner_id != call.actor.id:
        owner = identities.name_of(call, row.owner_id)
        raise StrongroomError(Code.ACCESS_REFUSED, f"The secret '{row.name}' belongs to {owner}.")
    return row


def resolve(call: Call, name: str) -> Input:
    row = named(call, name)
    return Input(row.id, PREFIX + row.name, row.version)


def value(call: Call, row: Record) -> bytes:
    return unwrap(call, row.id, row.version, row.wrapped)


def unwrap(call: Call, secret_id: str, version: int, wrapped: bytes) -> bytes:
    return call.state.keyring.unwrap(wrapped, "secret", secret_id, version)


async def fetched(state: "State", values: dict[str, bytes]) -> dict[str, bytes]:
    """What `destinations.secrets_of` gave, as it is to be sent. Runs outside any transaction."""
    return values


def require_unused(call: Call, secret_id: str, code: Code) -> None:
    """A destination's credential goes to that destination and nowhere else."""
    query = select(destinations.c.name).join(destination_secrets).filter_by(secret_id=secret_id)
    if row := call.first(query):
        message = f"That secret is the credential of the destination '{row.name}'."
        raise StrongroomError(code, message, "Use another secret, or remove the destination first.")


def create_secret(call: Call, request: pb.CreateSecretRequest) -> pb.CreateSecretResponse:
    name = limits.check_name(request.name, "secret")
    limits.check_at_most(len(request.value), limits.MAX_SECRET, "The secret")
    if not request.value:
        message = "The secret is empty, as it is when the command that feeds it fails."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give its value on stdin.")
    if old := call.first(select(secrets).filter_by(name=name)):
        if not request.replace:
            message = f"There is already a secret named '{name}'."
            raise StrongroomError(Code.ALREADY_EXISTS, message, "Its owner can give --replace.")
        owned(call, name)
    secret_id, version = (old.id, old.version + 1) if old else (new_id("secret"), 1)
    wrapped = call.state.keyring.wrap(request.value, "secret", secret_id, version)
    write = secrets.update().filter_by(id=secret_id) if old else secrets.insert()
    facts = {"id": secret_id, "name": name, "owner_id": call.actor.id, "version": version}
    call.tx.execute(write.values(**facts, wrapped=wrapped, updated=call.now))
    call.log("secret.added", secret=secret_id, name=name, version=version)
    return pb.CreateSecretResponse(secret=_message(call, named(call, name)))


def delete_secret(call: Call, request: pb.DeleteSecretRequest) -> pb.DeleteSecretResponse:
    secret_id = owned(call, request.name).id
    require_unused(call, secret_id, Code.CONFLICT)
    call.tx.execute(secrets.delete().filter_by(id=secret_id))
    call.log("secret.deleted", secret=secret_id)
    return pb.DeleteSecretResponse()


def list_secrets(call: Call, request: pb.ListSecretsRequest) -> pb.ListSecretsResponse:
    rows, token = call.page(select(secrets), secrets.c.seq, request)
    messages = [_message(call, it) for it in rows]
    return pb.ListSecretsResponse(secrets=messages, next_page_token=token)


def _message(call: Call, row: Record) -> pb.Secret:
    return pb.Secret(
        id=row.id,
        name=row.name,
        owner=identities.name_of(call, row.owner_id),
        version=row.version,
        update_time=timestamp(row.updated),
    )
