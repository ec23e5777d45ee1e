"""The owners' signatures behind a receipt's policies.

Each is a mandate for this broker and this dataset. The policy that decided is the one that was
signed, at that version, or else a later one that only narrows it.
"""

from strongroom_attestation.log.history import History
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.mandate import Mandate
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.narrowing import narrows
from strongroom_attestation.receipt.documents import invalid
from strongroom_attestation.receipt.logged import Logged
from strongroom_proto.pem import fingerprint, key_fingerprint


def steps(logged: Logged) -> list[tuple[str, str]]:
    said: dict[tuple[str, str, int, str], str] = {}
    for entry in logged.entries:
        for scope, mandate in entry.get("mandates", {}).items():
            decided = [decision for decision in entry["decisions"] if decision["scope"] == scope]
            if not decided:
                raise invalid(
                    f"Entry {entry['index']} has signatures for a policy that it did not consult."
                )
            if not logged.withheld.isdisjoint(
                {mandate, *(decision["policy"] for decision in decided)}
            ):
                continue
            for item in decided:
                if (key := (mandate, scope, item["policy_version"], item["policy"])) not in said:
                    said[key] = _checked(logged, entry, *key)
    return [("owners", decision) for decision in said.values()]


def _checked(
    logged: Logged, entry: Entry, cited: str, scope: str, version: int, policy: str
) -> str:
    mandate, signed_text = Mandate.read(logged.cited[cited])
    motion, signed = mandate.motion, mandate.motion.result
    if (motion.broker, motion.dataset) != (logged.checkpoint.note.partition("\n")[0], scope):
        raise invalid("The owners signed for another broker or another dataset.")
    if signed_text is None:
        follows, which = (version, policy) == (signed.version, signed.policy), ""
    else:
        schema = logged.cited[entry["schema"]]
        old, new = load(signed_text, schema), load(logged.cited[policy], schema)
        follows = version > signed.version and narrows(old, new)
        which = f" only narrows version {signed.version}, which"
    if not follows:
        raise invalid(f"The policy {scope} is not what its owners signed, nor a narrowing of it.")
    # Each owner must be able to compare this with their own `identity fingerprint`.
    kind, digest = ("key", key_fingerprint) if logged.sealed else ("certificate", fingerprint)
    signers = ", ".join(
        f"{signature.name} ({signature.identity}, {kind} {digest(signature.certificate)})"
        for signature in mandate.signatures
    )
    return (
        f"version {version} of the policy of {motion.dataset_name}{which} was signed by "
        f"{len(mandate.signatures)} of {len(motion.replaces.owners)} owners: {signers}. "
        f"A change then needed {signed.quorum} of {', '.join(signed.owners)}"
    )


def claims(logged: Logged) -> list[Mandate]:
    """The mandates that a verified receipt has, for `require_logged`."""
    cited = {digest for entry in logged.entries for digest in entry.get("mandates", {}).values()}
    return [Mandate.read(logged.cited[digest])[0] for digest in sorted(cited - logged.withheld)]


def require_logged(mandate: Mandate, history: History) -> None:
    """Its owners, its quorum and its signatures are those that the log has."""
    motion = mandate.motion
    ownership, signers = history.signed.get((motion.dataset, motion.result.version), (None, {}))
    claimed = tuple(motion.replaces.owners), motion.replaces.quorum
    if not ownership or (ownership.owners, ownership.quorum) != claimed:
        raise invalid(f"The log has other owners for {motion.dataset} than the receipt has.")
    for signature in mandate.signatures:
        if signers.get(signature.identity) != fingerprint(signature.certificate):
            raise invalid(f"The log has no such signature by {signature.identity}.")
