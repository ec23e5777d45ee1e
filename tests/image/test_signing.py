"""A team's release key, and grants by signer."""

from datetime import date

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from strongroom_attestation import sigstruct
from strongroom_proto.pem import key_pem
from strongroom_proto.v1 import agent_pb2
from tests.site import Site, fails, pinned, unique

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    """A machine with the key, and no broker."""
    vault = Site(tmp_path_factory.mktemp("vault"))
    vault.signer = vault.json("image", "key", "release.pem")["mrsigner"]
    vault.key = serialization.load_pem_private_key(
        (vault.folder / "release.pem").read_bytes(), None
    )
    return vault


def send(site, vault, agent, edit=lambda it: it, profile=None):
    manifest = edit((site.home / "broker/images" / agent.image).read_bytes())
    signed = sigstruct.sign(vault.key, bytes.fromhex(agent.mrenclave), manifest, date(2030, 1, 1))
    with site.connect(profile) as broker:
        broker.agents.SignAgentVersion(
            agent_pb2.SignAgentVersionRequest(name=agent.name, sigstruct=signed)
        )
    return agent


def test_release_key_signs_offline_and_the_measurement_stays(site, do, vault):
    agent, data = site.agent(product_id=7, svn=3), site.dataset()
    do("agent", "export", pinned(agent), vault.folder / "image", "--image")
    signed = vault.json("image", "sign", "image", "--key", "release.pem")
    assert signed == {
        "mrenclave": agent.mrenclave,
        "mrsigner": vault.signer,
        "product_id": 7,
        "svn": 3,
        "debug": False,
    }
    assert vault.json("image", "sigstruct", "image/agent.sig") == signed
    assert (vault.folder / "release.pem").stat().st_mode & 0o777 == 0o600
    after = do("agent", "sign", agent.name, vault.folder / "image/agent.sig", "--json")
    assert (after["mrenclave"], after["mrsigner"]) == (agent.mrenclave, vault.signer)
    site.grant(data, agent)
    assert site.run("return 1", data, agent).result == 1

    (vault.folder / "other.pem").write_text(key_pem(rsa.generate_private_key(65537, 2048)))
    assert "exponent is 3" in vault.cli("image", "sign", "image", "--key", "other.pem", code=2).text
    (vault.folder / "image/image/app/agent.py").write_text("swapped")
    vault.cli("image", "sign", "image", "--key", "release.pem", code=3)


def test_grant_by_signer_covers_only_signed_versions_from_the_minimum_svn(site, do, vault):
    name, data = unique("agent"), site.dataset()
    old, current = (send(site, vault, site.agent(name=name, svn=svn)) for svn in (1, 2))
    do("grant", data, "--agent", name, "--signer", vault.signer, "--min-svn", 2)
    later, unsigned = send(site, vault, site.agent(name=name, svn=3)), site.agent(name=name, svn=4)
    assert site.run("return 1", data, current).result == 1
    assert site.run("return 1", data, name).mrenclave == later.mrenclave
    for version, said in (
        (old, "SVN must be at least 2, but it is 1"),
        (unsigned, f"permitted signer is {vault.signer}"),
        (send(site, vault, site.agent(name=name, svn=2, product_id=1)), "product_id"),
        (send(site, vault, site.agent(svn=2)), "context.agent"),
    ):
        with fails("POLICY_REFUSED", said):
            site.run("return 1", data, version)
    assert do("revoke", data, "--agent", name, "--json")["grants"][0]["mrsigner"] == vault.signer


def test_grant_by_signer_is_explicit_and_never_for_the_brokers_key(site, vault):
    agent, data = site.agent(), site.dataset()
    for terms, said in (
        ({"mrsigner": vault.signer}, "minimum SVN"),
        ({"mrsigner": agent.mrsigner, "min_svn": 0}, "broker's own key"),
        ({"mrsigner": vault.signer, "min_svn": 0, "max_runs": 1}, "many versions"),
    ):
        with fails("INVALID_ARGUMENT", said):
            site.grant(data, agent.name, **terms)


def test_sigstruct_must_come_from_an_author_and_match_the_manifest(site, vault):
    agent = site.agent()
    with fails("ACCESS_REFUSED"):
        send(site, vault, agent, profile=site.identity("author").name)
    for old, new in ((b"debug = false", b"debug = true"), (b"isvsvn = 0", b"isvsvn = 9")):
        with fails("MEASUREMENT_MISMATCH", "other attributes"):
            send(site, vault, agent, lambda it, old=old, new=new: it.replace(old, new))
