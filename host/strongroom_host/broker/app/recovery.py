"""A new invitation for an identity that exists. A sealed broker's image does not have this."""

from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.keys.certificates import invite
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import identity_pb2 as pb


def invite_again(tx: StoreTransaction, keys: Keys, name: str) -> tuple[pb.Identity, str]:
    """Only for the broker's own machine, since it lets whoever asks become that identity."""
    identity = identities.find(tx, name)
    return identities.describe(tx, identity.id), invite(tx, keys, identity)
