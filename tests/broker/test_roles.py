import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_der_private_key
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from strongroom._broker.connection import Connection
from strongroom_host.broker.api import server  # noqa: F401 - registers every message
from strongroom_host.broker.api.dispatch import route
from strongroom_proto import pem
from strongroom_proto.transport import Credentials, translate

PEOPLE = "admin owner author caller approver auditor"
EVERYONE = f"{PEOPLE} worker"
MAY_CALL = {
    "GetStatus": EVERYONE,
    "CreateIdentity": "admin",
    "AcceptInvitation": "invited",
    "RenewCertificate": EVERYONE,
    "ListIssuers": "guest",
    "SignIn": "guest",
    "RevokeIdentity": "admin",
    "ListIdentities": "admin owner auditor",
    "CreateAgentVersion": "author",
    "FindMissingFiles": "author",
    "SignAgentVersion": "author",
    "ListBases": "admin owner author approver auditor",
    "GetAgentVersion": PEOPLE,
    "ListAgentVersions": PEOPLE,
    "AddAgentAuthor": "author",
    "DeleteAgentVersion": "admin author",
    "DownloadImageFile": "owner author approver auditor",
    "CreateDataset": "owner",
    "GetDataset": PEOPLE,
    "ListDatasets": PEOPLE,
    "CreateDatasetVersion": "owner",
    "ListDatasetVersions": PEOPLE,
    "ListDatasetFiles": "owner",
    "GetUpload": "owner",
    "AbandonUpload": "owner",
    "GetStorageUsage": PEOPLE,
    "ListKeys": "admin auditor",
    "RotateKey": "admin",
    "RetireAuthorities": "admin",
    "GetAuthority": EVERYONE,
    "SetRetention": "owner",
    "DestroyDataset": "owner",
    "WithdrawDatasetVersion": "owner",
    "RecoverDataset": "owner",
    "CreateBackup": "admin",
    "UnlockRestore": "admin",
    "ListHolds": "admin owner",
    "Reconfirm": "admin owner",
    "GetCustody": "admin owner auditor",
    "RotateMasterKey": "admin",
    "RequestGrant": "author",
    "ListGrantRequests": "owner author auditor",
    "WithdrawGrantRequest": "author",
    "DeclineGrantRequest": "owner",
    "ProposeGrants": "owner",
    "GetOwners": "owner auditor",
    "ProposeOwners": "owner",
    "AdoptDataset": "owner",
    "MergeProposals": "owner",
    "ListProposals": "owner auditor",
    "GetProposal": "owner auditor",
    "SignProposal": "owner",
    "WithdrawProposal": "owner",
    "OpenSession": "caller",
    "CloseSession": "admin caller",
    "GetSession": "admin caller auditor",
    "ListSessions": "admin caller auditor",
    "SetPool": "admin",
    "ListPools": "admin owner author caller auditor",
    "ReadDataset": "owner caller auditor",
    "GetLineage": "admin owner auditor",
    "GetPolicy": "admin owner auditor",
    "SetPolicy": "admin owner",
    "CreateGrant": "admin owner",
    "PreviewGrant": "admin owner",
    "CreateException": "admin owner",
    "RevokeGrants": "admin owner",
    "VerifyQuote": PEOPLE,
    "ImportCollateral": "admin",
    "ListCollateral": "admin owner auditor",
    "CreateSecret": "admin owner",
    "DeleteSecret": "admin owner",
    "ListSecrets": "admin owner auditor",
    "CreateChallenge": "caller",
    "ReleaseKey": "caller",
    "CreateRule": "admin owner",
    "RebuildAgents": "admin author",
    "SuspendAgent": "admin author",
    "ResumeAgent": "admin author",
    "CreateDestination": "admin",
    "DeleteDestination": "admin",
    "ListDestinations": PEOPLE,
    "AllowDestination": "admin",
    "GetJwks": PEOPLE,
    "ListApprovals": "approver",
    "ReadApproval": "approver",
    "AnswerApproval": "approver",
    "CheckPolicy": "admin owner caller auditor",
    "RunAgent": "caller",
    "StreamRun": "caller",
    "GetTableRecipient": "owner",
    "Reveal": "caller",
    "CreateRun": "caller",
    "GetRun": "admin owner author caller auditor",
    "ListRuns": "admin owner author caller auditor",
    "WatchRun": "admin owner caller auditor",
    "CancelRun": "admin owner caller",
    "ReadRun": "owner author caller auditor",
    "GetCheckpoint": EVERYONE,
    "GetReceipt": "owner caller auditor",
    "ListLogEntries": "admin owner auditor",
    "CountLogEntries": "admin owner auditor",
    "ReadLog": "admin auditor",
    "Attach": "worker",
    "Relay": "worker",
    "FetchImageFile": "worker",
    "Check": EVERYONE,
    "Watch": PEOPLE,
    "ServerReflectionInfo": PEOPLE,
}
# An empty request would mean the operator's policy, which has rules of its own.
NAMES_A_DATASET = {
    "GetPolicy",
    "SetPolicy",
    "CreateGrant",
    "CreateException",
    "RevokeGrants",
    "CreateRule",
}


@pytest.fixture(scope="module")
def methods(site):
    """Every RPC that the running broker offers, by its own account."""
    with site.connect() as broker:
        stub = reflection_pb2_grpc.ServerReflectionStub(broker.channel)
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        (response,) = stub.ServerReflectionInfo(iter([request]))
    names = [it.name for it in response.list_services_response.service]
    names.append("grpc.reflection.v1alpha.ServerReflection")
    services = map(descriptor_pool.Default().FindServiceByName, names)
    return [it for service in services for it in service.methods if it.name != "List"]


def connect_as(site, role):
    if role != "invited":
        return site.connect(site.identity(role).name)
    it = site.invite("admin", "owner", "author", "caller")
    ca, own = map(x509.load_der_x509_certificate, (it.ca_certificate, it.certificate))
    key = pem.key_pem(load_der_private_key(it.private_key, None))
    return Connection(Credentials(it.address, pem.pem(ca), pem.pem(own), key))


def outcome(broker, method):
    request = b"\n\x01x" if method.name in NAMES_A_DATASET else b""
    if method.name == "PreviewGrant":
        request = b"\n\x03\n\x01x"  # the same, within its terms
    call = broker.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        next(call(iter([request]), timeout=30), None)
    except grpc.RpcError as error:
        return translate(error, "").code.name
    return "OK"


@pytest.mark.parametrize("role", [*EVERYONE.split(), "invited"])
def test_every_rpc_against_every_role(site, methods, role):
    with connect_as(site, role) as broker:
        outcomes = {method.name: outcome(broker, method) for method in methods}
    assert {name: it != "ROLE_REFUSED" for name, it in outcomes.items()} == {
        name: role in roles.split() for name, roles in MAY_CALL.items()
    }
    assert not {"INTERNAL", "UNAUTHENTICATED"} & set(outcomes.values())


def test_revoked_identity_is_refused_everywhere_even_on_an_open_connection(site, command, methods):
    name = site.identity(*PEOPLE.split()).name
    with site.connect(name) as broker:
        assert outcome(broker, next(it for it in methods if it.name == "GetStatus")) == "OK"
        command("identity", "revoke", name, site=site)
        assert {outcome(broker, method) for method in methods} == {"UNAUTHENTICATED"}


def test_refusal_by_role_is_logged(site, command):
    caller = site.identity("caller")
    command("identity", "list", "--as", caller.name, site=site, code=3)
    entry = site.log()[-1]
    assert (entry["kind"], entry["actor"]) == ("call.refused", caller.id)


def test_rpc_that_declares_no_roles_cannot_be_served():
    with pytest.raises(TypeError, match="does not declare"):
        route(None, health_pb2.DESCRIPTOR.services_by_name["Health"], {})
