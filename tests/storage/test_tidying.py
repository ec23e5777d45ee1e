import os
from pathlib import Path

import pytest

from strongroom import Client
from strongroom._agents import agent_versions, source_files
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.core.records.runs import Nonce
from strongroom_proto.v1.key_release_pb2 import CreateChallengeRequest
from tests.index import pin, wheel
from tests.lifecycle.tools import described, logged
from tests.site import LONG_AGO, eventually, fails, project, write_files
from tests.storage.tools import collect_results, in_folder, sha256, tidy

READ = "return ctx.open('data').read()"


def with_wheels(site, folder, *wheels):
    source = "def main(ctx):\n    import kept\n    return kept.VERSION"
    chosen = source_files.select(
        project(folder, source, files={"requirements.lock": pin("any", *wheels)})
    )
    for name, data in wheels:
        chosen.files[f".wheels/{name}"] = write_files(folder, {name: data}) / name
    with site.connect() as broker:
        return agent_versions.add_agent(broker, chosen).agent_version


def test_old_results_go_unless_retained_or_held_and_their_receipts_still_verify(site, do):
    names = [site.granted(b"rows", outputs=True) for _ in range(3)]
    old, retained, held = (site.run(READ, it, idempotency_key=it) for it in names)
    site.grant(out := site.dataset(), site.scripted(), write=True, outputs=True)
    writer = site.run("ctx.create('out').write('x')", names[0], outputs={"out": out})
    recent = site.run(READ, names[0])

    do("dataset", "retain", names[1], "--keep-until", "2090-01-01", "--yes")
    for scope in ("operator", described(site, names[2]).id):
        site.transact(lambda tx, held=scope: tx.put(Hold(held, LONG_AGO, LONG_AGO)))
    collect_results(site, writer.run_id)
    assert not logged(site, "results.collected")
    site.forget(Hold, id="operator")
    collect_results(site, writer.run_id)
    site.forget(Hold)

    (entry,) = logged(site, "results.collected")
    assert entry["runs"] == [old.run_id, writer.run_id]
    assert not site.sql("SELECT 1 FROM run_contents WHERE owner = ?", old.run_id)
    for it in (retained, held, recent):
        assert site.read(it.run_id, "result") == b'"rows"'
    for part in ("result", "diagnostics", "transcript", "disclosure"):
        with fails("COLLECTED", "result_days"):
            site.read(old.run_id, part)
    with fails("COLLECTED"):
        site.run(READ, names[0], idempotency_key=names[0])
    do("trust", "export", "trust")
    with Client(home=site.home) as client:
        for it in (old, writer):
            Path("receipt").write_bytes(client.receipt(it.run_id))
            do("verify", "receipt", "--trust", "trust")
    do("log", "verify")
    assert site.sql("SELECT name FROM run_contents WHERE owner = ?", writer.run_id) == [("salts",)]


def test_expired_invitations_and_challenges_go_and_live_ones_stay(site):
    def counts():
        both = (site.records(Certificate, invitation=each) for each in (True, False))
        return [*map(len, both), len(site.records(Nonce))]

    def make():
        site.invite("caller")
        with site.connect() as broker:
            broker.key_release.CreateChallenge(CreateChallengeRequest())

    make()
    before = counts()
    tidy(site, "expired")
    assert counts() == before == [1, before[1], 1]
    site.change(Certificate, {"invitation": True}, expires=LONG_AGO)
    site.change(Nonce, issued=LONG_AGO)
    tidy(site, "expired")
    assert counts() == [0, before[1], 0]


@pytest.mark.slow
def test_what_a_failed_build_left_goes_and_every_agent_still_runs(
    site, tmp_path, a_day_on, monkeypatch
):
    kept, lost = wheel("kept"), wheel("lost")
    good = with_wheels(site, tmp_path / "good", kept)
    a_day_on()
    tidy(site, "folder")
    monkeypatch.undo()
    before, memos = {it.name for it in in_folder(site, "images")}, site.home / "broker/images/known"
    with fails("INVALID_ARGUMENT", "both install"):
        with_wheels(site, tmp_path / "bad", lost, wheel("rival", files={"lost/__init__.py": ""}))
    after = {it.name for it in in_folder(site, "images")}
    assert (sha256(lost[1]) in after - before, len(os.listdir(memos))) == (True, 3)
    tidy(site, "folder")
    assert len(in_folder(site, "images")) == len(after)

    a_day_on()
    with site.opened() as opened, opened.store.images.locked(), fails("BUSY"):
        tidy(site, "folder")  # as during a build
    manifest = site.home / "broker/images" / good.image
    content = manifest.read_bytes()
    manifest.unlink()
    manifest.write_text("damaged")
    with fails("DATA_CORRUPT", "is missing or damaged"):
        tidy(site, "folder")
    assert len(in_folder(site, "images")) == len(after)
    manifest.write_bytes(content)
    tidy(site, "folder", "bucket")
    assert ({it.name for it in in_folder(site, "images")}, len(os.listdir(memos))) == (before, 1)

    site.grant(data := site.dataset(), good)
    assert site.run("", data, good).result == "1.0"
    assert with_wheels(site, tmp_path / "mended", kept, lost)


@pytest.mark.slow
def test_serving_broker_collects_by_itself(own_site):
    own_site.configure(result_days=1e-5)
    (stray := own_site.home / "broker/images" / sha256(b"stray")).write_text("stray")
    os.utime(stray, (0, 0))
    site = own_site.start()
    run = site.run(READ, site.granted())
    eventually(lambda: logged(site, "results.collected", runs=[run.run_id]))
    eventually(lambda: not stray.exists())
