from dataclasses import replace
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom._broker.connection import Connection
from strongroom._policy import reviews
from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy.narrowing import narrows
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import Proposal, StoredPolicy
from strongroom_proto import pem
from strongroom_proto.v1 import identity_pb2, policy_pb2, run_pb2
from strongroom_proto.v1 import review_pb2 as pb
from tests import naming
from tests.lifecycle.tools import failing
from tests.site import LONG_AGO, eventually, fails, pinned, unique

pytestmark = pytest.mark.slow

ANYTHING = "permit (principal, action, resource);\n"
FORBID = "forbid (principal, action, resource) when { context.debug };\n"


def signed_by(connection, proposal, *named):
    with connection as broker:
        return reviews.sign(broker, reviews.fetch(broker, proposal), named)


def with_key(site, name, key):
    """A further certificate for that identity, of this key."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    csr = pem.pem(builder.sign(load_pem_private_key(key.encode(), None), hashes.SHA256()))
    with site.connect(name) as broker:
        request = identity_pb2.RenewCertificateRequest(csr=csr, keep_old=True)
        certificate = broker.identities.RenewCertificate(request).certificate
    return Connection(replace(broker.credentials, certificate=certificate, key=key))


def test_grant_takes_effect_with_the_second_signature(shared, do):
    data = shared()
    made = data.grant()
    assert (made["passed"], made["signers"]) == (False, ["ann"])
    assert not data.sign("ann", made["proposal"])["passed"]
    with fails("POLICY_REFUSED"):
        data.run()
    shown = do("bob", "proposals", "show", made["proposal"], text=True)
    assert f"{made['caller_id']} is app" in shown
    assert f'| +  context.measurement == "{made["mrenclave"]}"' in shown
    assert data.sign("bob", made["proposal"])["passed"]
    assert data.run().result == 1
    assert do("cy", "proposals", "list", "--dataset", data.name) == {"proposals": []}


def test_every_widening_waits(site, shared, do, tmp_path):
    data = shared()
    rule = do("bob", "policy", "scan", data.name, "--block", "card")["id"]
    (tmp_path / "p").write_text(site.permit("app"))
    before = data.policy(), do("ann", "dataset", "owners", data.name)
    for arguments in (
        ("policy", "set", data.name, "p"),
        ("policy", "accept", data.name, "--debug", "--reason", "test", "--expires", "1d"),
        ("policy", "scan", data.name, "--redact", "card"),
        ("policy", "scan", data.name, "--block", "name=Smith"),
        ("revoke", data.name, "--grant", rule),
        ("dataset", "owners", data.name, "--quorum", 1),
        ("dataset", "owners", data.name, "--remove", "bob"),
    ):
        assert "NOT YET IN FORCE" in do("ann", *arguments, text=True)
    assert (data.policy(), do("ann", "dataset", "owners", data.name)) == before


SCHEMA = f'@result_schema("{{}}") {ANYTHING}'
FITS = "forbid (principal, action, resource) when { context.result_fits.%s };"
OTHER = f'contains("{sha256("another schema")}")'
UNAPPROVED = 'forbid (principal, action == Action::"result", resource) unless { context.approved };'
PATTERN = f'@detect("x") @pattern("x+") {ANYTHING}'


@pytest.mark.parametrize(
    ("old", "new", "is_narrower"),
    [
        (ANYTHING + FORBID, FORBID, True),
        (ANYTHING, f"// why\n{FORBID} permit(principal,action,resource);", True),
        (SCHEMA + FITS % OTHER, FITS % OTHER, True),
        (ANYTHING + FORBID, ANYTHING, False),
        (FORBID, FORBID.replace("debug", "debug && false"), False),
        (ANYTHING, f"{ANYTHING}// {FORBID[:-1]}\r{SCHEMA}", False),
        (ANYTHING, f'{ANYTHING}@result_schema("{{}}") {FORBID}', False),
        (ANYTHING, f'{ANYTHING}@detect("card") @redact {FORBID}', False),
        (PATTERN + FORBID, FORBID, False),
        (ANYTHING, ANYTHING + UNAPPROVED, False),
        *(
            (SCHEMA + FITS % test, FITS % test, False)
            for test in (f'contains("{sha256("{}")}")', "isEmpty() == false")
        ),
    ],
    ids=range(12),
)
def test_what_counts_as_narrowing(old, new, is_narrower):
    assert narrows(policies.validate(old), policies.validate(new)) == is_narrower


@pytest.mark.parametrize(
    ("old", "new", "at_once"),
    [(ANYTHING + FORBID, FORBID, True), (ANYTHING + FORBID, ANYTHING, False)],
    ids=["narrower", "wider"],
)
def test_one_owner_may_only_narrow(site, shared, old, new, at_once):
    data, app = shared(), naming.identity(site, "app")
    old, new = (text.replace(ANYTHING, site.permit("app")) for text in (old, new))
    with site.connect("ann") as broker:
        request = policy_pb2.SetPolicyRequest(dataset=data.name, cedar=old, identities=[app])
        if proposal := broker.policies.SetPolicy(request).proposal:
            assert [signed_by(site.connect(it), proposal, app) for it in ("ann", "bob")][1].passed
    site.set_policy(data.name, new, "cy")
    assert data.policy()["cedar"] == (new if at_once else old)


def test_admins_proposal_leaves_the_operators_policy_alone(shared, do):
    data, before = shared(others=["admin"]), do("admin", "policy", "show")
    do("admin", "destination", "add", "model", "https://model.example")
    made = data.grant("--allow", "model", by="admin")
    assert do("admin", "policy", "show") == before
    shown = do("ann", "proposals", "show", made["proposal"], text=True)
    assert "is model at https://model.example" in shown


def test_one_owner_revokes_a_grant_with_a_schema(shared, do, tmp_path):
    data = shared()
    (tmp_path / "s").write_text('{"type": "integer"}')
    data.sign("bob", data.grant("--result-schema", "s")["proposal"])
    assert data.run().result == 1
    assert not do("cy", "revoke", data.name, "--to", "app")["proposal"]
    with fails("POLICY_REFUSED"):
        data.run()


def test_signature_does_not_outlive_the_version_it_replaces(site, shared, do):
    data = shared()
    made = data.grant()
    with site.connect("bob") as broker:
        stale = reviews.fetch(broker, made["proposal"])
    do("cy", "policy", "suspend", data.name)
    assert do("bob", "proposals", "sign", made["digest"], code=1)["code"] == "CONFLICT"
    with fails("CONFLICT"), site.connect("bob") as broker:
        reviews.sign(broker, stale)
    request = pb.SignProposalRequest(
        id=made["proposal"],
        digest=do("bob", "proposals", "show", made["proposal"])["digest"],
        signature=stale.motion.sign(broker.credentials.key),
    )
    with fails("PROOF_INVALID"), site.connect("bob") as broker:
        broker.review.SignProposal(request)
    assert data.sign("bob", made["proposal"])["signers"] == ["bob"]
    assert data.sign("ann", made["proposal"])["passed"]
    assert [it["id"][:4] for it in data.policy()["grants"]] == ["rule", "gran"]


def test_replacement_cannot_undo_what_came_after_it(site, shared, do, tmp_path):
    data = shared(granted=True)
    (tmp_path / "p").write_text(site.permit("app"))
    proposal = do("ann", "policy", "set", data.name, "p")["proposal"]
    do("cy", "policy", "suspend", data.name)
    assert "has changed since" in do("bob", "proposals", "show", proposal, code=1)["message"]


def test_merged_proposals_need_one_round(shared, do):
    data = shared()
    parts = [data.grant(by=it)["proposal"] for it in ("ann", "bob", "cy")]
    owners = do("ann", "dataset", "owners", data.name, "--quorum", 3)["proposal"]
    do("ann", "proposals", "merge", parts[0], owners, code=2)
    merged = do("ann", "proposals", "merge", *parts)
    assert not do("ann", "proposals", "sign", merged["digest"])["passed"]
    assert do("bob", "proposals", "sign", merged["digest"])["passed"]
    assert len(data.policy()["grants"]) == 3
    left = do("ann", "proposals", "list", "--dataset", data.name)["proposals"]
    assert [(it["id"], it["signers"]) for it in left] == [(owners, [])]


def test_one_person_or_one_key_counts_once(site, shared, do):
    proposal = shared().grant()["proposal"]
    key = pem.key_pem(pem.new_key())
    assert not signed_by(with_key(site, "ann", key), proposal).passed
    with fails("ACCESS_REFUSED", "same key"):
        signed_by(with_key(site, "bob", key), proposal)
    assert signed_by(site.connect("bob"), proposal, naming.identity(site, "app")).passed
    for name in ("ann", "bob"):  # so that each has one key again
        do(name, "identity", "renew")


def test_signature_lapses_with_its_certificate_or_when_taken_back(site, shared, do):
    other = site.identity("owner").name
    data = shared(others=["bob", other])
    proposal = data.grant(by=other)["proposal"]
    do(other, "identity", "renew")
    assert data.sign("ann", proposal)["signers"] == ["ann"]
    do("bob", "proposals", "withdraw", proposal, code=3)
    assert not do("ann", "proposals", "withdraw", proposal)["closed"]
    assert data.sign("bob", proposal)["signers"] == ["bob"]
    assert do(other, "proposals", "withdraw", proposal)["closed"]
    do("ann", "proposals", "show", proposal, code=2)


def test_admin_gains_nothing_by_revoking_and_inviting_again(site, shared, do, known):
    name = site.identity("owner").name
    data, genuine = shared(others=[name]), known(name)
    proposal = data.grant(by=name)["proposal"]
    do("admin", "identity", "revoke", name)
    (site.home / f"profiles/{name}.json").unlink()
    site.identity("owner", name=name)
    assert do("ann", "dataset", "owners", data.name)["quorum"] == 2
    signed = data.sign("ann", proposal)
    assert (signed["passed"], signed["signers"]) == (False, ["ann"])
    with site.connect("ann") as broker:
        proposed = reviews.fetch(broker, proposal)
    for who in (name, "admin"):
        with fails("ACCESS_REFUSED"), site.connect(who) as broker:
            reviews.sign(broker, proposed)
        do(who, "dataset", "owners", data.name, "--quorum", 1, code=3)
        do(who, "proposals", "merge", proposal, code=3)
    do(name, "proposals", "show", proposal, code=3)
    assert do(name, "proposals", "list") == {"proposals": []}
    other = site.dataset(profile="ann")
    refusal = do("ann", "dataset", "owners", other, "--add", genuine, code=3)
    assert "no certificate with that fingerprint" in refusal["message"]


def test_owners_change_by_the_old_rule(site, shared, do, known):
    data = shared(others=["bob"])
    change = ("dataset", "owners", data.name)
    invited = site.invite("owner")
    unused = f"{invited.name}@{sha256(invited.certificate)}"
    for options, said in (
        (("--quorum", 3), "quorum of 3, and the number of owners who can sign would be 2"),
        (("--remove", "bob"), "quorum of 2, and the number of owners who can sign would be 1"),
        (("--remove", "ann,bob", "--quorum", 1), "who can sign would be 0"),
        (("--remove", "cy"), "exactly one owner"),
        (("--quorum", 2), "nothing"),
        (("--add", "cy"), "needs a fingerprint"),
        (("--add", known("app")), "owner role"),
        (("--add", known("bob")), "already"),
        (("--add", unused), "invitation"),
    ):
        assert said in do("ann", *change, *options, code=2)["message"]
    given = do("cy", "identity", "fingerprint", text=True).strip()
    proposal = do("ann", *change, "--add", given, "--remove", "ann")["proposal"]
    assert given.partition("@")[2] in do("bob", "proposals", "show", proposal, text=True)
    do("cy", "proposals", "show", proposal, code=3)
    assert data.sign("bob", proposal)["passed"]
    assert [it["name"] for it in do("cy", *change)["owners"]] == ["bob", "cy"]
    do("ann", "policy", "show", data.name, code=3)


def test_proposal_that_passes_stops_the_runs_it_no_longer_permits(site, shared, do, tmp_path):
    data = shared()
    made = do("ann", "grant", data.name, "--agent", pinned(site.scripted()), "--to", "admin")
    data.sign("bob", made["proposal"])
    run = site.begin("import time; time.sleep(100)", data.name)
    enclaves = site.enclaves()
    (tmp_path / "p").write_text(site.permit("admin", action="result"))
    proposal = do("ann", "policy", "set", data.name, "p")["proposal"]
    assert not site.record(run).HasField("end_time")
    assert data.sign("bob", proposal)["stopped_runs"] == [run]
    assert enclaves
    eventually(lambda: not set(enclaves) & set(site.enclaves()))


def test_proposals_are_bounded_and_lapse(site, shared, do):
    data = shared()
    with site.connect("cy") as broker:
        for _ in range(50):
            broker.review.ProposeOwners(pb.ProposeOwnersRequest(dataset=data.name, quorum=3))
    with fails("TOO_LARGE", "50 open"):
        site.grant(data.name, site.scripted(), "cy")
    made = data.grant()
    site.change(Proposal, expires=LONG_AGO)
    do("bob", "proposals", "sign", made["digest"], code=1)
    data.grant(by="cy")
    assert len(site.records(Proposal, dataset_id=site.records(Dataset, name=data.name)[0].id)) == 1


def everything(site):
    kinds = StoredPolicy, Ownership, Proposal
    return site.log(), site.transact(lambda tx: [*map(tx.every, kinds)])


def test_failure_at_any_step_leaves_the_old_state(site, shared, do):
    data = shared()
    made = do("ann", "dataset", "owners", data.name, "--remove", "cy", "--quorum", 1)
    before = everything(site)
    for step in (
        "INSERT ON cited",
        "INSERT ON archive",
        "INSERT ON log_batches",
        "UPDATE ON log_head",
        "INSERT ON log WHEN NEW.kind = 'proposal.passed'",
    ):
        with failing(site, step):
            error = do("bob", "proposals", "sign", made["digest"], code=1)
        assert (error["code"], everything(site)) == ("STORAGE_FAILED", before), step
    assert do("bob", "proposals", "sign", made["digest"])["passed"]


def test_signatures_survive_a_killed_broker(site, shared):
    data = shared()
    proposal = data.grant()["proposal"]
    site.process.kill()
    site.process.wait()
    site.start()
    assert data.sign("bob", proposal)["signers"] == ["ann", "bob"]
    assert data.run().result == 1


def test_client_signs_only_the_text_that_it_shows(site, shared, monkeypatch):
    proposal = shared().grant()["proposal"]
    with fails("PROOF_INVALID"), site.connect("bob") as broker:
        given = broker.review.GetProposal(pb.GetProposalRequest(id=proposal))
        given.new_cedar = FORBID
        monkeypatch.setattr(broker.review, "GetProposal", lambda _: given)
        reviews.fetch(broker, proposal)


def test_dates_and_destruction_need_the_quorum(site, do, shared):
    data = shared(granted=True)
    dated = do("ann", "dataset", "retain", data.name, "--destroy-after", "2099-01-31")
    ended = do("ann", "dataset", "destroy", data.name, "--yes")
    assert [dated["passed"], ended["passed"]] == [False, False]
    assert not do("ann", "dataset", "show", data.name)["destroy_after"]
    assert data.run().result == 1

    assert "2099-01-31" in do("bob", "proposals", "show", dated["proposal"], text=True)
    assert data.sign("bob", dated["proposal"])["passed"]
    assert do("ann", "dataset", "show", data.name)["destroy_after"].startswith("2099-01-31")
    # Ann signed for the version before.
    assert not data.sign("bob", ended["proposal"])["passed"]
    assert data.run().result == 1
    assert data.sign("cy", ended["proposal"])["passed"]
    with fails("NOT_FOUND"):
        data.run()


def test_keeping_date_that_passes_first_voids_a_proposal_to_destroy(do, shared):
    data = shared()
    ended = do("ann", "dataset", "destroy", data.name, "--yes")
    kept = do("bob", "dataset", "retain", data.name, "--keep-until", "1d", "--yes")
    assert data.sign("cy", kept["proposal"])["passed"]
    assert "must be kept" in do("bob", "proposals", "show", ended["proposal"], code=1)["message"]


def test_dataset_planted_under_an_owners_name_gets_none_of_her_rows(site, people, do, known):
    Path("rows.csv").write_text("rows")
    do("admin", "dataset", "create", name := unique("books"))
    do("admin", "grant", name, "--get", "uploads", "--to", "app")
    do("admin", "dataset", "owners", name, "--add", known("ann"), "--remove", "admin")
    assert "dataset adopt" in do("ann", "dataset", "add", name, "rows.csv", code=3)["hint"]
    assert "app may download" in do("ann", "dataset", "adopt", name, code=2, text=True)
    with fails("CONFLICT"), site.connect("ann") as broker:
        scope = do("ann", "policy", "show", name)["scope"]
        broker.review.AdoptDataset(pb.AdoptDatasetRequest(dataset=name, id=scope, version=1))
    do("ann", "revoke", name, "--to", "app")
    do("ann", "dataset", "adopt", name, "--yes")
    do("ann", "dataset", "add", name, "rows.csv")
    assert do("app", "dataset", "get", name, "got", code=3)["code"] == "POLICY_REFUSED"


def test_adopter_sees_a_permit_that_follows_a_comment_and_a_lone_carriage_return(site, do):
    site.set_policy(name := site.dataset(), f"// Nothing yet.\r{ANYTHING}")
    assert f"\n| {ANYTHING}" in do("admin", "dataset", "adopt", name, code=2, text=True)


def test_approver_of_tasks_is_shown_no_result_whoever_asks_for_that(site, shared, do):
    data, approver = shared(quorum=1), site.identity("approver").name
    data.grant("--require-approval", "run", "--approver", approver)
    site.set_policy(data.name, data.policy()["cedar"] + UNAPPROVED, "bob")
    with site.connect("app") as broker:
        run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=site.spec("", data.name))).run
    do(approver, "approvals", "approve", run.awaiting[0])
    (result,) = eventually(lambda: site.record(run.id).awaiting)
    assert do(approver, "approvals", "show", result, code=3)["code"] == "POLICY_REFUSED"
    do("app", "runs", "cancel", run.id)


def test_outputs_alone_lift_no_limit_of_a_grant_that_is_in_force_or_proposed(shared):
    data = shared()
    limited = data.grant("--max-runs", 1)
    for made in (data.grant("--outputs"), limited):
        assert any(data.sign(who, made["proposal"])["passed"] for who in ("bob", "cy"))
    assert data.run().result == 1
    with fails("POLICY_REFUSED"):
        data.run()


def test_owners_of_a_destroyed_dataset_can_still_change(shared, do):
    remains = do("ann", "dataset", "destroy", shared(quorum=1).name, "--yes")["name"]
    assert do("ann", "dataset", "owners", remains, "--remove", "bob")["passed"]
