"""Runs that pause for a person."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from strongroom_attestation.approval import Answer
from strongroom_proto.v1.approval_pb2 import AnswerApprovalRequest
from strongroom_proto.v1.run_pb2 import CreateRunRequest
from tests.audit.forging import forged
from tests.outside import script
from tests.site import eventually, fails, unique


@pytest.fixture(scope="module")
def approver(site):
    return site.identity("approver").name


@pytest.fixture
def desk(cage, site, do, approver):
    class Desk:
        def start(self, code, **inputs):
            (spec := site.spec(script(code), cage.data)).inputs.update(inputs)
            with site.connect() as broker:
                self.run_id = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run.id

        def next(self):
            return eventually(lambda: site.record(self.run_id).awaiting)[0]

        def do(self, *arguments, who=approver, **options):
            return do("approvals", *arguments, "--as", who, "--json", **options)

    return Desk()


def test_release_call_and_result_each_wait_for_their_own_approval(
    cage, site, do, desk, approver, server
):
    cage.allow(server.url, terms=["--require-approval", "run,call,result", "--approver", approver])
    desk.start(f'return [call("{server.url}/ok", "same\\u200b")[0] for _ in range(2)]')

    assert [it["id"] for it in desk.do("list")["approvals"]] == [desk.next()]
    assert "range(2)" in desk.do("show", desk.next())["content"]
    assert site.enclaves() == []
    desk.do("approve", desk.next())

    shown = desk.do("show", first := desk.next())
    assert shown["content"].startswith(f"POST {server.url}/ok\n")
    assert shown["content"].endswith("\n\nsame<U+200B>")
    assert server.seen == []
    desk.do("approve", first)
    desk.do("deny", second := desk.next())
    desk.do("approve", second, code=1)

    assert desk.do("show", desk.next())["content"] == "[200,403]"
    do("runs", "receipt", desk.run_id, "early", code=2)
    desk.do("approve", desk.next())
    assert do("runs", "result", desk.run_id, "--json")["result"] == [200, 403]
    assert len(server.seen) == 1
    assert cage.verify(desk.run_id)["approved_by"] == [approver]
    assert site.sql("SELECT count(*) FROM run_contents WHERE name LIKE 'approval%'") == [(0,)]
    assert "same" not in json.dumps(site.log(desk.run_id))

    def first_of(entries, kind):
        return next(it for it in entries if it["kind"] == kind)

    lies = {
        "other facts": lambda it, _: it.remove(first_of(it, "approval.granted")),
        "not for this request": lambda it, _: first_of(it, "approval.denied").update(
            kind="approval.granted"
        ),
        "their own run": lambda it, _: first_of(it, "approval.granted").update(
            actor=it[0]["actor"]
        ),
        "on other facts": lambda it, _: first_of(it, "gateway.permitted").update(outgoing="00"),
        "other outside calls": lambda it, _: first_of(it, "gateway.permitted").update(request="00"),
        "for other outside": lambda it, _: [
            it.remove(each) for each in it[:] if each.get("call") == 1
        ],
        "lacks the decision": lambda it, _: first_of(it, "gateway.denied").update(
            kind="gateway.permitted"
        ),
    }
    with open("receipt", "rb") as file:
        receipt = file.read()
    for said, lie in {"Valid then": lambda *_: None, **lies}.items():
        with open("forged", "wb") as file:
            file.write(forged(site, receipt, lie))
        assert said in do("verify", "forged", "--trust", "trust", code=3 * (said in lies)).text


def test_only_someone_whom_every_dataset_names_sees_or_answers(cage, site, do, desk, approver):
    assert (
        "own run"
        in do(
            "grant", cage.data, "--agent", site.scripted().name, "--require-approval", "run", code=2
        ).text
    )
    cage.grant("--require-approval", "result", "--approver", approver)
    desk.start("return 'private'", more=(more := site.granted()))
    asked, stranger = desk.next(), site.identity("approver").name
    for who in (approver, stranger):
        assert desk.do("list", who=who)["approvals"] == []
        assert "private" not in str(desk.do("show", asked, who=who, code=3))

    permit_all = site.permit("admin", approver, stranger, action="approve")
    for data in (cage.data, more):
        site.set_policy(data, do("policy", "show", data).out + permit_all)
    assert "own run" in desk.do("approve", asked, who="admin", code=3)["error"]["message"]
    commitment = desk.do("show", asked)["commitment"]
    answer = Answer(asked, desk.run_id, "result", commitment, True)
    with site.connect(stranger) as other, site.connect(approver) as broker:
        own = broker.credentials.key
        wrong = answer._replace(approved=False), answer._replace(commitment="00")
        for signature in (b"", answer.sign(other.credentials.key), *(it.sign(own) for it in wrong)):
            with fails("PROOF_INVALID"), broker.errors():
                broker.approvals.AnswerApproval(
                    AnswerApprovalRequest(id=asked, approved=True, signature=signature)
                )

    do("runs", "cancel", desk.run_id)
    desk.do("approve", asked, code=1)
    do("runs", "result", desk.run_id, code=1)
    assert cage.verify(desk.run_id)["approved_by"] == []


@pytest.mark.parametrize("needs_a_quote", [False, True])
def test_approval_does_not_outlast_the_grant(cage, site, do, desk, approver, needs_a_quote):
    cage.grant("--require-approval", "run", "--approver", approver)
    desk.start("return 1")
    asked = desk.next()
    condition = 'context.tcb_status == "UpToDate"' if needs_a_quote else "true"
    forbid = f'forbid (principal, action == Action::"run", resource) when {{ {condition} }};'
    site.set_policy(cage.data, do("policy", "show", cage.data).out + forbid)
    desk.do("approve", asked, code=0 if needs_a_quote else 1)
    assert site.ended(desk.run_id).error.reason == "POLICY_REFUSED"
    assert cage.verify(desk.run_id)["outcome"] == "refused"


@pytest.mark.slow
def test_silence_is_a_refusal_and_the_agents_clocks_stand_still(own_site, server):
    (site := own_site).configure(approval_seconds=5)
    site.start().cli("destination", "add", "api", server.url)
    site.script_agent = site.agent(timeout="4s")
    terms = {"destinations": ["api"], "approvers": [site.identity("approver").name]}
    code = script(f'return call("{server.url}", timeout=2)')
    with ThreadPoolExecutor() as pool:
        call, *others = [
            pool.submit(
                site.run, code if it == "call" else "", site.granted(need_approval=[it], **terms)
            )
            for it in ("call", "run", "result")
        ]
        data, agent = site.granted(need_approval=["run"], **terms), site.scripted().name
        assert "waiting for an approver" in site.cli("run", agent, "--input", data, code=3).text
    status, said = call.result().result
    assert (status, said["error"]["code"], server.seen) == (403, "APPROVAL_REFUSED", [])
    for it in others:
        with fails("APPROVAL_REFUSED", "Nobody approved"):
            it.result()


def test_approver_is_told_what_the_run_and_the_run_that_called_it_may_write(
    cage, site, do, desk, approver
):
    asking = {"need_approval": ["run"], "approvers": [approver]}
    child = site.agent("def main(ctx): return 1")
    do("dataset", "create", target := unique("made"))
    site.grant(target, site.scripted(), write=True)
    site.grant(cage.data, site.scripted(), outputs=True, delegate=True, **asking)
    site.grant(cage.data, child, **asking)
    code = f"ctx.call_agent({child.name!r}, inputs={{'data': 'data'}})"
    with site.connect() as broker:
        spec = site.spec(code, cage.data, outputs={"out": target})
        run_id = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run.id
    for agent in (site.scripted(), child):
        (waiting,) = eventually(lambda: desk.do("list")["approvals"])
        assert (waiting["agent"], waiting["outputs"]) == (agent.name, [target])
        shown = do("approvals", "show", waiting["id"], "--as", approver).out
        assert f"may also write to {target}." in shown
        desk.do("approve", waiting["id"])
    assert not site.ended(run_id).error.reason
