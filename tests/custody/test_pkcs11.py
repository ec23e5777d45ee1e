"""One broker that was made with its master key in SoftHSM."""

import os
import shutil

import pytest
from pkcs11 import Attribute, ObjectClass

from strongroom._broker.profiles import Profiles
from strongroom_host.broker.app.initialise import initialise
from strongroom_host.broker.settings.broker import Settings
from tests.custody.tools import LEASE, READ, on_disk, status, versions, with_the_workers_cache
from tests.site import Site, eventually, fails, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, token):
    """As `init` makes it, but with a base that has been made already."""

    def share_the_base(images):
        shutil.copytree(template / "broker/images", images, copy_function=os.link)
        return Settings.load(template / "broker").bases[0]

    site, listen = Site(tmp_path_factory.mktemp("site")), f"127.0.0.1:{free_port()}"
    custody = {"master_key": "pkcs11", "lease_seconds": LEASE, "pkcs11": token.settings()}
    options = {"simulation": True, "first_identity": "admin", "listen": listen, "custody": custody}
    (profiles := Profiles(site.home)).reserve("admin")
    with token.found():  # so that this process lets go of the module afterwards
        profiles.save("admin", initialise(site.home / "broker", share_the_base, **options))
    with_the_workers_cache(site, template)
    try:
        site.data = site.start().granted()
        yield site
    finally:
        site.stop()


def test_each_master_key_is_under_a_key_that_cannot_leave_the_token(site, do, token):
    labels = {status(site).current.custody_key}
    labels.add(do("custody", "rotate", "--json")["current"]["custody_key"])
    assert (len(labels), versions(site)) == (2, {2})
    assert site.run(READ, site.data).result == "data"
    with token.found() as found, found.open(user_pin=token.PIN) as session:
        keys = [*session.get_objects({Attribute.CLASS: ObjectClass.SECRET_KEY})]
        assert {it.label for it in keys} == labels
        assert all(it[Attribute.NEVER_EXTRACTABLE] and it[Attribute.SENSITIVE] for it in keys)
    assert not (site.home / "broker/master-keys.json").exists()
    assert token.PIN.encode() not in on_disk(site)


def test_wrong_pin_is_tried_once_and_the_right_one_recovers(site, token):
    token.pin_file.write_text("a-wrong-pin")
    eventually(lambda: "refused the PIN" in status(site).lease_problem)
    assert token.saw_a_wrong_pin()
    eventually(lambda: not status(site).available)  # which takes two more renewals
    assert not token.saw_a_wrong_pin()
    with fails("CUSTODY_UNAVAILABLE"):
        site.run(READ, site.data)
    token.pin_file.write_text(token.PIN)
    eventually(lambda: status(site).available)
    assert site.run(READ, site.data).result == "data"
    assert "a-wrong-pin" not in site.output
