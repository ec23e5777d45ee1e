"""Lets a test that was written for an ordinary broker name things as a sealed one requires."""

import re

import pytest

from strongroom._broker.connection import pages
from strongroom._broker.profiles import Profiles
from strongroom._sso.profile import SignedIn
from strongroom_proto import pem
from strongroom_proto.v1.agent_pb2 import GetAgentVersionRequest
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.destination_pb2 import ListDestinationsRequest
from strongroom_proto.v1.identity_pb2 import ListIdentitiesRequest

_NAME_SOMEONE = ("--to", "--approver", "--with")
_TAKE_IDENTITIES = {
    *(("requests", "approve"), ("proposals", "sign"), ("dataset", "adopt"), ("policy", "set"))
}


def identity(site, name):
    """With its fingerprint, if the site is sealed and has its profile."""
    bare, profiles = name.removesuffix("@FINGERPRINT"), Profiles(site.home)
    if not site.stewards or not (site.home / f"profiles/{bare}.json").exists():
        return name
    if isinstance(own := profiles.load(bare), SignedIn):  # whom a test names by its subject
        return name
    return f"{bare}@{pem.key_fingerprint(own.certificate)}"


def everyone(site):
    """Each live identity whose profile the site has."""
    if not site.stewards:
        return []
    with site.connect() as broker:
        found = pages(broker.identities.ListIdentities, ListIdentitiesRequest())
        live = [each.name for page in found for each in page.identities if not each.revoked]
    return [named for name in live if (named := identity(site, name)) != name]


def pin(site, broker, grant):
    """As `strongroom grant` would, but with no rebuild."""
    grant.caller = grant.caller and identity(site, grant.caller)
    grant.approvers[:] = [identity(site, name) for name in grant.approvers]
    for place, name in enumerate(grant.destinations):
        if "@" not in name:
            listed = broker.destinations.ListDestinations(ListDestinationsRequest(name=name))
            grant.destinations[place] = f"{name}@{listed.destinations[0].digest}"
    if grant.agent and not grant.mrsigner and not re.search("@.{64}", grant.agent):
        found = broker.agents.GetAgentVersion(GetAgentVersionRequest(agent=grant.agent))
        own_name = broker.broker.GetStatus(GetStatusRequest()).identity.name
        if "@" in grant.agent or found.agent_version.author == own_name:
            grant.agent = f"{found.agent_version.name}@{found.agent_version.mrenclave}"


def arguments(site, given):
    """A command's, with fingerprints wherever an owner would have to give them."""
    words = [*map(str, given)]
    for place, word in enumerate(words[:-1]):
        if word in _NAME_SOMEONE and words[0] in ("grant", "agent"):
            names = words[place + 1].split(",")
            words[place + 1] = ",".join(identity(site, name) for name in names)
    if tuple(words[:2]) in _TAKE_IDENTITIES:
        words += [f"--identity={named}" for named in everyone(site)]
    return tuple(words)


def skip_if_sealed(site):
    if site.stewards:
        pytest.skip("A sealed broker takes no bare name or id, whether or not it was reused.")
