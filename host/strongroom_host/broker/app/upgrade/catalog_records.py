"""The records of all but runs and versions, from the old tables."""

import re
from dataclasses import fields
from typing import Any

from cryptography.hazmat.primitives.serialization import load_der_private_key

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap.collateral import Piece
from strongroom_attestation.log import merkle
from strongroom_attestation.log.fold import Count, Identity, Ownership
from strongroom_attestation.policy import grants
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import PERIODS
from strongroom_host.broker.app.upgrade.reading import OldTables, Row, unless_damaged
from strongroom_host.broker.core.catalog import dataset_versions, layers, proposals
from strongroom_host.broker.core.records.catalog import (
    Agent,
    AgentVersion,
    Certificate,
    Charge,
    Dataset,
    DeletedFile,
    HeldCollateral,
    Name,
    PoolSize,
    Secret,
    Segment,
    StoredDestination,
    Suspension,
    Upload,
)
from strongroom_host.broker.core.records.governance import (
    CopiedGrant,
    GrantRequest,
    PolicyVersion,
    Proposal,
    Signed,
    StoredPolicy,
)
from strongroom_host.broker.core.records.installation import (
    Constants,
    Hold,
    Leaving,
    OwnBase,
    PrivateKey,
    RestoreCode,
    Rotation,
    Serial,
    Tail,
)
from strongroom_host.broker.core.records.runs import Erasure
from strongroom_host.broker.core.transaction import new_id
from strongroom_host.broker.keys.signing_keys import CA, keep_private_key
from strongroom_host.broker.store import log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import batches

_DISCARD_AN_UPLOAD = (
    "INSERT INTO discarded_blobs SELECT blob FROM upload_segments "
    "WHERE identity_id = ? AND dataset_id = ? ON CONFLICT DO NOTHING"
)


def import_all(tx: StoreTransaction, old: OldTables) -> None:
    _the_broker(tx, old)
    _identities(tx, old)
    _agents(tx, old)
    _datasets(tx, old)
    _secrets_and_destinations(tx, old)
    _policies(tx, old)
    _counts(tx, old)
    _proposals(tx, old)
    _uploads(tx, old)


def _the_broker(tx: StoreTransaction, old: OldTables) -> None:
    constants = {row.name: row.value for row in old.rows("constants")}
    past = old.by("name", "rotations")
    keys = {row.name: old.keyring.unwrap(row.wrapped, "key", row.name) for row in old.rows("keys")}
    for row in old.rows("keys"):
        rotations = tuple(
            Rotation(rotation.old, rotation.proof, rotation.time, rotation.retired)
            for rotation in past[row.name]
        )
        keep_private_key(tx, row.name, keys[row.name], row.certificate or "", rotations)
    image_key: Any = load_der_private_key(keys["image"], None, unsafe_skip_rsa_key_validation=True)
    names = constants["origin"], constants["embedded worker"], sigstruct.signer_of(image_key).hex()
    tx.put(Constants(bytes.fromhex(constants["root"]), *names))
    if "leaving" in constants:
        tx.put(Leaving())

    ((size,),) = tx.rows("SELECT max(seq) + 1 FROM log")
    leaf, *subtrees = log.hashes(tx.rows, [(size - 1, size), *merkle.whole_subtrees(0, size)])
    tx.put(Tail(size, leaf, tuple(subtrees)))

    tx.put(OwnBase(tx.next_number("base"), old.entries(seq=[0])[0]["base"]))
    for row in old.rows("own_bases"):
        origin = row.has_gramine, row.release_key, row.system_key
        tx.put(OwnBase(tx.next_number("base"), row.digest, *origin))
    confirmations = old.by("scope", "confirmations")
    for row in old.rows("holds"):
        seen = {
            confirmation.identity_id: confirmation.digest
            for confirmation in confirmations[row.scope]
        }
        tx.put(Hold(row.scope, row.backed_up, row.restored, seen))
    for row in old.rows("restore_codes"):
        tx.put(RestoreCode(row.sha256, row.certificate or ""))
    for row in old.rows("collateral"):
        piece = Piece(*(getattr(row, member.name) for member in fields(Piece)))
        tx.put(HeldCollateral(row.name, row.seq, piece, row.checked))


def _identities(tx: StoreTransaction, old: OldTables) -> None:
    subjects = {row.identity_id: (row.company, row.subject) for row in old.rows("company_subjects")}
    for row in old.rows("identities"):
        facts = (row.name,), tuple(row.roles), row.created, not row.live_name, row.fleet_id or ""
        tx.put(Identity(row.id, row.seq, *facts, *subjects.get(row.id, ("", ""))))
    of_earlier_cas = {row.sha256 for row in old.rows("old_certificates")}
    for row in old.rows("certificates"):
        ca = 0 if row.sha256 in of_earlier_cas else len(tx.get(PrivateKey, CA).past)
        certificate = Certificate(row.sha256, row.identity_id, row.expires, ca)
        tx.put(certificate.replace(invitation=row.invitation, supersedes=row.supersedes))
    for row in old.rows("name_meanings"):
        known = tx.find(Name, row.kind, row.name) or Name(row.kind, row.name, ())
        tx.put(known.replace(meanings=(*known.meanings, row.meaning)))


def _agents(tx: StoreTransaction, old: OldTables) -> None:
    authors = old.ids("agent_id", "identity_id", "agent_authors")
    uploads = {row.mrenclave: row.sha256 for row in old.rows("agent_uploads")}
    for row in old.rows("agents"):
        tx.put(Agent(row.id, row.name, authors[row.id]))
    for row in sorted(old.rows("agent_versions"), key=lambda row: row.position):
        agent, row.footprints = tx.get(Agent, row.agent_id), row.footprints or {}
        upload = uploads.get(row.mrenclave, "")
        tx.put(AgentVersion(**vars(row), name=agent.name, upload=upload))
        tx.put(Serial("agent version", row.position))
        tx.update(agent, newest=agent.newest if row.deleted else row.mrenclave)
    for row in old.rows("suspensions"):
        tx.put(Suspension(row.target))
    for row in old.rows("deleted_image_files"):
        tx.put(DeletedFile(row.sha256))
    for row in old.rows("pools"):
        tx.put(PoolSize(row.agent_id, row.floor, row.ceiling))


def _datasets(tx: StoreTransaction, old: OldTables) -> None:
    owners = old.ids("dataset_id", "identity_id", "dataset_owners")
    newcomers = old.ids("dataset_id", "identity_id", "newcomers")
    keepers = old.ids("dataset_id", "keeper_id", "deferred_erasures")
    creators = {entry["dataset"]: entry["actor"] for entry in old.entries(kind=["dataset.created"])}
    backups = [row.time for row in old.rows("log", kind=["backup.started"])]
    tx.put(Serial("backup", len(backups)))
    for row in old.rows("datasets"):
        dataset = Dataset(
            id=row.id,
            seq=row.seq,
            name=row.name,
            creator_id=creators.get(row.id, ""),
            recipient=row.recipient,
            created=row.created,
            backups_before=sum(time < row.created for time in backups),
            keep_until=row.keep_until,
            destroy_after=row.destroy_after,
            keep_derived=row.keep_derived,
            destroyed=row.destroyed,
            destructions=int(bool(row.destroyed)),
            keepers=keepers[row.id],
        )
        tx.put(Serial("dataset", tx.put(dataset).seq))
        tx.put(Ownership(row.id, owners[row.id], row.quorum, newcomers[row.id]))
    for row in old.rows("dataset_charges"):
        tx.put(Charge(**vars(row)))
    for row in old.rows("erasures"):  # its rows have gone already, but not its blobs
        tx.put(Erasure(row.dataset_id, (), (), tx.next_number("erasure")))
        for blob in row.blobs:
            tx.rows("INSERT INTO discarded_blobs VALUES (?) ON CONFLICT DO NOTHING", blob)


def _secrets_and_destinations(tx: StoreTransaction, old: OldTables) -> None:
    in_vault = {row.secret_id: (row.path, row.field) for row in old.rows("secret_references")}
    for row in old.rows("secrets"):
        facts = row.name, row.owner_id, row.version, row.updated, new_id("value")
        secret = tx.put(Secret(row.id, row.seq, *facts, in_vault.get(row.id)))
        with unless_damaged(f"The secret {row.name}"):
            tx.keep(secret.place, old.keyring.unwrap(row.wrapped, "secret", row.id, row.version))
    used = old.ids("destination_id", "secret_id", "destination_secrets")
    for row in old.rows("destinations"):
        tx.put(StoredDestination(**vars(row), secret_ids=used[row.id]))


def _policies(tx: StoreTransaction, old: OldTables) -> None:
    signed = {(row.scope, row.version): row.sha256 for row in old.rows("mandates")}
    texts = {
        row.sha256: row.content
        for batch in batches({*signed.values()})
        for row in old.rows("cited", sha256=batch)
    }
    for row in old.rows("policies"):
        digest = signed.get((row.scope, row.version))
        mandate = texts[digest] if digest else ""
        policy = StoredPolicy(row.scope, row.version, row.cedar, row.created, mandate)
        tx.archive(PolicyVersion(row.scope, row.version, tx.put(policy)))
        if row.scope == OPERATOR:
            for grant_id in re.findall(f'"({grants.ID_PREFIX}\\w+)"', row.cedar):
                tx.put(CopiedGrant(grant_id))  # the old tables do not say which were copies
    for row in old.rows("grant_requests"):
        measurement = grants.find_grants(row.cedar)[0].measurement
        tx.put(GrantRequest(**vars(row), measurement=measurement))


def _counts(tx: StoreTransaction, old: OldTables) -> None:
    for row in old.rows("run_counts"):
        tx.put(Count(row.scope, row.caller_id, row.mrenclave, "", {"total": row.runs}))
    for row in old.rows("usage"):
        for what in ("runs", "calls", "bytes"):
            spent = {period: row.counts.get(f"{what}_in_{period}", 0) for period in PERIODS}
            tx.put(Count(row.scope, row.caller_id, f"{what}:{row.agent_id}", row.hour, spent))
    for row in old.rows("permit_counters"):
        spent = dict.fromkeys((*PERIODS, "total"), row.spent)
        tx.put(Count(row.scope, row.caller_id, row.tag, row.hour, spent))


def _proposals(tx: StoreTransaction, old: OldTables) -> None:
    signatures = old.by("proposal_id", "proposal_signatures")
    for row in old.rows("proposals"):
        signed = {
            signature.identity_id: Signed(
                signature.digest, signature.certificate, signature.signature
            )
            for signature in signatures[row.id]
        }
        proposal = tx.put(Proposal(**vars(row), signatures=signed))
        tx.put(Serial("waiting", row.seq))
        if row.kind == proposals.UPLOAD:
            segments = old.segments(row.dataset_id, -row.seq)
            digest = layers.digest_of(segments)
            stored = sum(segment.stored for segment in segments)
            tx.update(proposal, waiting=-row.seq, digest=digest, stored=stored)


def _uploads(tx: StoreTransaction, old: OldTables) -> None:
    proposed = {
        proposal.waiting: proposal.id for proposal in tx.every(Proposal) if proposal.waiting
    }
    for row in old.rows("uploads"):
        with unless_damaged(f"An unfinished upload to {row.dataset_id}"):
            _upload(tx, old, row, proposed.get(row.version, ""))
            continue
        tx.rows(_DISCARD_AN_UPLOAD, row.identity_id, row.dataset_id)


def _upload(tx: StoreTransaction, old: OldTables, row: Row, proposal: str) -> None:
    own, waiting = (row.identity_id, row.dataset_id), dataset_versions.next_waiting(tx)
    segments = []
    for part in old.rows("upload_segments", identity_id=own[:1], dataset_id=own[1:]):
        if part.wrapped_secrets:
            place = "upload", *own, part.number, part.path, part.size
            keys = old.keyring.unwrap(part.wrapped_secrets, *place)
            file = part.path, part.blob, part.offset, part.size
            segments.append(Segment(*file, keys, waiting, part.number))
    tx.keep_segments(row.dataset_id, segments)
    upload = Upload(
        *(*own, row.attempt, row.label, waiting, row.touched, row.reserved, row.held),
        segments=len(segments),
        last_part=max((segment.part for segment in segments), default=0),
        digest=layers.digest_of(segments),
        version=max(row.version, 0),
        proposal=proposal,
    )
    if row.version >= 0 or proposal:
        tx.put(upload)
