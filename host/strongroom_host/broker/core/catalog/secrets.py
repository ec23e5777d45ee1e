"""Secrets: small values, each with an owner and a policy of its own."""

import re

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import identities, names
from strongroom_host.broker.core.records.catalog import Name, Secret, StoredDestination
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.core.transaction import (
    Transaction,
    new_id,
    not_found,
    require_room,
    timestamp,
)
from strongroom_host.custody.settings import VAULT_PATH
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import secret_pb2 as pb

PREFIX = "secret:"  # marks a secret where a dataset could be meant. No name has a colon
_KIND = names.Kind.SECRET
MAX_SECRETS = 10_000  # per owner
MAX_NAMES = 100_000  # that one owner was the first to use. A name is remembered for good


def named(tx: Transaction, name: str) -> Secret:
    name = name.removeprefix(PREFIX)
    if secret := tx.find_by(Secret, name=name):
        return secret
    raise not_found("secret", name)


def require_releasable(secret: Secret) -> Secret:
    """Raises unless the secret may be released to an enclave."""
    if secret.vault:
        message = f"The secret '{secret.name}' is in Vault, so only destinations can use it."
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            message,
            "Its owner can store the value in the broker instead, with `strongroom secret add "
            "--replace`.",
        )
    return secret


def owned(tx: Transaction, name: str) -> Secret:
    if (secret := named(tx, name)).owner_id != tx.actor.id:
        owner = identities.name_of(tx, secret.owner_id)
        raise StrongroomError(
            Code.ACCESS_REFUSED, f"The secret '{secret.name}' belongs to {owner}."
        )
    return secret


def resolve(tx: Transaction, name: str) -> Input:
    """The secret that the actor wants to use, by name or id."""
    by_id = tx.find(Secret, name.removeprefix(PREFIX))
    secret = by_id or named(tx, name)
    if not by_id and secret.owner_id != tx.actor.id and names.is_reused(tx, _KIND, secret.name):
        hint = f"Ask the owner you expect for the secret's id, and give {PREFIX}ID."
        raise names.reused(_KIND, secret.name, hint)
    return Input(secret.id, PREFIX + secret.name, secret.version)


def require_unused(tx: Transaction, secret_id: str, code: Code) -> None:
    """A destination's credential goes to that destination and nowhere else."""
    if user := tx.find_by(StoredDestination, secret_ids=secret_id):
        message = f"That secret is the credential of the destination '{user.name}'."
        raise StrongroomError(code, message, "Use another secret, or remove the destination first.")


def create_secret(tx: Transaction, request: pb.CreateSecretRequest) -> pb.CreateSecretResponse:
    name = limits.check_name(request.name, "secret")
    limits.check_at_most(len(request.value), limits.MAX_SECRET, "The secret")
    reference = _reference(tx, request) if request.HasField("vault") else None
    if not request.value and not reference:
        message = "The secret is empty. The command that feeds it may have failed."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give its value on stdin.")
    if old := tx.find_by(Secret, name=name):
        if not request.replace:
            message = f"There is already a secret named '{name}'."
            raise StrongroomError(Code.ALREADY_EXISTS, message, "Its owner can give --replace.")
        tx.discard(owned(tx, name).place)
        _require_replaceable(tx, old)
    else:
        require_room(tx.count(Secret, owner_id=tx.actor.id), MAX_SECRETS, "secrets")
    if not tx.find(Name, _KIND.value, name):
        earlier = tx.next_number(f"secret names of {tx.actor.id}") - 1
        require_room(earlier, MAX_NAMES, "names of secrets, counting removed ones")
    names.record(tx, _KIND, name, tx.actor.id)
    secret = Secret(
        id=old.id if old else new_id("secret"),
        seq=old.seq if old else tx.tail.size,
        name=name,
        owner_id=tx.actor.id,
        version=old.version + 1 if old else 1,
        updated=tx.now,
        nonce=new_id("value"),
        vault=reference,
    )
    tx.keep(tx.put(secret).place, request.value)
    where = {"vault": {"path": reference[0], "field": reference[1]}} if reference else {}
    tx.log("secret.added", secret=secret.id, name=name, version=secret.version, **where)
    return pb.CreateSecretResponse(secret=_message(tx, secret))


def delete_secret(tx: Transaction, request: pb.DeleteSecretRequest) -> pb.DeleteSecretResponse:
    require_unused(tx, (secret := owned(tx, request.name)).id, Code.CONFLICT)
    tx.drop(secret, tx.find(StoredPolicy, secret.id), tx.find(Hold, secret.id))
    tx.discard(secret.place)
    tx.log("secret.deleted", secret=secret.id)
    return pb.DeleteSecretResponse()


def list_secrets(tx: Transaction, request: pb.ListSecretsRequest) -> pb.ListSecretsResponse:
    found, token = paging.page(tx.values(Secret), request)
    messages = [_message(tx, secret) for secret in found]
    return pb.ListSecretsResponse(secrets=messages, next_page_token=token)


def _require_replaceable(tx: Transaction, secret: Secret) -> None:
    """On a sealed broker, a destination's credential cannot be replaced.

    Whoever holds the account behind a new API key could read the calls made with it.
    """
    if tx.settings.sealed and (user := tx.find_by(StoredDestination, secret_ids=secret.id)):
        raise StrongroomError(
            Code.CONFLICT,
            f"On a sealed broker, the credential of '{user.name}' cannot be replaced, as its "
            "grants would then use an account that their owners did not agree to.",
            "Remove the destination, replace the secret, add it again, and ask for new grants.",
        )


def _reference(tx: Transaction, request: pb.CreateSecretRequest) -> tuple[str, str]:
    """The Vault path and field of a secret.

    The path is under the owner's id and not their name, because an admin could create a new
    identity with that name.
    """

    path, field = request.vault.path, request.vault.field
    if tx.settings.sealed:
        message = (
            "On a sealed broker, a secret cannot be in Vault, where others could read or change it."
        )
        raise StrongroomError(Code.UNSUPPORTED, message, "Give its value on stdin.")
    if request.value:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "The request has both a value and a Vault path for the secret.",
            "Give only one.",
        )
    if not VAULT_PATH.fullmatch(path) or not re.fullmatch(r"[\w.-]{1,128}", field, re.ASCII):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"The Vault path {quoted(path)} or the field {quoted(field)} is not valid.",
            "Use letters, digits, '_', '.' and '-', and '/' between a path's parts. The path is "
            "within your own folder, which `strongroom custody status` gives.",
        )
    return f"{tx.actor.id}/{path}", field


def _message(tx: Transaction, secret: Secret) -> pb.Secret:
    kept = secret.vault
    return pb.Secret(
        id=secret.id,
        name=secret.name,
        owner=identities.name_of(tx, secret.owner_id),
        version=secret.version,
        update_time=timestamp(secret.updated),
        vault=pb.VaultReference(path=kept[0], field=kept[1]) if kept else None,
    )
