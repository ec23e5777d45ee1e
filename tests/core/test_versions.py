"""Replacing files in an append, and withdrawing a version, with plain values."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest

from strongroom import StrongroomError
from strongroom._datasets import key_release
from strongroom_attestation.key_release import Sealed
from strongroom_attestation.log.history import Contradiction
from strongroom_host.broker.core import effects
from strongroom_host.broker.core.catalog import dataset_versions, datasets, resumable_uploads
from strongroom_host.broker.core.catalog.dataset_versions import Header
from strongroom_host.broker.core.governance import (
    quorum,
    reconfirmation,
    recovery,
    retention,
    withdrawal,
)
from strongroom_host.broker.core.records.catalog import Abandoned, Segment, Upload
from strongroom_host.broker.core.runs import run_content, sessions
from strongroom_host.broker.data import dataset_uploads, files, key_releases, listings
from strongroom_proto import limits
from strongroom_proto.v1 import dataset_pb2, lifecycle_pb2, review_pb2, run_pb2, session_pb2
from tests.core.test_history import last, replay
from tests.core.test_sealed import People
from tests.core.world import AGENT
from tests.site import fails


def segments(*paths):
    return [Segment(path, "0" * 64, 9, 4, bytes(64)) for path in paths]


class Ledger(People):
    """It keeps the segments that commit, as a store would. Version 1 has the file "a"."""

    def __init__(self):
        self.rows = []
        self.opener = SimpleNamespace(segments=self._segments)
        super().__init__(sealed=False)
        self.grant("ann", outputs=True)

    def commit(self, tx):
        super().commit(tx)
        self.wait(seconds=1)
        for effect in tx.effects:
            if isinstance(effect, effects.KeptSegments):
                self.rows += [(effect.dataset_id, each) for each in effect.segments]

    def _segments(self, _, dataset_id, first, last):
        return [row for own, row in self.rows if own == dataset_id and first <= row.version <= last]

    def add(self, *paths, append=False, replace=()):
        def work(tx):
            extended = datasets.current(tx, datasets.named(tx, "ledger")) if append else None
            header = Header(
                dataset="ledger", append_to=extended and extended.number, replace=replace
            )
            earlier = extended and listings.Listings().of(tx, self.opener, extended)
            prepared = dataset_versions.prepare(header, segments(*paths), extended, earlier)
            return dataset_versions.commit(tx, header, prepared, None)

        return self.do("owner", work)

    def append(self, *paths, replace=()):
        return self.add(*paths, append=True, replace=replace)

    def read(self, reference="ledger"):
        """Each segment as PATH@VERSION, or the code of the refusal."""

        def work(tx):
            version = datasets.exact(tx, datasets.resolve(tx, reference))
            found = files.of_version(tx, self.opener, version)
            assert (version.size, version.file_count) == (
                4 * len(found),
                len({each.path for each in found}),
            )
            return " ".join(f"{each.path}@{each.version}" for each in found)

        return self.outcome("ann", work)

    def outcome(self, who, work, *arguments):
        try:
            return self.do(who, work, *arguments)
        except StrongroomError as error:
            return error.code.name

    def withdraw(self, reference, who="owner", **options):
        request = lifecycle_pb2.WithdrawDatasetVersionRequest(dataset=reference, **options)
        return self.do(who, withdrawal.withdraw_version, request)[0]

    def result(self, run_id):
        request = run_pb2.ReadRunRequest(id=run_id, part=run_pb2.RUN_PART_RESULT)
        return self.outcome("ann", lambda tx: run_content.permit(tx, request, False) and "OK")

    def target(self, name):
        self.do("owner", datasets.create_dataset, dataset_pb2.CreateDatasetRequest(name=name))
        self.grant("ann", name, write=True, outputs=True)

    def usable(self, reference):
        return self.outcome("ann", datasets.resolve, reference) != "WITHDRAWN"

    def retain(self, name):
        request = lifecycle_pb2.SetRetentionRequest(dataset=name, keep_until={"seconds": 2**33})
        self.do("owner", retention.set_retention, request)


@pytest.fixture
def core():
    yield (core := Ledger())
    replay(core.entries)


@pytest.mark.parametrize(
    ("named", "uploaded", "left"),
    [
        ("d=1", "d=1/x", "d=1.csv@2 d=1/x@4 d=10/x@2"),
        ("d=1/", "d=1/new", "d=1.csv@2 d=1/new@4 d=10/x@2"),
        ("d=1/x", "d=1/x", "d=1.csv@2 d=1/x@4 d=1/y@2 d=10/x@2"),
        ("d=1", "d=1", "d=1@4 d=1.csv@2 d=10/x@2"),
        ("d=1*", "d=1-all", "d=1-all@4"),
        ("d=2", "d=2/x", "d=1.csv@2 d=1/x@2 d=1/x@3 d=1/y@2 d=10/x@2 d=2/x@4"),
    ],
)
def test_append_replaces_just_what_it_names_and_older_versions_stay(core, named, uploaded, left):
    core.add("d=1/x", "d=1/y", "d=1.csv", "d=10/x")
    core.append("d=1/x")
    before = core.read()
    core.append(uploaded, replace=[named])
    assert (core.read(), core.read("ledger@3")) == (left, before)
    core.append("z")
    assert core.read() == f"{left} z@5"


def test_replacing_what_the_upload_does_not_restate_is_refused(core):
    with fails("INVALID_ARGUMENT", "no file at 'a'"):
        core.append("b", replace=["a"])


def test_replaced_file_cannot_be_put_back_by_changing_the_record(core):
    core.append("a", replace=["a"])
    version = core.do("ann", lambda tx: datasets.named(tx, "ledger").latest)
    with fails("DATA_CORRUPT"):
        core.do("ann", files.of_version, core.opener, version.replace(replaced=()))


def test_limits_count_what_is_left_and_bound_what_was_replaced(core, monkeypatch):
    for limit in ("MAX_FILES", "MAX_SEGMENTS", "MAX_REPLACED"):
        monkeypatch.setattr(limits, limit, 2)
    core.append("b")
    with fails("TOO_LARGE", "files and appends"):
        core.append("c")
    with fails("TOO_LARGE", "segments"):
        core.append("b", "b", replace=["b"])
    core.append("a", "b", replace=["*"])
    with fails("TOO_LARGE", "have replaced more"):
        core.append("a", replace=["a"])


def test_serial_step_writes_no_row_for_each_file_of_a_large_upload(core, monkeypatch):
    monkeypatch.setattr(dataset_versions, "_MOST_LOGGED", 1000)
    header = Header(dataset="ledger", resumable={"attempt": "first"})
    dataset_id = core.do("owner", resumable_uploads.take_over, header, None, None)
    paths = [f"{number:04}" for number in range(1001)]
    core.do("owner", resumable_uploads.record, dataset_id, "first", segments(*paths), None)
    (upload,) = core.authority.every(Upload)
    held = core.do("owner", files.waiting, core.opener, upload)

    def rows_written(work, *arguments):
        _, tx = core.decide("owner", work, *arguments)
        assert not any(isinstance(each, effects.DiscardedSegments) for each in tx.effects)
        return tx, sum(
            len(each.segments)
            for each in tx.effects
            if isinstance(each, effects.KeptSegments | effects.DiscardedParts)
        )

    again = Header(
        dataset="ledger",
        resumable={"attempt": "next", "continues": "first", "keep": range(2, 1002)},
    )
    kept = resumable_uploads.kept_of(upload, held, again)
    assert rows_written(resumable_uploads.take_over, again, kept, None)[1] == 1
    assert rows_written(resumable_uploads.end, upload)[0].count(Abandoned) == 1
    finishing = (
        resumable_uploads.finish,
        upload,
        header,
        dataset_versions.prepare(header, held),
        None,
    )
    tx, written = rows_written(*finishing)

    core.do("owner", resumable_uploads.record, dataset_id, "first", segments("late"), None)
    with fails("CONFLICT"):
        core.do("owner", *finishing)
    _, resumed = core.decide("owner", resumable_uploads.take_over, again, kept, None)
    assert effects.DiscardedSegments(dataset_id, upload.waiting, 1002, 1002) in resumed.effects
    del core.rows[-1]

    core.commit(tx)
    assert (written, core.read()) == (0, " ".join(f"{path}@2" for path in paths))
    assert (core.entries[-1]["blobs"], core.entries[-1]["blob_count"]) == ([], 1001)
    core.do("owner", resumable_uploads.end, *core.authority.every(Upload))
    assert not core.authority.count(Abandoned)


def test_inputs_that_no_enclave_could_be_sent_are_refused_together(core, monkeypatch):
    monkeypatch.setattr(files, "MAX_DESCRIBED", 200)
    which = core.do("ann", datasets.resolve, "ledger")
    assert len(core.do("ann", files.of_inputs, core.opener, {"one": which}).segments) == 1
    with fails("TOO_LARGE", "all that an enclave can be sent"):
        core.do("ann", files.of_inputs, core.opener, {"one": which, "two": which})


def test_keys_that_do_not_fit_one_message_come_in_several():
    sealed = Sealed(b"a" * limits.MAX_RESPONSE + b"end", bytes(32), bytes(64))
    replies = [*key_releases.in_replies(sealed)]
    assert max(reply.ByteSize() for reply in replies) <= limits.MAX_RESPONSE
    assert key_release.keys_in(iter(replies)) == sealed


def test_resuming_deletes_a_few_segments_at_a_time_and_is_whole_after_each(core, monkeypatch):
    monkeypatch.setattr(resumable_uploads, "_DROPPED_AT_ONCE", 2)
    header = Header(dataset="ledger", resumable={"attempt": "first"})
    dataset_id = core.do("owner", resumable_uploads.take_over, header, None, None)
    core.do("owner", resumable_uploads.record, dataset_id, "first", segments(*"abcdefg"), None)
    again = {"attempt": "next", "continues": "first", "keep": [2, 7]}
    header, left = Header(dataset="ledger", size_bytes=1000, resumable=again), []
    rival = core.do("owner", dataset_uploads.steps_to_take_over, core.opener, header)
    for step in core.do("owner", dataset_uploads.steps_to_take_over, core.opener, header):
        core.do("owner", resumable_uploads.take_over, *step, None)
        core.rows = [row for row in core.rows if row[1] not in step[1].dropped]
        (upload,) = core.authority.every(Upload)
        held = core.do("owner", files.waiting, core.opener, upload)
        left.append("".join(segment.path for segment in held))
    assert left == ["bdefg", "bfg", "bg"]
    assert (upload.attempt, upload.reserved) == ("next", upload.held + 1000)
    with fails("CONFLICT"):
        core.do("owner", resumable_uploads.take_over, *next(rival), None)


def test_reply_about_an_unfinished_upload_stops_at_what_fits(core, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE", limits.PIECE + 200)
    header = Header(dataset="ledger", resumable={"attempt": "first"})
    dataset_id = core.do("owner", resumable_uploads.take_over, header, None, None)
    core.do("owner", resumable_uploads.record, dataset_id, "first", segments(*"abc"), None)
    request = dataset_pb2.GetUploadRequest(dataset="ledger")
    told = core.do("owner", dataset_uploads.get_upload, core.opener, request)
    assert [segment.path for segment in told.segments] == ["a", "b"]


@pytest.mark.parametrize(
    ("header", "kept", "most"),
    [(Header(), 0, 100_000), (Header(resumable={}), 0, 100_000), (Header(resumable={}), 99_999, 1)],
)
def test_first_file_past_the_limit_is_refused_as_it_begins(header, kept, most):
    begun = dataset_uploads.Begun(header, None, None, None, None, kept)
    begun.check_files(paths := {*map(str, range(most))})
    with fails("TOO_LARGE"):
        begun.check_files(paths | {"more"})


def test_bare_name_falls_back_and_no_number_is_used_again(core):
    core.add("bad")
    assert core.withdraw("ledger@2", dry_run=True).latest == 1
    assert core.read() == "bad@2"
    assert core.withdraw("ledger@2").latest == 1
    assert (core.read(), core.run("ann", "ledger@2"), core.run("ann")) == ("a@1", "WITHDRAWN", "OK")
    assert core.append("b").dataset.latest.number == 3
    assert (core.read(), core.entries[-1]["after"]) == ("a@1 b@3", 1)
    assert core.withdraw("ledger@1", with_appends=True).latest == 0
    assert core.read() == "WITHDRAWN"
    core.add("c")
    assert core.read() == "c@4"


def test_appends_that_hold_its_files_go_too_but_only_when_asked(core):
    core.append("bad/1", "bad/2")
    core.append("good")
    core.append("bad/1", replace=["bad/1"])
    core.append("bad/2", replace=["bad/2"])
    with fails("CONFLICT", "up to ledger@4 hold files of version 2"):
        core.withdraw("ledger@2")
    done = core.withdraw("ledger@2", with_appends=True)
    assert (done.first, done.last, done.latest) == (2, 4, 5)
    assert [core.usable(f"ledger@{n}") for n in range(1, 6)] == [True, False, False, False, True]
    assert core.read() == "a@1 bad/1@4 bad/2@5 good@3"
    assert core.withdraw("ledger@3", with_appends=True).latest == 1


def test_withdrawing_needs_an_owner_a_number_and_no_retention(core):
    with fails("ACCESS_REFUSED", "belongs to"):
        core.withdraw("ledger@1", "ann")
    with fails("INVALID_ARGUMENT", "which version"):
        core.withdraw("ledger")
    with fails("NOT_FOUND"):
        core.withdraw("ledger@2")
    core.retain("ledger")
    with fails("ACCESS_REFUSED", "must be kept until"):
        core.withdraw("ledger@1")


def test_withdrawing_waits_for_other_owners_after_a_restore_and_is_shown_to_them(core):
    core.add("b")
    core.withdraw("ledger@2")
    core.share_with_the_admin(quorum=1)
    core.do("broker", reconfirmation.after_a_restore, core.now)
    with fails("UNCONFIRMED"):
        core.withdraw("ledger@1")
    hold = core.do("owner", lambda tx: reconfirmation.show(tx, datasets.named(tx, "ledger").id))
    assert "withdrawn: version 2" in hold.facts


def test_runs_sessions_and_recoveries_of_it_stop_and_others_go_on(core):
    core.add("bad")
    waiting, running, other = (core.plan("ann", f"ledger@{number}") for number in (2, 2, 1))
    for plan in (running, other):
        core.release("ann", plan)
    request = session_pb2.OpenSessionRequest(agent=AGENT, inputs={"data": "ledger"})
    session, which = (
        core.do("ann", sessions.plan, request),
        core.do("ann", datasets.resolve, "ledger"),
    )
    assert {*core.withdraw("ledger@2", keep_derived=True).stopped_runs} == {waiting.id, running.id}
    endings = [core.ending(plan.id) for plan in (waiting, running, other)]
    assert endings == ["WITHDRAWN", "WITHDRAWN", "UNFINISHED"]
    assert core.outcome("ann", sessions.require_permitted, session) == "WITHDRAWN"
    assert core.outcome("owner", recovery.require_entitled, which) == "WITHDRAWN"


def test_what_was_made_from_it_is_closed_unless_kept(core):
    core.target("copy")
    core.target("further")
    core.run("ann", outputs=["copy"])
    good = core.last
    core.add("bad")
    core.run("ann", outputs=["copy"])
    bad = core.last
    core.run("ann", "copy", outputs=["further"])
    indirect, running = core.last, core.plan("ann", "copy")

    def fates():
        usable = map(core.usable, ("copy@1", "copy@2", "copy", "further"))
        return [*usable, *(core.result(run) == "OK" for run in (good, bad, indirect))]

    assert not core.withdraw("ledger@2", keep_derived=True).stopped_runs
    assert all(fates())
    assert core.withdraw("ledger@2").stopped_runs == [running.id]
    assert fates() == [True, False, False, False, True, False, False]
    logged = len(core.entries)
    core.withdraw("ledger@2")
    assert len(core.entries) == logged
    core.retain("ledger")
    core.withdraw("ledger@2", keep_derived=True)
    assert all(fates())
    with fails("ACCESS_REFUSED", "must be kept until"):
        core.withdraw("ledger@2")


def test_memory_is_closed_from_the_bad_version_on_and_can_be_rolled_back(core):
    core.target("memory")
    remember = partial(core.run, "ann", "ledger", "memory", outputs=["memory"])
    for path in ("good", "good", "bad"):
        core.add(path)
        assert remember() == "OK"
    core.withdraw("ledger@4")
    assert (core.usable("memory@2"), remember()) == (True, "WITHDRAWN")
    core.withdraw("memory@3")
    assert [remember(), remember(), core.result(core.last)] == ["OK"] * 3
    assert core.do("ann", datasets.resolve, "memory").version == 5


def test_result_that_another_datasets_retention_covers_stays_readable(core):
    core.add_dataset("retained")
    core.grant("ann", "retained")
    core.retain("retained")
    core.run("ann", "ledger", "retained")
    core.withdraw("ledger@1")
    assert core.result(core.last) == "OK"


def test_quorum_must_sign_for_every_version_that_goes(core):
    core.add("bad")
    core.share_with_the_admin(quorum=2)
    running, proposal = core.plan("ann"), core.withdraw("ledger@2").proposal
    stale = core.append("more").proposal
    assert not core.sign("owner", proposal)
    assert core.read() == "bad@2"
    assert core.sign("admin", proposal)
    assert (core.read(), core.ending(running.id)) == ("a@1", "WITHDRAWN")
    shown = core.do("owner", quorum.get_proposal, review_pb2.GetProposalRequest(id=stale))
    assert "ledger@2 was withdrawn" in shown.proposal.problem

    entries = copy.deepcopy(core.entries)
    entries.remove(last(entries, "proposal.signed"))
    with pytest.raises(Contradiction, match="withdraws a version without"):
        replay(entries)


@pytest.mark.parametrize(
    ("said", "who", "before"),
    [("no owner", "ann", "run.created"), ("was withdrawn", "owner", "run.released")],
)
def test_replay_finds_a_false_withdrawal_and_a_release_after_one(core, said, who, before):
    core.run("ann")
    core.withdraw("ledger@1")
    *entries, withdrawn = copy.deepcopy(core.entries)
    entries.insert(entries.index(last(entries, before)), withdrawn | {"actor": core.actors[who].id})
    with pytest.raises(Contradiction, match=said):
        replay(entries)
