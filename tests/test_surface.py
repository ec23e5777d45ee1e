"""What programs may rely on from one release to the next. These lists only ever grow."""

import dataclasses
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import strongroom
from strongroom import (
    AsyncClient,
    AsyncPool,
    AsyncSession,
    AsyncStream,
    Client,
    Pool,
    Revealed,
    Run,
    Session,
    Stream,
    StrongroomError,
    verify,
)
from strongroom_enclave import Context, sandbox
from strongroom_enclave.sandbox import Sandbox
from strongroom_enclave.testing import FakeContext, as_result
from strongroom_proto.errors import Code
from strongroom_proto.v1 import session_pb2

TOP = Path(__file__).parent.parent
PUBLIC = {
    "strongroom": [
        "AddedDataset",
        *("AgentVersion", "AsyncClient", "AsyncPool", "AsyncRelease", "AsyncSession"),
        *("AsyncStream", "Client", "Code", "Dataset", "Grant", "GrantRequest", "GrantTerms"),
        *("JobGrants", "Outcome", "Pool", "Release", "Revealed", "Run", "RunRecord"),
        *("Session", "Stream", "StrongroomError", "Verification", "verify"),
    ],
    "strongroom_cli": [],
    "strongroom_tower": [],
    "strongroom_enclave": ["Context"],
    "strongroom_enclave.sandbox": ["Outcome", "Sandbox"],
    "strongroom_enclave.testing": ["FakeContext", "as_result"],
    "strongroom_attestation": [],
    "strongroom_host": [],
    "strongroom_manifests": [],
    "strongroom_proto": [],
    "strongroom_wire": [],
}
SIGNATURES = {
    Client: "(profile=None, *, home=None)",
    Client.run: (
        "(self, agent, *, inputs=None, outputs=None, task=None, timeout=None, "
        "expected_mrenclave=None, recipient=None, idempotency_key=None)"
    ),
    Client.session: "(self, agent, *, inputs=None, timeout=None, expected_mrenclave=None)",
    Client.add_dataset: (
        "(self, name, source=None, *, from_command=None, file_name=None, append=False, "
        "replace=(), pseudonymise=(), drop=(), pseudonym_key=None, recovery=(), key_type=None, "
        "retry=60)"
    ),
    Client.pool: "(self, agent, *, inputs=None, size=4, timeout=None, expected_mrenclave=None)",
    Client.map: (
        "(self, agent, tasks, *, inputs=None, out=None, parallel=4, isolate=False, timeout=None, "
        "expected_mrenclave=None, recipient=None)"
    ),
    Client.download: "(self, dataset, path)",
    Client.withdraw: "(self, version, *, with_appends=False, keep_derived=False)",
    Client.reveal: "(self, run)",
    Client.receipt: "(self, receipt_id)",
    Client.release: "(self, resource, *, broker_key=None, quote=None, timeout=None)",
    Client.add_agent: "(self, folder, *, base='')",
    Client.grant: "(self, dataset='', agent='', **terms)",
    Client.revoke: "(self, dataset='', agent='', *, to='', grant='')",
    Client.grant_job: "(self, inputs, agent, *, output=(), ancestor=(), download=(), **terms)",
    Client.request_grant: "(self, inputs, agent, *, output=(), ancestor=(), download=(), **terms)",
    Client.revoke_job: "(self, inputs, agent='', *, output=(), ancestor=(), download=(), to='')",
    Client.list_datasets: "(self, *, destroyed=False)",
    Client.list_agents: "(self, name='', *, package='')",
    Client.list_grants: "(self, dataset='')",
    Client.list_runs: (
        "(self, *, agent='', state='', dataset='', caller='', since='', until='', limit=100)"
    ),
    verify: (
        "(receipt, trust, *, disclosure=None, result=None, output=None, linked=(), image=None, "
        "collateral=None, checkpoints=(), log=None, require_hardware=False, require_sealed=False)"
    ),
    Session.call: (
        "(self, task=None, *, outputs=None, timeout=None, recipient=None, idempotency_key=None)"
    ),
    Revealed.apply: "(self, value)",
    Context.emit: "(self, value)",
    Context.files: "(self, name)",
    Context.open: "(self, name, mode='r', *, encoding=None, errors=None, newline=None)",
    Context.path: "(self, name)",
    Context.create: "(self, name, mode='w', *, encoding='utf-8', newline='')",
    Context.call_agent: "(self, agent, task=None, *, inputs=None)",
    Context.sandbox: "(self, *, files=None, tools=None, seconds=20, memory=None)",
    Sandbox.run: "(self, code, variables=None)",
    Sandbox.read: "(self, name)",
    FakeContext: "(task=None, inputs=None, now=None, tools=None, outputs=(), agents=None)",
    FakeContext.written: "(self, name)",
    as_result: "(value)",
}
SIGNATURES |= {Client.stream: SIGNATURES[Client.run], Session.stream: SIGNATURES[Session.call]}
SIGNATURES |= {Pool.call: SIGNATURES[Session.call], AsyncClient: SIGNATURES[Client]}
SIGNATURES |= dict.fromkeys([Stream.wait, Sandbox.files], "(self)")
SIGNATURES |= {kind.close: "(self)" for kind in (Client, Session, Pool, Stream, Sandbox)}
ASYNC_TWINS = {Client: AsyncClient, Session: AsyncSession, Pool: AsyncPool, Stream: AsyncStream}
FIELDS = {
    strongroom.AddedDataset: (
        "name id version proposal uploaded_files uploaded_bytes left_out warnings notices"
    ),
    strongroom.AgentVersion: (
        "reference name version mrenclave author base stale suspended simulation_only create_time "
        "notices"
    ),
    strongroom.AsyncRelease: "id version simulated secret pieces",
    strongroom.Dataset: (
        "id name owners quorum version file_count size_bytes create_time destroy_time"
    ),
    strongroom.Outcome: "line run_id result error simulated",
    strongroom.Release: "id version simulated secret pieces",
    strongroom.Revealed: "result values withheld receipt_id",
    strongroom.Run: "run_id result simulated agent mrenclave inputs outputs _fetch",
    strongroom.RunRecord: (
        "run_id state agent mrenclave caller inputs error simulated create_time end_time"
    ),
    strongroom.Verification: "id outcome agent mrenclave simulated sealed details",
    sandbox.Outcome: "stdout value error restarted",
}
# By exit code and gRPC status. The records of old runs hold these names too.
CODES = {
    (1, "ABORTED"): "INTERRUPTED CONFLICT",
    (1, "CANCELLED"): "CANCELLED",
    (1, "DATA_LOSS"): "CHANNEL_BROKEN DATA_CORRUPT",
    (1, "DEADLINE_EXCEEDED"): "DEADLINE_EXCEEDED",
    (1, "FAILED_PRECONDITION"): """
        AGENT_IMPORT_FAILED RESULT_INVALID SESSION_ENDED COLLECTED UNSUPPORTED
    """,
    (1, "INTERNAL"): "INTERNAL",
    (1, "RESOURCE_EXHAUSTED"): """
        TIME_LIMIT MEMORY_LIMIT PROCESS_LIMIT DISK_LIMIT CALL_LIMIT QUOTA_EXCEEDED BUSY
    """,
    (1, "UNAVAILABLE"): """
        DESTINATION_FAILED NO_WORKER COLLATERAL_UNAVAILABLE CUSTODY_UNAVAILABLE BROKER_UNREACHABLE
        STORAGE_FAILED STEWARDS_MISSING
    """,
    (1, "UNKNOWN"): "AGENT_FAILED AGENT_CRASHED",
    (2, "ALREADY_EXISTS"): "ALREADY_EXISTS",
    (2, "FAILED_PRECONDITION"): "NOT_SET_UP",
    (2, "INVALID_ARGUMENT"): "INVALID_ARGUMENT TOO_LARGE WRONG_KEY",
    (2, "NOT_FOUND"): "NOT_FOUND",
    (3, "DATA_LOSS"): "PROOF_INVALID LOG_REWRITTEN IMAGE_CHANGED",
    (3, "FAILED_PRECONDITION"): "DESTROYED WITHDRAWN UNCONFIRMED MEASUREMENT_MISMATCH",
    (3, "PERMISSION_DENIED"): """
        ROLE_REFUSED ACCESS_REFUSED POLICY_REFUSED DESTINATION_REFUSED APPROVAL_REFUSED SUSPENDED
        ATTESTATION_REFUSED
    """,
    (3, "UNAUTHENTICATED"): "UNAUTHENTICATED",
}


def public(it):
    return {name for name in dir(it) if not name.startswith("_")}


def arguments_of(function):
    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


@pytest.mark.parametrize("name", PUBLIC)
def test_package_offers_exactly_what_it_promises(name):
    module = import_module(name)
    assert module.__all__ == PUBLIC[name]
    assert [getattr(module, it).__name__ for it in module.__all__] == PUBLIC[name]


def test_caller_is_given_exactly_what_is_promised():
    methods = "close run stream session download receipt release reveal add_dataset withdraw"
    methods += " pool map add_agent grant revoke list_datasets list_agents list_grants list_runs"
    methods += " grant_job request_grant revoke_job"
    assert public(Client) == {*methods.split()} == public(AsyncClient)
    assert public(Session) == {"call", "stream", "close"}
    assert public(Pool) == {"call", "close"}
    assert public(Stream) == {"wait", "close"}
    assert (public(Run), public(Revealed)) == ({"receipt"}, {"apply"})
    assert (public(AsyncSession), public(AsyncPool)) == (public(Session), public(Pool))
    assert public(AsyncStream) == {"wait", "close", "run_id", "withheld"}
    own = public(StrongroomError(Code.BUSY, "")) - public(Exception)
    assert own == {"code", "message", "hint", "run_id", "details", "retry_after"}


def test_open_session_has_exactly_the_promised_attributes():
    session = Session(SimpleNamespace(_sessions=set()), session_pb2.Session())
    promised = {"id", "agent", "mrenclave", "inputs", "simulated", "expire_time"}
    assert public(session) - public(Session) == promised
    assert public(AsyncSession(session)) == public(session)


@pytest.mark.parametrize("kind", FIELDS, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
def test_records_keep_their_fields_in_order(kind):
    assert [field.name for field in dataclasses.fields(kind)] == FIELDS[kind].split()


@pytest.mark.parametrize(("plain", "twin"), ASYNC_TWINS.items())
def test_async_class_takes_the_same_arguments(plain, twin):
    not_awaited = {"map", "pool", "session", "stream"}  # these are for `async with` or `async for`
    for name in public(plain):
        assert arguments_of(method := getattr(twin, name)) == SIGNATURES[getattr(plain, name)]
        assert inspect.iscoroutinefunction(method) == (name not in not_awaited), name


def test_with_and_for_work_where_they_are_promised():
    for kind in (*ASYNC_TWINS, Sandbox):
        assert issubclass(kind, AbstractContextManager), kind
    for kind in ASYNC_TWINS.values():
        assert issubclass(kind, AbstractAsyncContextManager), kind
    assert issubclass(Stream, Iterator)
    assert issubclass(AsyncStream, AsyncIterator)


def test_agent_is_given_exactly_what_is_promised():
    context = FakeContext(tools={"lookup": len})
    methods = {"files", "open", "path", "create", "emit", "call_agent", "sandbox"}
    assert public(Context) == methods
    assert public(context) == methods | {"task", "now", "tools", "written", "emitted"}
    assert public(context.tools["lookup"]) == {"name", "description", "input_schema"}
    assert public(Sandbox) == {"run", "read", "files", "close"}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda it: it.__qualname__)
def test_arguments_keep_their_names_order_and_defaults(function):
    assert arguments_of(function) == SIGNATURES[function]


def test_every_method_has_its_arguments_pinned():
    for kind in (*ASYNC_TWINS, Revealed, Context, FakeContext, Sandbox):
        assert {getattr(kind, name) for name in public(kind)} <= SIGNATURES.keys()


def test_no_error_code_goes_or_changes_its_meaning():
    promised = {name: meaning for meaning, names in CODES.items() for name in names.split()}
    assert {code.name: (code.exit_code, code.status) for code in Code} == promised


def test_lint_refuses_an_api_that_has_lost_a_field(tmp_path):
    api = "proto/strongroom_proto/v1"
    shutil.copytree(TOP / api, tmp_path / api, ignore=shutil.ignore_patterns("*_pb2*"))
    (tmp_path / "scripts").mkdir()
    for name in ("buf.yaml", "proto/released.binpb", "scripts/generate-proto"):
        shutil.copy(TOP / name, tmp_path / name)
    runs = tmp_path / api / "run.proto"
    runs.write_text(runs.read_text().replace("  string recipient = 5;\n", ""))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for option in ("--check", "--release"):
        argv = [tmp_path / "scripts/generate-proto", option]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert done.returncode == 1
        assert 'field "5" with name "recipient" on message "RunSpec" was deleted' in done.stdout
