"""Key release to an enclave that someone else launched.

It has attestation, policy and logging, but no jail.
"""

import os
from dataclasses import dataclass
from datetime import datetime, timedelta

from strongroom_attestation import key_release
from strongroom_attestation.dcap.quote import MAX_QUOTE
from strongroom_attestation.policy.question import Input, Question
from strongroom_attestation.policy.request import NO_AGENT, Action, facts_of
from strongroom_attestation.receipt.documents import to_base64
from strongroom_host.broker.core.catalog import datasets, identities, secrets
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.catalog import Secret
from strongroom_host.broker.core.records.runs import Nonce
from strongroom_host.broker.core.runs import attestation, run_records
from strongroom_host.broker.core.transaction import Transaction, new_id, timestamp
from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.v1 import key_release_pb2 as pb

MAX_OPEN = 256  # open challenges per identity


def create_challenge(tx: Transaction, _: pb.CreateChallengeRequest) -> pb.CreateChallengeResponse:
    life = timedelta(seconds=tx.settings.nonce_seconds)
    if tx.count(Nonce, identity_id=tx.actor.id) >= MAX_OPEN:
        own = tx.where(Nonce, identity_id=tx.actor.id)
        tx.drop(*(nonce for nonce in own if nonce.issued < tx.now - life))
    if tx.count(Nonce, identity_id=tx.actor.id) >= MAX_OPEN:
        raise StrongroomError(
            Code.BUSY,
            f"This identity has {MAX_OPEN} unanswered challenges.",
            f"Answer them, or wait {life.total_seconds():g} s until they expire.",
        )
    tx.put(Nonce((nonce := os.urandom(32)).hex(), tx.actor.id, tx.now))
    return pb.CreateChallengeResponse(nonce=nonce, expire_time=timestamp(tx.now + life))


def spend_nonce(tx: Transaction, given: bytes) -> datetime:
    """Uses up the nonce, and returns when it was issued."""
    if not (nonce := tx.find(Nonce, given.hex())) or nonce.identity_id != tx.actor.id:
        message = "The nonce was not given to this identity, or is used or expired."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, "Ask for a new challenge.")
    tx.drop(nonce)
    return nonce.issued


@dataclass(frozen=True)
class Permitted:
    """A release that was permitted and logged."""

    receipt: str
    subject: Input
    question: Question
    report_data: bytes


def decide(
    tx: Transaction, request: pb.ReleaseKeyRequest, issued: datetime
) -> Permitted | StrongroomError:
    """A refusal is returned, and not raised, so that its log entry commits before it is sent."""
    identities.require_live(tx, caller := tx.actor.id)
    is_secret = request.resource.startswith(secrets.PREFIX)
    subject = (secrets if is_secret else datasets).resolve(tx, request.resource)
    facts = {
        "receipt": (receipt := new_id("release")),
        "resource": request.resource,
        "nonce": request.nonce.hex(),
        "public_key": to_base64(request.public_key[:MAX_QUOTE]),
        "quote": to_base64(request.quote[:MAX_QUOTE]),
        **run_records.named_for_the_log(tx, {"resource": subject}, {}),
    }
    try:
        secrets.require_unused(tx, subject.dataset_id, Code.ACCESS_REFUSED)
        if not is_secret:
            datasets.uploaded(datasets.exact(tx, subject), "released outside the jail")
        attestation.require_younger(tx, issued, tx.settings.nonce_seconds, "nonce")
        bound = key_release.report_data(request.nonce, request.public_key, request.resource)
        quote, report = attestation.verify_bound(tx, request.quote, bound)
        enclave, machine = facts_of(quote, report, NO_AGENT)
        facts["mrenclave"] = enclave.measurement
        question = decisions.question_for_release(
            tx, Action.RELEASE, caller, [subject], enclave, machine
        )
        verdicts = decisions.require(tx, question, quote)
    except StrongroomError as error:
        if error.code.exit_code != REFUSED:
            raise
        tx.log("key.refused", **facts, **decisions.refusal_for_the_log(tx, error))
        return StrongroomError(error.code, error.message, error.hint, receipt)

    if is_secret:
        secrets.require_releasable(tx.get(Secret, subject.dataset_id))
    charged = decisions.charged_by_release(tx, question, verdicts)
    tx.log("key.released", charged=charged, **facts, **decisions.for_the_log(tx, verdicts, quote))
    return Permitted(receipt, subject, question, bound)
