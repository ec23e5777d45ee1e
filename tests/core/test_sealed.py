"""What the core of a sealed broker refuses, so that an admin has no way to an owner's data."""

import hashlib
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from strongroom_attestation.mandate import Motion
from strongroom_attestation.policy import permits
from strongroom_host.broker.core.catalog import (
    agents,
    blocks,
    dataset_versions,
    datasets,
    destinations,
    identities,
    secrets,
)
from strongroom_host.broker.core.governance import (
    destruction,
    grant_edits,
    grant_requests,
    owners,
    quorum,
    reconfirmation,
    stop_button,
)
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Certificate, Segment
from strongroom_host.broker.core.records.installation import Constants
from strongroom_host.broker.core.runs import calls, plans, run_content, run_records, sessions
from strongroom_host.broker.data import listings
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.broker.settings.sealed import SealedSettings
from strongroom_proto import pem
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import (
    agent_pb2,
    dataset_pb2,
    identity_pb2,
    lifecycle_pb2,
    policy_pb2,
    review_pb2,
    run_pb2,
    secret_pb2,
    session_pb2,
)
from strongroom_proto.v1.access_pb2 import ROLE_APPROVER, ROLE_CALLER
from strongroom_proto.v1.destination_pb2 import Destination
from tests.core.world import AGENT, MEASUREMENT, Core
from tests.site import fails
from tests.spoils import NOW

AUTHORITY = CertificateAuthority.create(NOW)
MEASURED_CA, OTHER_CA = (pem.pem(CertificateAuthority.create(NOW).certificate) for _ in range(2))
OWN_SIGNER, RELEASE_KEY = "11" * 32, "22" * 32
SUBJECT = "email:risk@bank.example"


class People(Core):
    """Each has a key, and so a fingerprint. There is also a company's `risk`."""

    def __init__(self, sealed):
        super().__init__()
        if sealed:
            seal = {"sealed": SealedSettings.model_construct(first_identity="admin")}
            settings = self.process.settings.model_copy(update=seal)
            self.process = replace(self.process, settings=settings, destination_cas={MEASURED_CA})
        self.do("broker", lambda tx: tx.update(tx.get(Constants), image_signer=OWN_SIGNER))
        self.keys = {name: self.certify(name) for name in ("admin", "owner", "ann")}
        roles, facts = [ROLE_CALLER, ROLE_APPROVER], {"company": "bank", "subject": SUBJECT}
        self.do(
            "broker", lambda tx: identities.create(tx, "risk", roles, "id-" + "1" * 20, **facts)
        )

    def certify(self, name, life=timedelta(days=1), **facts):
        key, identity_id = pem.new_key(), self.actors[name].id
        text = pem.pem(AUTHORITY.for_client(identity_id, key.public_key(), NOW, timedelta(days=1)))
        digest = pem.key_fingerprint(text)
        record = Certificate(pem.fingerprint(text), identity_id, NOW + life, 0, public_key=digest)
        self.do("broker", identities.record_certificate, record.replace(**facts))
        return SimpleNamespace(private=pem.key_pem(key), certificate=text, fingerprint=digest)

    def known(self, name):
        return f"{name}@{self.keys[name].fingerprint}"

    def sign(self, who, proposal, *named):
        shown = self.do(who, quorum.get_proposal, review_pb2.GetProposalRequest(id=proposal))
        motion, key = Motion.read(shown.proposal.motion.encode()), self.keys[who]
        request = review_pb2.SignProposalRequest(
            id=proposal, digest=motion.digest, signature=motion.sign(key.private), identities=named
        )
        return self.do(who, quorum.sign, request, key.certificate, None)[0].passed

    def share_with_the_admin(self, **changes):
        add = {"admin": self.keys["admin"].fingerprint}
        request = review_pb2.ProposeOwnersRequest(dataset="ledger", add=add, **changes)
        assert self.sign("owner", self.do("owner", owners.propose_owners, request).proposal)

    def set_policy(self, cedar, *named, dataset="ledger"):
        request = policy_pb2.SetPolicyRequest(dataset=dataset, cedar=cedar, identities=named)
        self.do("owner" if dataset else "admin", policies.set_policy, request)

    def keep_secret(self, **fields):
        request = secret_pb2.CreateSecretRequest(name="key", replace=True, **fields)
        self.do("admin", secrets.create_secret, request)

    def add_destination(self, url="https://model.example", **fields):
        given = Destination(name="model", url=url, **fields)
        proposed, _ = self.do("admin", destinations.propose, given)
        return self.do("admin", destinations.register, proposed).destination


@pytest.fixture
def core():
    return People(sealed=True)


def outcome(work, *arguments, **options):
    try:
        work(*arguments, **options)
    except StrongroomError as error:
        return error.code.name
    return "OK"


@pytest.mark.parametrize(
    ("reference", "if_sealed", "if_ordinary"),
    [
        ("", "OK", "OK"),
        ("owner", "OK", "OK"),
        ("ann", "INVALID_ARGUMENT", "OK"),
        ("{id}", "INVALID_ARGUMENT", "OK"),
        ("ann@{key}", "OK", "OK"),
        ("{key}", "OK", "OK"),
        ("ann@", "ACCESS_REFUSED", "ACCESS_REFUSED"),
        ("ann@{certificate}", "ACCESS_REFUSED", "OK"),
        ("admin@{key}", "ACCESS_REFUSED", "ACCESS_REFUSED"),
        ("bob@{invitation}", "ACCESS_REFUSED", "ACCESS_REFUSED"),
        ("{invitation}", "NOT_FOUND", "NOT_FOUND"),
        ("ann@{expired}", "ACCESS_REFUSED", "ACCESS_REFUSED"),
        ("risk", "INVALID_ARGUMENT", "OK"),
        ("risk@{subject}", "OK", "OK"),
        (f"bank:{SUBJECT}", "OK", "OK"),
        (f"other:{SUBJECT}", "NOT_FOUND", "NOT_FOUND"),
    ],
)
def test_how_an_owner_may_name_a_caller(reference, if_sealed, if_ordinary):
    for sealed, expected in ((True, if_sealed), (False, if_ordinary)):
        core = People(sealed)
        caller = reference.format(
            id=core.actors["ann"].id,
            key=core.keys["ann"].fingerprint,
            certificate=pem.fingerprint(core.keys["ann"].certificate),
            invitation=core.certify("bob", invitation=True).fingerprint,
            expired=core.certify("ann", -timedelta(seconds=1)).fingerprint,
            subject=pem.subject_fingerprint("bank", SUBJECT),
        )
        assert outcome(core.grant, caller) == expected


@pytest.mark.parametrize("form", ["ann@{}", "{}"])
def test_fingerprint_does_not_name_an_identity_that_has_another_key(core, form):
    victims = core.certify("ann", supersedes=True)
    with fails("ACCESS_REFUSED", "has 2 keys"):
        core.grant(form.format(victims.fingerprint))
    core.do("broker", identities.authenticate, pem.fingerprint(victims.certificate))
    core.grant(form.format(victims.fingerprint))
    assert core.run("ann") == "OK"
    core.revoke(form.format(victims.fingerprint))
    assert core.run("ann") == "POLICY_REFUSED"


def test_approvers_and_authors_are_named_as_callers_are(core):
    def share(author):
        request = agent_pb2.AddAgentAuthorRequest(name="analyst", author=author)
        core.do("admin", agents.add_agent_author, request)

    def ask(approver):
        core.grant("owner", need_approval=["result"], approvers=[approver])

    for give, name in ((ask, "admin"), (share, "ann")):
        assert [outcome(give, name), outcome(give, core.known(name))] == ["INVALID_ARGUMENT", "OK"]


def test_owner_who_signs_a_request_names_its_caller_and_approvers(core):
    terms = {"agent": AGENT, "caller": "ann", "need_approval": ["run"], "approvers": ["admin"]}
    asking = review_pb2.RequestGrantRequest(datasets=["ledger"], terms=terms)
    core.do("admin", grant_requests.request_grant, asking)
    listing = review_pb2.ListGrantRequestsRequest()
    (asked,) = core.do("owner", grant_requests.list_requests, listing).requests
    reviews = {asked.id: hashlib.sha256(asked.review.encode()).hexdigest()}
    request = review_pb2.ProposeGrantsRequest(dataset="ledger", reviews=reviews)
    proposal = core.do("owner", grant_requests.propose_grants, request).proposal
    ann, admin = core.known("ann"), core.known("admin")
    for named in ([], [ann], [admin], [ann, "admin"]):
        assert outcome(core.sign, "owner", proposal, *named) == "INVALID_ARGUMENT"
    assert core.sign("owner", proposal, ann, admin)


def test_owner_names_whom_another_owner_has_proposed(core):
    core.share_with_the_admin(quorum=2)
    grant = policy_pb2.CreateGrantRequest(dataset="ledger", agent=AGENT, caller=core.known("ann"))
    proposal = core.do("admin", grant_edits.create_grant, grant).proposal
    assert not core.sign("admin", proposal)
    with fails("INVALID_ARGUMENT", "fingerprint of ann"):
        core.sign("owner", proposal)
    assert core.sign("owner", proposal, core.known("ann"))

    core.do("broker", identities.create, "cy", identities.HUMAN_ROLES, cy := "id-" + "2" * 20)
    core.actors["cy"] = replace(core.actors["admin"], id=cy, name="cy")
    add = {"cy": (key := core.certify("cy").fingerprint)}
    request = review_pb2.ProposeOwnersRequest(dataset="ledger", add=add)
    proposal = core.do("admin", owners.propose_owners, request).proposal
    assert not core.sign("admin", proposal)
    with fails("INVALID_ARGUMENT", "fingerprint of cy"):
        core.sign("owner", proposal)
    assert core.sign("owner", proposal, key)


def test_newcomer_adopts_a_dataset_by_naming_its_owners_and_callers(core):
    core.grant(ann := core.known("ann"))
    core.share_with_the_admin()
    scope = core.do("owner", datasets.named, "ledger").id
    version, owner = core.do("owner", policies.current, scope).version, core.known("owner")

    def adopt(*named):
        request = review_pb2.AdoptDatasetRequest(
            dataset="ledger", id=scope, version=version, identities=named
        )
        return outcome(core.do, "admin", owners.adopt, request)

    assert [adopt(ann), adopt(owner), adopt(ann, owner)] == [*["INVALID_ARGUMENT"] * 2, "OK"]


ME = 'Caller::"id-00000000006f776e6572"'
CODE = f'context.measurement == "{MEASUREMENT}"'
EXPIRY = 'context.time < datetime("2099-01-01")'


def permit(when, principal=f"principal == {ME}", action="run"):
    return f'permit ({principal}, action == Action::"{action}", resource) when {{ {when} }};'


@pytest.mark.parametrize(
    ("cedar", "lacks"),
    [
        (permit(CODE), ""),
        (permit(f"[{ME}].contains(principal) && {CODE}", "principal", "approve"), ""),
        (permit(f"principal in [{ME}] && {CODE}", "principal"), ""),
        (permit(f'["{MEASUREMENT}"].contains(context.measurement)'), ""),
        (permit(f'context.signer == "{RELEASE_KEY}"'), ""),
        (permit(CODE, "principal", "failure"), ""),
        ('@reason("test") ' + permit(EXPIRY, "principal", "accept"), ""),
        (
            permit(f'{CODE} && context.destination == Destination::"dest-{0:020}"', action="call"),
            "",
        ),
        ("forbid (principal, action, resource) when { context.debug };", ""),
        ("permit (principal, action, resource);", "whom it is for"),
        (permit(CODE, "principal", "approve"), "whom it is for"),
        (permit(f"context.caller == {ME} && {CODE}", "principal", "transcript"), "whom it is for"),
        (permit(f"principal == {ME} || {CODE}", "principal"), "whom it is for"),
        (permit(f"[{ME}, principal].contains(principal) && {CODE}", "principal"), "whom it is for"),
        (permit("true"), "a measurement"),
        (permit(f'context.agent == Agent::"agent-{0:020}"'), "a measurement"),
        (permit("context.measurement == context.measurement"), "a measurement"),
        (permit(f'context.signer == "{OWN_SIGNER}"'), "a measurement"),
        (permit(f'["{RELEASE_KEY}", "{OWN_SIGNER}"].contains(context.signer)'), "a measurement"),
        (permit(CODE).replace("when", "unless"), "a measurement"),
        (permit(CODE, action="call"), "its destinations"),
    ],
    ids=range(21),
)
def test_owners_permit_leaves_nothing_for_an_admin_to_choose(core, cedar, lacks):
    People(sealed=False).set_policy(cedar)
    if lacks:
        with fails("INVALID_ARGUMENT", f"must name {lacks}"):
            core.set_policy(cedar)
    else:
        core.set_policy(cedar)


def test_id_in_a_new_permit_needs_its_fingerprint_once(core):
    cedar = permit(CODE, f'principal == Caller::"{core.actors["ann"].id}"')
    with fails("INVALID_ARGUMENT", "fingerprint of ann"):
        core.set_policy(cedar)
    core.set_policy(cedar, core.known("ann"))
    core.set_policy(cedar + permit(CODE))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"agent": AGENT}, "OK"),
        ({"agent": "analyst"}, "INVALID_ARGUMENT"),
        ({"agent": AGENT[:-1]}, "INVALID_ARGUMENT"),
        ({"agent": "analyst", "mrsigner": RELEASE_KEY, "min_svn": 0}, "OK"),
    ],
)
def test_grant_names_the_whole_measurement_even_of_ones_own_upload(core, terms, expected):
    core.share_with_the_admin()
    request = policy_pb2.CreateGrantRequest(dataset="ledger", **terms)
    assert outcome(core.do, "admin", grant_edits.create_grant, request) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", permit(CODE), {MEASUREMENT}),
        ("", permit(CODE, action="write"), {MEASUREMENT}),
        ("", permit(CODE).replace('action == Action::"run"', "action"), {MEASUREMENT}),
        (permit(CODE), permit(CODE), set()),
        ("", permit(CODE, action="release"), set()),
        ("", permit(CODE).replace("permit", "forbid"), set()),
    ],
    ids=range(6),
)
def test_which_images_a_change_of_policy_needs_rebuilt(old, new, expected):
    assert permits.images_in(permits.added(old, new)) == expected


def forbid(when, notes=""):
    return f'{notes} forbid (principal, action == Action::"call", resource) when {{ {when} }};'


def on_a_task(statement):
    return statement.replace("resource)", 'resource == Task::"alone")')


@pytest.mark.parametrize(
    ("cedar", "expected"),
    [
        (forbid("context.request_bytes > 9"), "OK"),
        (forbid('context.detected.contains("card")'), "INVALID_ARGUMENT"),
        (forbid('context.result_detected.contains("card")'), "INVALID_ARGUMENT"),
        (on_a_task(forbid('context.detected.contains("card")')), "OK"),
        (on_a_task(forbid("true", '@detect("name") @pattern("Smith")')), "INVALID_ARGUMENT"),
        (forbid('context.method == "POST"'), "INVALID_ARGUMENT"),
        (forbid('context.tool == "pay"'), "INVALID_ARGUMENT"),
        (forbid('context.path like "*a*"'), "INVALID_ARGUMENT"),
        (forbid('context.arguments.hasTag("to")'), "INVALID_ARGUMENT"),
        (forbid('context.numbers.hasTag("sum")'), "INVALID_ARGUMENT"),
        (forbid("context.result_fits.isEmpty()"), "INVALID_ARGUMENT"),
        (forbid("true", '@result_schema("{}")'), "INVALID_ARGUMENT"),
        (forbid("true", '@detect("name") @pattern("Smith")'), "INVALID_ARGUMENT"),
        (forbid("true", '@detect("card") @redact'), "INVALID_ARGUMENT"),
    ],
    ids=range(14),
)
def test_operators_policy_cannot_search_what_agents_send(core, cedar, expected):
    assert outcome(core.set_policy, cedar, dataset="") == expected
    core.set_policy(cedar.replace(' == Task::"alone"', ""))
    People(sealed=False).set_policy(cedar, dataset="")


@pytest.mark.parametrize(
    ("sealed", "caller", "expected"),
    [(True, "ann", "POLICY_REFUSED"), (True, "admin", "OK"), (False, "ann", "OK")],
)
def test_only_the_first_admin_runs_on_a_task_alone(sealed, caller, expected):
    core = People(sealed)
    grant = policy_pb2.CreateGrantRequest(agent=AGENT, caller=core.known(caller))
    assert outcome(core.do, "admin", grant_edits.create_grant, grant) == expected
    core.set_policy("permit (principal, action, resource);", dataset="")
    asked = plans.RunRequest(run_pb2.RunSpec(agent=AGENT))
    assert outcome(core.do, caller, plans.create, asked) == expected
    opening = session_pb2.OpenSessionRequest(agent=AGENT)
    assert outcome(core.do, caller, sessions.plan, opening) == expected


def test_whoever_takes_the_first_admins_name_does_not_run_on_a_task_alone(core):
    core.set_policy("permit (principal, action, resource);", dataset="")
    core.do("broker", lambda tx: tx.log("identity.revoked", identity=core.actors["admin"].id))
    core.do(
        "broker", identities.create, "admin", identities.HUMAN_ROLES, victim := "id-" + "3" * 20
    )
    core.actors["victim"] = replace(core.actors["admin"], id=victim)
    with fails("POLICY_REFUSED", "a run needs a dataset"):
        core.do("victim", plans.create, plans.RunRequest(run_pb2.RunSpec(agent=AGENT)))


@pytest.mark.parametrize(("sealed", "expected"), [(True, "ACCESS_REFUSED"), (False, "OK")])
def test_admin_cannot_keep_a_grant_alive_by_revoking_its_owner(sealed, expected):
    core = People(sealed)
    core.grant(core.known("ann"))
    core.share_with_the_admin()
    live = core.plan("ann")
    core.release("ann", live)
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name="owner"))
    core.conclude("ann", live)
    assert (core.ending(live.id), core.run("ann")) == (expected, expected)

    request = review_pb2.ProposeOwnersRequest(dataset="ledger", remove=["owner"])
    assert core.sign("admin", core.do("admin", owners.propose_owners, request).proposal)
    assert core.run("ann") == "OK"


@pytest.mark.parametrize(
    ("sealed", "suspenders", "may_resume"),
    [
        (True, ["ann"], "ann"),
        (True, ["ann", "ann"], "ann"),
        (True, ["owner"], "owner"),
        (False, ["ann"], "owner"),
    ],
)
def test_authors_suspension_is_not_an_admins_to_lift(sealed, suspenders, may_resume):
    core = suspended_by(suspenders, sealed)
    (other,) = {"owner", "ann"} - {may_resume}
    assert outcome(core.do, other, stop_button.resume, AGENT).endswith("_REFUSED")
    assert core.do(may_resume, stop_button.resume, AGENT) == []


@pytest.mark.parametrize("suspenders", [["owner", "ann"], ["ann", "owner"], ["owner", "ann"] * 2])
def test_author_cannot_lift_an_admins_suspension_by_adding_one(suspenders):
    core = suspended_by(suspenders, sealed=True)
    core.grant(core.known("ann"))
    assert outcome(core.do, "owner", stop_button.resume, AGENT) == "ACCESS_REFUSED"
    assert core.do("ann", stop_button.resume, AGENT) == [AGENT[:-48]]
    assert core.run("ann") == "SUSPENDED"
    assert outcome(core.do, "ann", stop_button.resume, AGENT) == "ROLE_REFUSED"
    assert core.do("owner", stop_button.resume, AGENT) == []
    assert core.run("ann") == "OK"


def suspended_by(suspenders, sealed):
    """Here "owner" is an admin, and "ann" an author."""
    core = People(sealed)
    core.actors["owner"] = replace(core.actors["owner"], roles=identities.HUMAN_ROLES)
    share = agent_pb2.AddAgentAuthorRequest(name="analyst", author=core.known("ann"))
    core.do("admin", agents.add_agent_author, share)
    for name in suspenders:
        core.do(name, stop_button.suspend, AGENT)
    return core


def with_oauth(token_url):
    oauth = {"token_url": token_url, "client_id": "me", "secret": "key"}
    return {"oauth": oauth, "headers": [{"name": "Authorization", "value": "{oauth}"}]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "OK"),
        ({"ca": MEASURED_CA}, "OK"),
        (with_oauth("https://login.example"), "OK"),
        ({"url": "http://localhost"}, "DESTINATION_REFUSED"),
        ({"url": "http://model.example", "networks": ["10.0.0.0/8"]}, "DESTINATION_REFUSED"),
        (with_oauth("http://localhost"), "DESTINATION_REFUSED"),
        ({"ca": OTHER_CA}, "DESTINATION_REFUSED"),
        ({"ca": MEASURED_CA + OTHER_CA}, "DESTINATION_REFUSED"),
        ({"ca": MEASURED_CA + OTHER_CA.replace("CERT", "X509 CERT")}, "DESTINATION_REFUSED"),
    ],
    ids=range(9),
)
def test_destination_is_reached_only_by_tls_under_a_measured_ca(fields, expected):
    for sealed in (True, False):
        (core := People(sealed)).keep_secret(value=b"1")
        assert outcome(core.add_destination, **fields) == (expected if sealed else "OK")


@pytest.fixture
def call(core):
    """Decides an outside call of a live run, which is permitted so far."""
    core.keep_secret(value=b"1")
    headers = [{"name": "X-Key", "value": "{secret:key}"}]
    added = core.add_destination(ca=MEASURED_CA, headers=headers)
    core.grant(core.known("ann"), destinations=[f"model@{added.digest}"])
    core.set_policy(
        f"permit (principal, action, resource);{permit('true', action='call')}", dataset=""
    )
    core.release("ann", plan := core.plan("ann"))
    cage = SimpleNamespace(run_id=plan.id, parents=(), commit=lambda *_: "")
    outgoing = SimpleNamespace(destination=SimpleNamespace(settings=added), text=b"")
    asked = cage, calls.Attempt(1, b"", outgoing), outgoing, calls.CallFacts(added.id)
    assert isinstance(core.do("ann", calls.decide, *asked), calls.Permit)
    return lambda: core.do("ann", calls.decide, *asked)


def test_no_call_is_made_under_a_ca_that_a_later_release_has_dropped(core, call):
    core.process = replace(core.process, destination_cas=frozenset())
    assert "not measured" in call().error.message


def test_no_call_is_made_once_an_owner_is_revoked(core, call):
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name="owner"))
    assert "cannot revoke its grants: owner (revoked)" in call().error.message


def test_no_call_is_made_with_the_credential_of_a_revoked_owner(core, call):
    core.do("broker", lambda tx: tx.log("identity.revoked", identity=core.actors["admin"].id))
    assert "'secret:key' cannot be used while" in call().error.message


def test_secret_of_a_revoked_owner_is_not_released(core):
    request = secret_pb2.CreateSecretRequest(name="key", value=b"1")
    secret = core.do("owner", secrets.create_secret, request).secret
    core.do("broker", blocks.require_owners_live, [secret.id])
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name="owner"))
    with fails("ACCESS_REFUSED", "'secret:key' cannot be used while"):
        core.do("broker", blocks.require_owners_live, [secret.id])


def test_grant_gives_a_destinations_digest_and_its_credential_then_stays(core):
    keyed = {"headers": [{"name": "X-Key", "value": "{secret:key}"}]}
    core.keep_secret(value=b"1")
    first = core.add_destination(**keyed)
    assert first.credential_owner == core.known("admin")

    def allow(reference):
        return outcome(core.grant, "owner", destinations=[reference])

    assert [allow("model"), allow(first.id)] == ["INVALID_ARGUMENT"] * 2
    assert [allow(f"model@{first.digest[:-1]}"), allow(f"model@{first.digest}")] == [
        "CONFLICT",
        "OK",
    ]
    assert outcome(core.keep_secret, value=b"2") == "CONFLICT"

    core.do("admin", destinations.delete, "model")
    core.keep_secret(value=b"2")
    second = core.add_destination(**keyed)
    assert (first.name_reused, second.name_reused) == (False, True)
    assert [allow(f"model@{each.digest}") for each in (first, second)] == ["CONFLICT", "OK"]


def test_no_secret_is_in_vault(core):
    vault = {"path": "keys", "field": "key"}
    assert outcome(core.keep_secret, vault=vault) == "UNSUPPORTED"
    People(sealed=False).keep_secret(vault=vault)


@pytest.mark.parametrize("sealed", [True, False])
def test_each_restore_of_a_sealed_broker_gives_a_dataset_another_key_in_another_row(sealed):
    core = People(sealed)
    restores = [core.decide("broker", reconfirmation.after_a_restore, NOW)[1] for _ in range(2)]
    ledgers = [core.do("owner", datasets.named, "ledger")]
    ledgers += [datasets.named(tx, "ledger") for tx in restores]
    recipients, places = {each.recipient for each in ledgers}, {each.place for each in ledgers}
    assert len(recipients) == len(places) == (3 if sealed else 1)


def test_outputs_target_does_not_test_the_result(core):
    core.add_dataset("copy")
    core.grant("owner", outputs=True)
    core.grant("owner", "copy", write=True)
    before = core.do("owner", policies.current, core.do("owner", datasets.named, "copy").id).cedar
    core.set_policy(before + forbid("true", '@result_schema("{}")'), dataset="copy")
    assert core.run("owner", outputs=["copy"]) == "OK"


@pytest.mark.parametrize("sealed", [True, False])
def test_author_is_told_of_a_failure_only_on_an_ordinary_broker(sealed):
    (core := People(sealed)).grant(core.known("ann"))
    core.run("ann")
    run = core.do("ann", run_records.get, core.last).replace(has_failure=True)
    told = [
        bool(core.do(who, run_content.verdicts_on_the_failure, run)) for who in ("ann", "admin")
    ]
    assert told == [True, not sealed]


@pytest.mark.parametrize(("sealed", "expected"), [(True, "UNCONFIRMED"), (False, "OK")])
def test_admin_whom_a_restore_revives_as_an_owner_cannot_expel_the_other(sealed, expected):
    (core := People(sealed)).share_with_the_admin()
    core.do("broker", reconfirmation.after_a_restore, NOW)
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name="owner"))
    request = review_pb2.ProposeOwnersRequest(dataset="ledger", remove=["owner"])
    assert outcome(core.do, "admin", owners.propose_owners, request) == expected


@pytest.mark.parametrize(("sealed", "expected"), [(True, "UNCONFIRMED"), (False, "OK")])
def test_admin_whom_a_restore_revives_gains_nothing_by_revoking_the_other_owner(sealed, expected):
    (core := People(sealed)).share_with_the_admin()
    core.do("broker", reconfirmation.after_a_restore, NOW)
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name="owner"))
    request = lifecycle_pb2.DestroyDatasetRequest(dataset="ledger")
    assert outcome(core.do, "admin", destruction.destroy_dataset, request) == expected


@pytest.mark.parametrize("name", ["ann", "nobody"])
def test_later_release_cannot_name_another_first_admin(core, name):
    seal = {"sealed": SealedSettings.model_construct(first_identity=name)}
    core.process = replace(core.process, settings=core.process.settings.model_copy(update=seal))
    core.set_policy("permit (principal, action, resource);", dataset="")
    asked = plans.RunRequest(run_pb2.RunSpec(agent=AGENT))
    outcomes = [outcome(core.do, caller, plans.create, asked) for caller in ("ann", "admin")]
    assert outcomes == ["POLICY_REFUSED", "OK"]


@pytest.mark.parametrize(
    ("sealed", "needed", "is_told"), [(True, 2, False), (True, 1, True), (False, 2, True)]
)
def test_uploader_under_a_quorum_is_told_no_hash_as_the_file_may_be_anothers(
    sealed, needed, is_told
):
    core, file = People(sealed), Segment("a", "0" * 64, 9, 4, bytes(64), version=2)
    header = dataset_versions.Header(dataset="ledger")
    core.do(
        "owner", dataset_versions.commit, header, dataset_versions.prepare(header, [file]), None
    )
    core.share_with_the_admin(quorum=needed)
    keys = SimpleNamespace(segments=lambda *_: [file])
    request = dataset_pb2.ListDatasetFilesRequest(dataset="ledger")

    def list_files(tx):
        tx.recall_all = lambda kind, wanted: [tx.recall(kind, *key) for key in wanted]
        return listings.list_dataset_files(tx, keys, listings.Listings(), request)

    listed = core.do("owner", list_files)
    assert [bool(each.sha256) for each in listed.files[0].segments] == [is_told]
