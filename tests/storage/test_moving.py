"""Into a cluster with `cluster move`, and out of one with a backup."""

import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

from strongroom import Client
from strongroom_host.blobs import Blobs
from strongroom_host.broker.app import cluster_move
from strongroom_host.broker.app.installation import open_installation
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.cluster import Stores
from strongroom_host.broker.store.bucket import Bucket
from tests.lifecycle.tools import logged
from tests.site import Site, fails, free_port, unique
from tests.storage.tools import DIGESTS, SEGMENT, Cut, add, held, interrupted, noise, sha256, usage

pytestmark = pytest.mark.slow


@pytest.fixture
def stores_file(postgres, s3, tmp_path):
    def write(database, prefix=None):
        document = {"database": postgres.settings(database), "s3": s3.settings(prefix or database)}
        (path := tmp_path / unique("stores")).write_text(tomli_w.dumps(document))
        return path

    return write


def test_all_outlasts_a_move_that_is_cut_at_each_step_and_then_a_backup(
    template, tmp_path, postgres, s3, key, stores_file, command, request
):
    def do(*arguments, **options):
        return command(*arguments, **{"site": site} | options)

    def cut_at(owner, name):
        def cut(*_):
            raise Cut

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, cut)
            with pytest.raises(Cut):
                cluster_move.move(
                    folder, Stores(**tomllib.loads(target.read_text())), lambda _: None
                )

    site = Site.copy_of(template, tmp_path, "process", backup_recipients=[key.recipient])
    request.addfinalizer(site.stop)
    folder, source = site.home / "broker", tmp_path / "big"
    source.write_bytes(noise(3.5))
    expected = {"data/big": sha256(source.read_bytes())}
    add(site.start(), "whole", source)
    site.grant("whole", site.scripted())
    first = site.run(DIGESTS, "whole")
    with fails("INVALID_ARGUMENT", "NUL"):  # which PostgreSQL could not take
        site.set_policy("whole", "// a\0b")
    Blobs(folder / "images").pin(pin := Settings.load(folder).bases[0])
    interrupted(2, site, "half", source)
    Path("first").write_bytes(first.receipt)
    do("trust", "export", "trust")
    do("log", "verify")  # which keeps its checkpoint
    target = stores_file(database := postgres.new_database())
    assert "already serving" in do("cluster", "move", target, code=1).text
    used = usage(site)
    site.stop()
    log = site.log()

    with postgres.connect(taken := postgres.new_database()) as db:
        db.execute("CREATE TABLE theirs (it int)")
    assert "not empty" in do("cluster", "move", stores_file(taken), code=2).text
    assert not s3.names(taken)
    s3.client.put_object(Bucket=s3.BUCKET, Key=f"{taken}/origin", Body=b"another installation")
    assert "do not hold" in do("cluster", "move", stores_file(database, taken), code=1).text
    cut_at(Bucket, "open")
    cut_at(cluster_move.copying, "copy")
    with open_installation(folder):  # so far it can still serve as it was
        assert site.log() == log
    cut_at(Path, "rename")
    assert "was interrupted" in do("serve", "--no-worker", code=1).text
    cut_at(cluster_move, "write_private")
    assert "has moved" in do("serve", "--no-worker", code=2).text
    assert "not the database" in do("cluster", "move", stores_file(taken), code=1).text
    assert do("cluster", "move", target, "--json")["log_size"] == len(log)
    assert f"pinned/{pin}" in s3.names(database)
    assert "in a cluster already" in do("cluster", "move", target, code=1).text
    shutil.copy(folder / "broker.db.moved", folder / "broker.db")
    assert "one of its own" in do("serve", "--no-worker", code=1).text

    site.postgres, site.s3, site.database = postgres, s3, database
    site = site.sibling(tmp_path / "other")
    request.addfinalizer(site.stop)
    for kept in (tmp_path / "home").iterdir():
        if kept.name not in ("broker", "profiles", "images"):
            shutil.copytree(kept, site.home / kept.name)
    assert do("base", "export", Settings.load(folder).bases[0][:12], "base.zip", "--json")
    assert site.start().log()[: len(log)] == log
    assert len(logged(site, "broker.moved", log_size=len(log))) == 1
    assert usage(site) == used
    assert add(site, "half", source).resumed_bytes == 2 * SEGMENT
    second = site.run(DIGESTS, "whole")
    assert second.result == expected
    with Client(home=site.home) as client:
        Path("again").write_bytes(client.receipt(first.run_id))
    Path("second").write_bytes(second.receipt)
    for receipt in ("first", "again", "second"):
        do("verify", receipt, "--trust", "trust")
    do("log", "verify")

    interrupted(1, site, "lost", source)
    stored = usage(site).dataset_bytes
    assert not do("backup", "b.age", "--json")["damaged"]
    site.stop()
    restored = Site(tmp_path / "restored")
    restored.address, restored.script_agent = f"127.0.0.1:{free_port()}", site.script_agent
    options = "--identity", key.path, "--trust", "trust", "--listen", restored.address
    code = do("restore", "b.age", *options, "--json", site=restored)["code"]
    restored.take_profiles(site)
    request.addfinalizer((site := restored).start().stop)
    assert (site.home / "broker/broker.db").exists()
    do("reconfirm", *(it["digest"] for it in do("reconfirm", "--code", code, "--json")["holds"]))
    site.grant("half", site.scripted())
    assert site.run(DIGESTS, "half").result == expected
    assert not held(site, "lost").segments
    assert (usage(site).dataset_bytes, usage(site).unfinished_bytes) == (stored, 0)
