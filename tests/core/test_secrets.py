"""What removing a secret leaves in the authority."""

from strongroom_host.broker.core.catalog import secrets
from strongroom_host.broker.core.governance import grant_edits, reconfirmation, restore_lock
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_host.broker.core.records.installation import Hold
from strongroom_proto.v1.lifecycle_pb2 import ReconfirmRequest
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest, DeleteSecretRequest
from tests.core.world import MEASUREMENT
from tests.site import fails


def add(core, name="key", **more):
    request = CreateSecretRequest(name=name, value=b"value", **more)
    return core.do("owner", secrets.create_secret, request).secret.id


def remove(core, name="key"):
    core.do("owner", secrets.delete_secret, DeleteSecretRequest(name=name))


def confirm_all(core, who):
    for scope in core.do(who, reconfirmation.own_scopes):
        digest = core.do(who, reconfirmation.show, scope).digest
        core.do(who, reconfirmation.reconfirm, ReconfirmRequest(scope=scope, digest=digest))


def test_its_policy_goes_with_it(core):
    secret_id, release = add(core), {"mrenclave": MEASUREMENT}
    request = CreateGrantRequest(dataset="secret:key", caller="ann", release=release)
    core.do("owner", grant_edits.create_grant, request)
    assert core.authority.find(StoredPolicy, secret_id)
    remove(core)
    assert not core.authority.find(StoredPolicy, secret_id)


def test_one_that_is_removed_again_after_a_restore_waits_for_nobody(core):
    add(core)
    core.do("broker", reconfirmation.after_a_restore, core.now)
    confirm_all(core, "admin")
    assert "2 of the datasets and secrets" in core.do("admin", restore_lock.warnings)[0]
    remove(core)
    confirm_all(core, "owner")
    assert not core.do("admin", restore_lock.warnings)
    assert not core.authority.every(Hold)


def test_hold_that_the_release_left_for_a_removed_secret_is_not_reported(core):
    core.do("broker", lambda tx: tx.put(Hold("secret-" + "0" * 20, tx.now, tx.now)))
    assert not core.do("admin", restore_lock.warnings)


def test_names_count_against_a_quota_even_once_removed(core, monkeypatch):
    monkeypatch.setattr(secrets, "MAX_NAMES", 2)
    for name in ("first", "second", "first"):
        add(core, name)
        add(core, name, replace=True)
        remove(core, name)
    with fails("QUOTA_EXCEEDED", "2 names"):
        add(core, "third")
