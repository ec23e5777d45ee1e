"""Frames, ciphertext, revocation and the log, once the handshake is done."""

import pytest

from strongroom_proto.v1 import identity_pb2, policy_pb2
from strongroom_proto.v1.worker_pb2 import Frame
from strongroom_wire import statement
from strongroom_wire.age.payload import SEALED_CHUNK
from strongroom_wire.channel import Message
from strongroom_wire.frames import MAX_BODY, Kind
from tests.meddler import DATA, READ, Meddler, assert_nothing_released, at, before, body, flip
from tests.site import eventually, fails

READ_FORGIVINGLY = """
    try:
        return len(ctx.open('data', 'rb').read())
    except BaseException:
        return 'swallowed'
"""
LINK = "import sys; link = sys._getframe(3).f_locals['link']"  # as a hostile agent could


def swap_with_next(frames):
    frames = iter(frames)
    for frame in frames:
        if frame.kind == Kind.PART:
            yield next(frames)
        yield frame


FRAME_FAULTS = {
    "reordered": swap_with_next,
    "repeated": at(Kind.PART, lambda frame: [frame, frame]),
    "dropped": at(Kind.PART, lambda frame: []),
    "cut": at(Kind.PART, body(lambda it: it[:-1])),
    "changed": at(Kind.PART, body(flip)),
    "ended early": at(Kind.PART, lambda frame: [Frame(kind=Kind.OUTCOME, body=frame.body)]),
}


@pytest.mark.parametrize("fault", FRAME_FAULTS)
@pytest.mark.parametrize("direction", ["up", "down"])
def test_tampered_frames_end_the_run(site, meddler, data, direction, fault):
    two_frames_each_way = "return bytes(1 << 20) #".ljust((1 << 20) - 20)
    with meddler.working(**{direction: FRAME_FAULTS[fault]}), fails("CHANNEL_BROKEN") as caught:
        site.run(two_frames_each_way, data)
    with fails("NOT_FOUND"):
        site.read(caught.value.run_id, "result")


def test_oversized_frame_is_refused(site, meddler, data):
    huge = at(Kind.EVIDENCE, body(lambda it: it.ljust(MAX_BODY + 1)))
    with meddler.working(up=huge), fails("CHANNEL_BROKEN", "larger than"):
        site.run(READ, data)


@pytest.mark.parametrize(
    "edit",
    [
        flip,
        lambda it: it[:-1],
        lambda it: it[:-SEALED_CHUNK],
        lambda it: b"",
        lambda it: it[SEALED_CHUNK:][:SEALED_CHUNK] + it[:SEALED_CHUNK] + it[2 * SEALED_CHUNK :],
    ],
    ids=["changed", "cut", "a chunk short", "empty", "reordered"],
)
def test_tampered_ciphertext_ends_the_run_even_if_the_agent_would_go_on(site, meddler, data, edit):
    with meddler.working(down=at(Kind.CHUNKS, body(edit))), fails("DATA_CORRUPT"):
        site.run(READ_FORGIVINGLY, data)


def test_ciphertext_of_another_file_is_refused(site, meddler, data):
    with meddler.working():
        site.run(READ, site.granted(DATA))
    other = next(frame for frame in meddler.received if frame.kind == Kind.CHUNKS)
    with meddler.working(down=at(Kind.CHUNKS, lambda _: [other])), fails("DATA_CORRUPT"):
        site.run(READ_FORGIVINGLY, data)


@pytest.mark.parametrize(
    "asked", ["1, 0, 1", "-1, 0, 1", "0, -1, 1", "0, 7, 1", "0, 0, 17", "0, 0, -1"]
)
def test_enclave_gets_no_ciphertext_but_its_own(site, meddler, data, asked):
    with meddler.working(), fails("CHANNEL_BROKEN", "not given"):
        site.run(f"{LINK}; link.ask_for_chunks({asked})()", data)
    assert Kind.CHUNKS not in [frame.kind for frame in meddler.received]


@pytest.mark.parametrize("signature", ["{}", "{'signature': signed}"])
def test_result_without_its_statement_is_refused(site, meddler, data, signature):
    release = Message(
        {"run_id": "other", "inputs": {}, "salts": dict.fromkeys(statement.COMMITTED, "00")}, b"{}"
    )
    code = f"""
        from strongroom_wire.channel import Message
        {LINK}
        signed = link.sign({release!r}, 'json', b'1', [])
        link.finish({{'status': 'json', **{signature}}}, b'1')
    """
    with meddler.working(), fails("CHANNEL_BROKEN", "statement"):
        site.run(code, data)


@pytest.mark.parametrize(
    ("code", "reason", "said"),
    [
        ("results.encode = lambda _: ('json', b'{')", "RESULT_INVALID", ""),
        ("results.encode = lambda _: ('json', b'NaN')", "RESULT_INVALID", ""),
        (
            "results.encode = lambda _: ('json', '\"\\xe9\"'.encode('latin-1'))",
            "RESULT_INVALID",
            "",
        ),
        ("results.encode = lambda _: ('my own words', b'')", "CHANNEL_BROKEN", "malformed"),
        (
            "results.encode = lambda _: ('bytes', bytes((16 << 20) + 1))",
            "CHANNEL_BROKEN",
            "malformed",
        ),
        ("results.encode = lambda _: ('bytes', bytes(18 << 20))", "CHANNEL_BROKEN", "larger than"),
    ],
    ids=range(6),
)
def test_broker_does_not_rely_on_the_runtimes_checks(site, meddler, data, code, reason, said):
    with meddler.working(), fails(reason, said or None):
        site.run(f"from strongroom_enclave import results\n{code}", data)


def test_enclave_of_another_protocol_version_is_refused(site, meddler, data):
    other = at(Kind.HELLO, body(lambda _: b"strongroom/0"))
    with meddler.working(up=other), fails("CHANNEL_BROKEN", "another version"):
        site.run(READ, data)


def revoke_grant(site, data):
    with site.connect() as broker:
        request = policy_pb2.RevokeGrantsRequest(dataset=data, agent=site.scripted().name)
        broker.policies.RevokeGrants(request)


def revoke_identity(site, name):
    with site.connect() as broker:
        broker.identities.RevokeIdentity(identity_pb2.RevokeIdentityRequest(name=name))


def test_grant_revoked_during_launch_releases_nothing(site, meddler, own_data):
    revoke = before(Kind.EVIDENCE, lambda: revoke_grant(site, own_data))
    with meddler.working(up=revoke), fails("POLICY_REFUSED") as caught:
        site.run(READ, own_data)
    assert_nothing_released(site, meddler, caught)


@pytest.mark.parametrize("said", ["refuses to run", "refuses the result"])
def test_grant_revoked_during_the_run_withholds_the_result(site, meddler, own_data, said):
    def narrow():
        if "result" not in said:
            return revoke_grant(site, own_data)
        return site.set_policy(own_data, 'permit (principal, action == Action::"run", resource);')

    with meddler.working(up=before(Kind.OUTCOME, narrow)), fails("POLICY_REFUSED", said) as caught:
        site.run(READ, own_data)
    site.grant(own_data, site.scripted())
    with fails("NOT_FOUND"):
        site.read(caught.value.run_id, "result")


@pytest.mark.parametrize("moment", [Kind.EVIDENCE, Kind.OUTCOME])
def test_revoked_caller_gets_nothing(site, meddler, moment):
    caller = site.identity("caller").name
    data = site.granted(caller=caller)
    revoke = before(moment, lambda: revoke_identity(site, caller))
    with meddler.working(up=revoke), fails("UNAUTHENTICATED") as caught:
        site.run(READ, data, profile=caller)
    released = "run.released" in [it["kind"] for it in site.log(caught.value.run_id)]
    assert released == (moment == Kind.OUTCOME)


@pytest.mark.parametrize(
    "moment", [(Kind.EVIDENCE, 1), (Kind.MESSAGE, 3)], ids=["launch", "first read"]
)
def test_revoked_worker_is_dismissed_and_gets_nothing_more(site, data, moment):
    meddler = Meddler(site)
    revoke = before(moment[0], lambda: revoke_identity(site, meddler.name), moment[1])
    with meddler.working(up=revoke):
        with fails("UNAUTHENTICATED"):
            site.run(READ, data)
        eventually(lambda: not site.workers())
    assert Kind.CHUNKS not in [frame.kind for frame in meddler.received]


@pytest.mark.parametrize("entry", ["enclave.attested", "run.released", "run.succeeded"])
def test_nothing_leaves_unless_its_log_entry_is_written(site, meddler, data, entry):
    site.sql(
        f"CREATE TRIGGER full BEFORE INSERT ON log WHEN NEW.kind = '{entry}' "
        "BEGIN SELECT RAISE(ABORT, 'disk full'); END"
    )
    try:
        with meddler.working(), fails("STORAGE_FAILED") as caught:
            site.run(READ, data)
    finally:
        site.sql("DROP TRIGGER full")
    if entry != "run.succeeded":
        assert_nothing_released(site, meddler, caught)
    with fails("NOT_FOUND"):
        site.read(caught.value.run_id, "result")
