"""What `grant` and `revoke` do when they name all the datasets of a job."""

from collections.abc import Iterator
from typing import Any

from strongroom._policy import job_grants
from strongroom._policy.grants import summary
from strongroom._policy.job_grants import Granted, Outcome, Revoked
from strongroom._policy.reviews import Signed
from strongroom_cli import output
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import connect, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.job_grants import Job
from strongroom_proto.v1 import policy_pb2 as pb


def grant(job: Job, terms: pb.CreateGrantRequest) -> None:
    try:
        with connect() as broker:
            outcome = job_grants.grant(broker, job, terms, terminal(), _show_granted)
    except StrongroomError as error:
        if error.code == Code.ROLE_REFUSED:
            error.hint += " An author can ask the owners, with `strongroom grant request`."
        raise
    grants = [
        output.plain(made.grant)
        | {"dataset": done.dataset, "existed": made.existed}
        | {"replaced": [old.id for old in made.replaced]}
        for done in outcome.granted
        for made in done.grants
    ]
    caller = terms.caller or grants[0]["caller"]
    command = f"the same command with --agent {terms.agent} --to {caller}"
    skipped = [
        f"NOT GRANTED on {name}, which you do not own. {' or '.join(owners)} can run {command}"
        for name, owners in outcome.skipped.items()
    ]
    in_force = [done.dataset for done in outcome.granted if all(map(_has_passed, done.signed))]
    signed = [proposal for done in outcome.granted for proposal in done.signed]
    lines = [f"In force on {', '.join(in_force)}."] * bool(in_force)
    _conclude({"grants": grants, "created": outcome.created}, lines, signed, outcome, skipped)


def revoke(job: Job, which: pb.RevokeGrantsRequest) -> None:
    with connect() as broker:
        outcome = job_grants.revoke(broker, job, which, terminal(), _show_revoked)
    skipped = [
        f"NOT REVOKED on {name}, which you do not own. {' or '.join(owners)} can revoke there."
        for name, owners in outcome.skipped.items()
    ]
    if not outcome.revoked:
        message = " ".join(["No grant matches, so nothing was revoked.", *skipped])
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom dataset grants DATASET`.")
    grants = [
        output.plain(grant) | {"dataset": done.dataset}
        for done in outcome.revoked
        for grant in done.grants
    ]
    signed = [done.signed for done in outcome.revoked if done.signed]
    gone = [done.dataset for done in outcome.revoked if not done.signed]
    lines = [f"Revoked on {', '.join(gone)}."] * bool(gone)
    withdrawn = [proposal for done in outcome.revoked for proposal in done.withdrawn]
    _conclude({"grants": grants, "withdrawn": withdrawn}, lines, signed, outcome, skipped)


def whose(grant: pb.Grant) -> str:
    """Its id, with the code and the caller that it is for."""
    if grant.agent:
        code = f"{grant.agent}@{grant.mrenclave[:16] or 'any signed'}"
        return f"{grant.id}: {code} for {grant.caller}"
    return f"{grant.id} for {grant.caller}" if grant.caller else grant.id


def _show_granted(done: Granted) -> None:
    if not output.as_json:
        output.say("\n\n".join([f"== {done.dataset} ==", *_blocks(done)]) + "\n")
    for made in done.grants:
        output.notices(f"On {done.dataset}: {notice}" for notice in made.notices)


def _blocks(done: Granted) -> Iterator[str]:
    for made in done.grants:
        facts = {
            "grant": whose(made.grant),
            **summary(made.grant),
            "replaces": [old.id for old in made.replaced],
            "proposed": "it takes effect when enough owners have signed" * bool(made.proposal),
            "unchanged": "it was granted before" * made.existed,
            "inactive": made.grant.inactive,
        }
        yield from (made.grant.cedar, output.details(facts))


def _show_revoked(done: Revoked) -> None:
    if not output.as_json:
        verb = "proposed to revoke" if done.signed else "removed"
        for grant in done.grants:
            output.say(f"On {done.dataset}, {verb} {whose(grant)}.")
        for withdrawal in done.withdrawals:
            output.say(withdrawal)


def _has_passed(signed: Signed) -> bool:
    return signed.response.passed


def _conclude(
    fields: dict[str, Any],
    lines: list[str],
    signed: list[Signed],
    outcome: Outcome,
    skipped: list[str],
) -> None:
    """Ends with what is still to be done, so that it stays on the screen."""
    proposals = [proposing.outcome(proposal.response) for proposal in signed]
    more = {
        "proposals": [facts for facts, _ in proposals],
        "skipped": outcome.skipped,
        "complete": not outcome.skipped and all(map(_has_passed, signed)),
    }
    output.answer(fields | more, "\n".join([*lines, *(text for _, text in proposals), *skipped]))
