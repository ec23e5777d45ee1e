"""A receipt's pieces: that each batch was logged, and that the enclave signed for them."""

from itertools import accumulate

from strongroom_attestation.receipt.documents import Disclosure, invalid
from strongroom_attestation.receipt.logged import Logged
from strongroom_wire import pieces, statement


def require_in_order(logged: Logged, is_signed_for: bool) -> None:
    numbers = [entry["batch"] for entry in logged.every("pieces.released")]
    if numbers != list(range(1, len(numbers) + 1)):
        raise invalid("The batches of pieces are not numbered from 1.")
    entries = logged.every("pieces.released", "pieces.withheld")
    if any(entry["kind"] == "pieces.withheld" for entry in entries[:-1]):
        raise invalid("The stream went on after its pieces were withheld.")
    if entries and logged.find("run.stated") and not is_signed_for:
        raise invalid("The broker logged pieces, but the enclave says that it emitted none.")


def opened(logged: Logged, signed: str | None, given: Disclosure | None) -> list[int] | None:
    """The size of the pieces so far, for each batch. None if there are some that stay closed."""
    entries = logged.every("pieces.released")
    if not given or not given.batches:
        return None if entries else []
    if len(salt := given.salts.get("pieces", b"")) != 32:
        raise invalid("The disclosure lacks the salt of its pieces.")
    commitments = [
        statement.commit_to_batch(salt, number, batch)
        for number, batch in enumerate(given.batches, 1)
    ]
    if commitments != [entry["commitment"] for entry in entries]:
        raise invalid("The disclosed pieces are not the pieces that left this run.")
    if signed and statement.chain(salt, _each(given), given.rest) != signed:
        raise invalid("The enclave signed for other pieces than those that were sent.")
    if (end := given.salts.get("end")) is not None and (
        len(end) != 32 or statement.commit_to_pieces(given.salts, []) != given.rest
    ):
        raise invalid("The enclave emitted more pieces than are disclosed.")
    return [*accumulate(map(len, given.batches))]


def in_words(logged: Logged, signed: str | None, given: Disclosure | None) -> list[tuple[str, str]]:
    """The step, once `opened` has passed."""
    if not (entries := logged.every("pieces.released")):
        return []
    if not given or not given.batches:
        return [("pieces", f"left in {count_of(len(entries))}, which a disclosure would open")]
    if not signed:
        which = "those that left; the run ended before the enclave signed for them"
    else:
        which = f"{'all' if 'end' in given.salts else 'the first'} that the enclave signed for"
    return [("pieces", f"the {len(_each(given)):,} disclosed are {which}")]


def count_of(batches: int) -> str:
    return f"{batches:,} batch{'es' * (batches > 1)}"


def _each(given: Disclosure) -> list[bytes]:
    return [piece for batch in given.batches for piece in pieces.split(batch)]
