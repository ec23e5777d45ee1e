"""A sealed broker's features in one story, from the first grant to a restore.

Ann owns the ledger and Bob the watchlist. `reports` calls the agents. The admin is the operator,
who also wrote the agents, owns the dataset that they write to, and keeps all that the host sees.
"""

import re
from base64 import b64encode
from types import SimpleNamespace

import pytest

from strongroom import Client
from strongroom_proto import pem
from strongroom_proto.v1 import run_pb2
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.broker.test_datasets import file, upload
from tests.sealed import operator
from tests.sealed.test_launcher import memory_of
from tests.site import Site, eventually, fails, gone, pinned

CANARIES = LEDGER, WATCHLIST, LATER, NOTE = [
    f"canary-{name}-5be07d21" for name in ("ledger", "watchlist", "later", "note")
]
LEAD = """
notes = []

def main(ctx):
    notes.append(ctx.task["note"])
    print(text := ctx.open("data").read(), notes)
    if child := ctx.task.get("child"):
        text += ctx.call_agent(child, {"row": text}, inputs={"list": "watchlist"})
    if ctx.task.get("keep"):
        ctx.create("out").write(text)
    return [text, len(notes)]
"""
CHECKER = "def main(ctx): return ctx.open('list').read()"
TASK = {"note": NOTE}


class Story:
    """`people` is the machine of the owners and the caller. `site` is the operator's."""

    def __init__(self, site, people):
        self.site, self.people, self.trust = site, people, people.folder / "trust.json"
        self.backup, self.receipts = SimpleNamespace(home=site.folder / "backup"), {}
        site.stewards[0].cli("trust", self.trust)
        for name, role in (("ann", "owner"), ("bob", "owner"), ("reports", "caller")):
            token = pem.write_token(site.invite(role, name=name))
            people.cli("login", token, "--trust", self.trust)
        self.caller = self.fingerprint("reports")
        self.lead = pinned(site.agent(LEAD, name="lead"))
        self.checker = pinned(site.agent(CHECKER, name="checker"))

    def do(self, who, *arguments, **options):
        machine = self.site if who == "admin" else self.people
        done = machine.cli(*arguments, "--as", who, **options)
        assert who != "admin" or not [canary for canary in CANARIES if canary in done.text]
        return done.text

    def json(self, who, *arguments):
        return (self.site if who == "admin" else self.people).json(*arguments, "--as", who)

    def fingerprint(self, who):
        return self.do(who, "identity", "fingerprint").strip()

    def add(self, owner, dataset, text):
        (path := self.people.folder / f"{dataset}.csv").write_text(text)
        self.do(owner, "dataset", "add", dataset, path)

    def grant(self, owner, dataset, agent, *terms):
        made = self.json(owner, "grant", dataset, "--agent", agent, "--to", self.caller, *terms)
        return made["id"]

    def runs_left(self, owner, dataset):
        grants = self.json(owner, "policy", "show", dataset)["grants"]
        counts = ((grant["id"], re.search(r"(\d+) left", str(grant))) for grant in grants)
        return {grant_id: int(found[1]) for grant_id, found in counts if found}

    def run_lead(self, dataset, **options):
        with Client("reports", home=self.people.home) as client:
            return client.run(self.lead, inputs={"data": dataset}, task=TASK, **options)

    def run_checker(self):
        with Client("reports", home=self.people.home) as client:
            return client.run(self.checker, inputs={"list": "watchlist"})

    def keep_an_output(self):
        return self.session.call(TASK | {"keep": True}, outputs={"out": "flagged"})

    def call_the_old_session(self):
        """On a new connection, as a program that had kept its id would."""
        spec = run_pb2.RunSpec(session_id=self.session.id, task_json='{"note": ""}')
        with self.people.connect("reports") as broker:
            return broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec))

    def await_the_pool(self):
        eventually(
            lambda: any(pool["ready"] for pool in self.json("admin", "pool", "list")["pools"])
        )

    def reconfirm(self, who):
        holds = self.json(who, "reconfirm")["holds"]
        self.do(who, "reconfirm", *(hold["digest"] for hold in holds))

    def stored_files(self):
        found = self.site.home.glob("broker/datasets/*")
        return {path.read_bytes() for path in found if path.is_file()}

    def releases(self):
        return sum(entry["kind"] == "run.released" for entry in self.site.log())

    def require_closed(self, code):
        """Every way to the ledger's data that the caller has had."""
        before = self.releases()
        for dataset, key in (("ledger", None), ("flagged@1", None), ("flagged@1", "once")):
            with fails(code):
                self.run_lead(dataset, idempotency_key=key)
        for run_id in (self.first.run_id, self.child_id):
            assert LEDGER not in self.do("reports", "runs", "result", run_id, code=3)
        assert self.releases() == before

    def require_no_upload_of(self, dataset, stored):
        """The admin owns that dataset, and offers it a file that the host has kept."""
        with fails("WRONG_KEY"):
            upload(self.site, dataset, *file(stored), UploadPart(commit=True))

    def require_no_canary_on_the_host(self):
        site, files = self.site, [self.site.folder / "overheard", self.site.folder / "serve.log"]
        for home in (site.home, self.backup.home):
            files += [*home.glob("broker/*"), *home.glob("broker/datasets/**/*")]
        files += [*site.folder.glob("tmp/**/*"), *site.home.glob("stewards/**/*")]
        seen = {path: path.read_bytes() for path in files if path.is_file()}
        seen["the launcher's memory"] = b"".join(memory_of(site.process.pid))
        assert b"watchlist" in seen[site.folder / "overheard"]  # so this would find what was there
        for canary in map(str.encode, CANARIES):
            forms = canary, canary.hex().encode(), b64encode(canary)[:-4]
            assert not [place for place in seen if any(form in seen[place] for form in forms)]


@pytest.fixture(scope="module")
def story(sealed_template, tmp_path_factory):
    site = Site.copy_of(sealed_template, tmp_path_factory.mktemp("site"), "process")
    people = Site(tmp_path_factory.mktemp("people"))
    site.fills_in_names = people.fills_in_names = False
    (site.folder / "tmp").mkdir()
    site.env["TMPDIR"] = str(site.folder / "tmp")
    try:
        start(site)
        yield Story(site.wait_until_ready(), people)
    finally:
        site.stop()


def start(site):
    operator.start_cheating(site)  # which here only listens
    operator.point_stewards(site.stewards, site.address)


def owners_grant(story):
    story.add("ann", "ledger", LEDGER)
    story.add("bob", "watchlist", WATCHLIST)
    with fails("POLICY_REFUSED"):
        story.run_lead("ledger")
    story.to_run = story.grant("ann", "ledger", story.lead, "--delegate", "--max-runs", 50)
    story.grant("ann", "ledger", story.checker, "--derived")
    story.grant("bob", "watchlist", story.checker, "--max-runs", 2)
    for dataset in ("flagged", "handed-over"):
        story.do("admin", "dataset", "create", dataset)
    story.site.grant("flagged", story.lead, caller=story.caller, write=True, outputs=True)
    story.do("admin", "pool", "set", "lead", "--floor", 1)


def session_calls_a_child_once_both_owners_permit_both_agents(story):
    story.client = Client("reports", home=story.people.home)
    story.session = story.client.session(story.lead, inputs={"data": "ledger"})
    task = TASK | {"child": story.checker}
    with fails("AGENT_FAILED", "PermissionError"):
        story.session.call(task)
    story.grant("bob", "watchlist", story.lead, "--derived", "--outputs")
    story.first = story.session.call(task)
    assert story.first.result == [LEDGER + WATCHLIST, 2]
    *_, story.child_id = story.site.record(story.first.run_id).child_ids
    story.receipts["before"] = story.first.receipt


def second_grant_has_its_own_budget_and_the_output_has_both_owners(story):
    with fails("POLICY_REFUSED", "outputs"):
        story.keep_an_output()
    left, stored = story.runs_left("ann", "ledger")[story.to_run], story.stored_files()
    story.to_keep = story.grant("ann", "ledger", story.lead, "--outputs", "--max-runs", 4)
    assert story.keep_an_output().outputs == {"out": "flagged@1"}
    assert story.runs_left("ann", "ledger") == {story.to_run: left - 1, story.to_keep: 3}
    (story.output,) = story.stored_files() - stored
    lineage = story.json("admin", "dataset", "lineage", "flagged")
    assert lineage["bound_by"] == ["flagged", "ledger", "watchlist"]


def warm_enclave_reads_the_output_and_remembers_nothing(story):
    story.await_the_pool()
    run = story.run_lead("flagged@1", idempotency_key="once")
    created, attested, *_ = story.site.log(run.run_id)
    assert attested["challenged"] < created["time"]
    assert run.result == [LEDGER, 1]
    assert story.run_lead("flagged@1", idempotency_key="once").run_id == run.run_id


def admin_gets_nothing_even_from_a_dataset_of_their_own(story):
    site, before = story.site, story.releases()
    site.grant("flagged", story.lead)
    site.grant("flagged", story.lead, get="outputs")
    for dataset in ("ledger", "flagged@1"):
        story.do("admin", "run", story.lead, "--input", f"data={dataset}", code=3)
        story.do("admin", "dataset", "get", dataset, "got", code=3)
    for run_id in (story.first.run_id, story.child_id):
        story.do("admin", "runs", "show", run_id)
        for reading in (("runs", "result"), ("runs", "logs"), ("transcript", "open")):
            story.do("admin", *reading, run_id, code=3)
    with fails("NOT_FOUND"), site.connect() as broker:
        spec = run_pb2.RunSpec(session_id=story.session.id)
        broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec))
    assert story.releases() == before
    story.require_no_upload_of("flagged", story.output)


def work_goes_on_after_the_stores_are_copied(story):
    story.await_the_pool()
    story.enclaves = story.site.enclaves()
    operator.copy_stores(story.site, story.backup)

    story.receipts["abandoned"] = story.keep_an_output().receipt
    assert story.run_checker().result == WATCHLIST
    with fails("POLICY_REFUSED", "up to number 2"):
        story.run_checker()

    story.do("admin", "dataset", "owners", "handed-over", "--add", story.fingerprint("ann"))
    admin = story.fingerprint("admin")
    story.do("ann", "dataset", "adopt", "handed-over", "--yes", "--identity", admin)
    story.do("ann", "dataset", "owners", "handed-over", "--remove", "admin")
    stored = story.stored_files()
    story.add("ann", "handed-over", LATER)
    (story.later,) = story.stored_files() - stored


def each_revocation_takes_only_its_own_from_the_session(story):
    assert story.runs_left("ann", "ledger")[story.to_keep] > 0
    story.do("ann", "revoke", "ledger", "--grant", story.to_keep)
    with fails("POLICY_REFUSED", "outputs"):
        story.keep_an_output()
    assert story.session.call(TASK).result == [LEDGER, 5]

    story.do("ann", "revoke", "ledger", "--grant", story.to_run)
    with fails("POLICY_REFUSED"):
        story.session.call(TASK)
    story.require_closed("POLICY_REFUSED")
    story.client.close()
    story.require_no_canary_on_the_host()


def stewards_refuse_the_copy_until_both_accept_it(story):
    site = story.site.stop()
    assert len(story.enclaves) >= 2  # the session's and the pool's
    eventually(lambda: all(map(gone, story.enclaves)))
    operator.copy_stores(story.backup, site)
    before = site.log()
    start(site)
    operator.wait_for_state(site.stewards, "It refuses a fork")
    for steward in site.stewards:
        with fails("STEWARDS_MISSING"):
            story.call_the_old_session()
        assert site.log() == before
        (checkpoint,) = steward.json("status")["forks"]
        assert steward.json("accept", checkpoint, "--yes")["log_size"] == len(before)
    site.wait_until_ready()
    assert site.log()[len(before)]["kind"] == "broker.restored"


def admin_lifts_no_hold_but_their_own(story):
    with fails("LOG_REWRITTEN"):
        story.run_checker()
    for who in ("admin", "reports"):
        story.do(who, "log", "accept", "before-the-restore.txt")
    with fails("UNCONFIRMED"):
        story.call_the_old_session()
    eventually((code := story.site.home / "broker/restore-code").exists)
    story.do("admin", "reconfirm", "--code", code.read_text().strip())
    story.reconfirm("admin")

    story.await_the_pool()
    story.require_closed("UNCONFIRMED")
    with fails("UNCONFIRMED", "watchlist"):
        story.run_checker()
    with fails("SESSION_ENDED"):
        story.call_the_old_session()
    story.require_no_upload_of("handed-over", story.later)


def owners_reconfirm_only_what_they_still_want(story):
    story.reconfirm("bob")
    story.receipts["after"] = story.run_checker().receipt  # the copy had one of his two runs left
    with fails("POLICY_REFUSED", "up to number 2"):
        story.run_checker()
    story.require_closed("UNCONFIRMED")

    (hold,) = story.json("ann", "reconfirm")["holds"]
    for revived in (story.to_keep, story.to_run):
        assert revived in hold["cedar"]
        story.do("ann", "revoke", "ledger", "--grant", revived)
    story.do("ann", "reconfirm", hold["digest"], code=2)
    story.reconfirm("ann")
    story.require_closed("POLICY_REFUSED")

    story.grant("ann", "ledger", story.lead)
    assert story.run_lead("flagged@1").result == [LEDGER, 1]
    with fails("SESSION_ENDED"):
        story.call_the_old_session()
    story.add("ann", "ledger", LATER)
    assert story.run_lead("ledger").result == [LATER, 1]


def receipts_verify_but_the_log_disowns_the_abandoned_one(story):
    story.do("admin", "log", "export", log := story.site.folder / "log")
    story.do("admin", "log", "list", "--limit", 999)
    for name in ("before", "abandoned", "after"):
        (path := story.people.folder / name).write_bytes(story.receipts[name])
        verify = "verify", path, "--trust", story.trust, "--require-sealed"
        assert story.people.json(*verify)["broker"]["cosigned_by"] == ["bank-a", "bank-b"]
        story.people.cli(*verify, "--log", log, code=3 if name == "abandoned" else 0)
    story.require_no_canary_on_the_host()


def test_nothing_is_released_that_its_owner_does_not_grant_now(story):
    owners_grant(story)
    session_calls_a_child_once_both_owners_permit_both_agents(story)
    second_grant_has_its_own_budget_and_the_output_has_both_owners(story)
    warm_enclave_reads_the_output_and_remembers_nothing(story)
    admin_gets_nothing_even_from_a_dataset_of_their_own(story)
    work_goes_on_after_the_stores_are_copied(story)
    each_revocation_takes_only_its_own_from_the_session(story)
    stewards_refuse_the_copy_until_both_accept_it(story)
    admin_lifts_no_hold_but_their_own(story)
    owners_reconfirm_only_what_they_still_want(story)
    receipts_verify_but_the_log_disowns_the_abandoned_one(story)
