"""Which base a broker builds on when it starts. test_released.py has a real upgrade."""

import os
import shutil

import pytest

from strongroom_host.broker.core.records.installation import OwnBase
from strongroom_proto.v1.agent_pb2 import ListBasesRequest
from strongroom_proto.v1.broker_pb2 import GetStatusRequest

pytestmark = pytest.mark.slow


def default_and_warnings(site):
    with site.connect() as broker:
        default = broker.agents.ListBases(ListBasesRequest()).bases[0]
        return default.digest, " ".join(broker.broker.GetStatus(GetStatusRequest()).warnings)


def test_base_is_made_again_only_when_the_installation_has_changed(own_site):
    first, _ = own_site.variant_base()
    own_site.start("--no-worker").stop()
    assert "Making a base" not in own_site.output
    own_site.change(OwnBase, system_key="before a library was upgraded")
    assert default_and_warnings(own_site.start("--no-worker")) == (first, "")
    assert "Making a base" in own_site.output


def test_base_listed_by_hand_stays_the_default(own_site):
    first, chosen = own_site.variant_base(runtime="earlier")
    own_site.configure(bases=[chosen, first])
    default, warnings = default_and_warnings(own_site.start("--no-worker"))
    assert (default, "strongroom base follow" in warnings) == (chosen, True)


def test_broker_without_gramine_keeps_a_base_that_has_it_and_says_what_to_do(own_site):
    _, old = own_site.variant_base(runtime="earlier", gramine="1.9")
    own_site.change(OwnBase, digest=old, has_gramine=True, release_key="old")
    own_site.configure(bases=[old])
    folders = own_site.env["PATH"].split(os.pathsep)
    own_site.env["PATH"] = os.pathsep.join(
        folder for folder in folders if not shutil.which("gramine-direct", path=folder)
    )
    default, warnings = default_and_warnings(own_site.start("--no-worker"))
    assert (default, "Install Gramine there" in warnings) == (old, True)


def test_brokers_of_a_cluster_share_the_base_that_the_first_made(own_site, postgres, s3, tmp_path):
    current, old = own_site.variant_base(runtime="earlier")
    own_site.change(OwnBase, digest=old, release_key="old")
    own_site.configure(bases=[old])
    (own_site.home / "broker/images" / current).unlink()
    own_site.moved(postgres, s3).start("--no-worker")
    own_site.change(OwnBase, system_key="another machine")
    own_site.behind = second = own_site.sibling(tmp_path / "second").start("--no-worker")
    assert default_and_warnings(own_site) == default_and_warnings(second) == (current, "")
    assert ("Making a base" in own_site.output, "Making a base" in second.output) == (True, False)
    assert second.agent().base == current
