"""The keys of a dataset's files, from a database that may answer anything."""

import pytest

from strongroom_host.broker.keys.keyring import Custodies, Keyring, new_master
from strongroom_host.broker.keys.private_keys import stored_segments
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store.rows import place_of_a_segment
from tests.site import fails


@pytest.mark.parametrize("other", [-1, 1, 4])
def test_genuine_row_of_a_version_that_was_not_asked_for_is_refused(tmp_path, other):
    custodies = Custodies(tmp_path, Settings(listen="127.0.0.1:7443").custody)
    keyring = Keyring(custodies, [new_master(custodies, None)])

    def row(version):
        wrapped = keyring.wrap(bytes(64), *place_of_a_segment("data", version, "a.csv", 0, 5))
        return version, "a.csv", 0, "blob", 0, 5, wrapped

    def answered_with(*versions):
        return stored_segments(lambda *_: [*map(row, versions)], keyring, "data", 2, 3)

    assert [segment.version for segment in answered_with(2, 3)] == [2, 3]
    with fails("DATA_CORRUPT", "keys of a dataset's files"):
        answered_with(2, 3, other)
