import gzip
import json
import tracemalloc

import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from strongroom import Code, StrongroomError
from strongroom_host.broker.api.connect import errors, messages
from strongroom_proto.limits import MAX_REQUEST
from strongroom_proto.v1.identity_pb2 import CreateIdentityRequest
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest
from strongroom_proto.v1.run_pb2 import RunAgentRequest
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.site import LONG_AGO, fails

RUN, GRANT, SECRET = RunAgentRequest, CreateGrantRequest, CreateSecretRequest


def read(kind, text, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return messages.decode(data, kind.DESCRIPTOR, **{"is_json": True} | options)


@pytest.mark.parametrize(
    "message",
    [
        RUN(spec={"agent": "é", "inputs": {"a": "b"}, "task_json": "{}"}, proofs={}),
        GRANT(expire_time=LONG_AGO, max_runs=0, failures=False, budgets={"a": 2**62 + 1}),
        CreateIdentityRequest(roles=["ROLE_OWNER", "ROLE_CALLER"]),
        SECRET(value=bytes(range(256))),
    ],
)
def test_every_spelling_of_a_message_reads_the_same(message):
    options = {"preserving_proto_field_name": True, "use_integers_for_enums": True}
    usual, other = messages.encode(message, True), json_format.MessageToJson(message, **options)
    from_windows = (other.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16"))
    for text in (usual, other, *from_windows):
        assert read(type(message), text) == message
    assert read(type(message), gzip.compress(usual), is_gzip=True) == message
    assert read(type(message), messages.encode(message, False), is_json=False) == message


def test_null_is_unset_and_base64_may_be_unpadded_or_wrapped():
    assert read(RUN, '{"spec": null}') == RUN()
    for text in ("+/8=", "-_8", "+/\\n8=\\n"):
        assert read(SECRET, f'{{"value": "{text}"}}').value == b"\xfb\xff"


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        (RUN, "", "line 1, column 1"),
        (RUN, '{"spec":\n hunter2}', "line 2, column 2"),
        (RUN, b'{"spec": "hunter2\xff"}', "JSON in UTF-8"),
        pytest.param(RUN, "[" * 100_000, "cannot be read", id="deep"),
        (RUN, "[]", "RunAgentRequest must be an object"),
        (RUN, '{"spec": ""}', "spec must be an object"),
        (RUN, '{"spec": {"taskJson": {"pin": "hunter2"}}}', "spec.taskJson must be a string"),
        (RUN, '{"spec": {"agent": "hunter2\\ud800"}}', "spec.agent must be a string"),
        (RUN, '{"spec": {"inputs": ["hunter2"]}}', "inputs must be an object"),
        (RUN, '{"spec": {"inputs": {"hunter2": 1}}}', "Each value in RunAgentRequest.spec.inputs"),
        (RUN, '{"spec": {"hunter2": 1}}', "spec has a field that"),
        (RUN, '{"spec": {"inputs": {"hunter2": "a", "hunter2": "b"}}}', "same key twice"),
        (GRANT, '{"maxRuns": 1, "max_runs": 9}', "max_runs twice"),
        (GRANT, '{"maxRuns": "hunter2"}', "whole number"),
        (GRANT, '{"maxRuns": 4294967297}', "whole number"),
        (GRANT, '{"maxRuns": 1e999}', "whole number"),
        (GRANT, '{"write": "false"}', "true or false"),
        (GRANT, '{"expireTime": "hunter2"}', "a time like"),
        (GRANT, '{"machines": "hunter2"}', "must be an array"),
        (SECRET, '{"value": "hunter2!!!!x"}', "base64"),
        (SECRET, '{"value": 5}', "base64"),
        (CreateIdentityRequest, '{"roles": ["hunter2"]}', "one of ROLE_"),
        (CreateIdentityRequest, '{"roles": [true]}', "one of ROLE_"),
        (CreateIdentityRequest, '{"roles": [1.5]}', "one of ROLE_"),
        (UploadPart, '{"file": "hunter2", "commit": true}', "part twice"),
    ],
)
def test_bad_json_is_placed_and_never_repeated(kind, text, said):
    with pytest.raises(StrongroomError, match=said) as caught:
        read(kind, text)
    assert errors.http_status_of(caught.value) == 400
    assert "hunter2" not in json.dumps(errors.describe(caught.value))


NAMES = st.sampled_from([field.json_name for field in GRANT.DESCRIPTOR.fields] + ["productId"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_what_is_taken_is_what_protobuf_reads_and_nothing_crashes(document):
    try:
        taken = read(GRANT, json.dumps(document))
    except StrongroomError:
        return
    assert taken == json_format.ParseDict(document, GRANT())


def test_message_has_the_limit_of_grpc():
    def of_size(size):
        return messages.encode(UploadPart(data=bytes(size - 5)), True)

    assert len(fitting := of_size(MAX_REQUEST)) < messages.MAX_BODY
    assert read(UploadPart, fitting).ByteSize() == MAX_REQUEST
    with fails("TOO_LARGE"):
        read(UploadPart, of_size(MAX_REQUEST + 1))


def test_gzip_is_stopped_at_the_limit():
    bomb = gzip.compress(b"{}" + b" " * (messages.MAX_BODY * 8), 1)
    tracemalloc.start()
    try:
        with fails("TOO_LARGE"):
            read(RUN, bomb, is_gzip=True)
        assert tracemalloc.get_traced_memory()[1] < messages.MAX_BODY * 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "data", [b"{}", gzip.compress(b"{}", mtime=0)[:-1], gzip.compress(b"{}", mtime=0) * 2]
)
def test_damaged_gzip_is_refused(data):
    with fails("INVALID_ARGUMENT", "gzip"):
        read(RUN, data, is_gzip=True)


def test_every_error_has_one_of_connects_codes():
    found = {code.name: errors.http_status_of(StrongroomError(code, "")) for code in Code}
    some = {"CANCELLED": 499, "UNAUTHENTICATED": 401, "BUSY": 429, "STEWARDS_MISSING": 503}
    assert found.items() >= some.items()
