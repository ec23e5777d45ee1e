"""A broker's stewards, how many of them must agree, and the master key under their shares."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_proto.errors import Code, StewardsMissing, StrongroomError

MAX_STEWARDS = 7  # so there are at most 35 quorums, and the key is simply wrapped for each
SHARE_SIZE = 32

_WRAPPED_SIZE = 40  # of a 32-byte key


@dataclass(frozen=True)
class Council:
    stewards: tuple[StewardKey, ...]
    threshold: int

    def __post_init__(self) -> None:
        count = len(self.stewards)
        if not 1 <= count <= MAX_STEWARDS:
            message = f"A broker must have 1 to {MAX_STEWARDS} stewards, not {count}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
        if min(len(set(self.names)), len({steward.public for steward in self.stewards})) < count:
            message = "Two stewards have the same name or the same key."
            raise StrongroomError(
                Code.INVALID_ARGUMENT,
                message,
                "Each party must run `strongroom steward init` with a name of its own.",
            )
        # Any two quorums then have two stewards in common, so one liar cannot vouch for a fork.
        least = min((count + 3) // 2, count)
        if not least <= self.threshold <= count:
            allowed = f"{least} to {count}" if least < count else str(count)
            message = (
                f"With {count} stewards the threshold must be {allowed}, not {self.threshold}."
            )
            hint = (
                "With a lower threshold, one steward and the operator together could undo a "
                "revocation."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint * (self.threshold < least))

    @property
    def names(self) -> list[str]:
        return sorted(steward.name for steward in self.stewards)

    def require_quorum(self, names: Iterable[str]) -> None:
        if len(self.stewards) - len(missing := set(self.names) - set(names)) < self.threshold:
            raise StewardsMissing(missing)

    def wrap(self, master: bytes, shares: Mapping[str, bytes]) -> bytes:
        """Once for each quorum, so it takes every steward's share."""
        if missing := set(self.names) - shares.keys():
            raise StewardsMissing(missing)
        quorums = combinations(self.names, self.threshold)
        return b"".join(aes_key_wrap(_key_of(quorum, shares), master) for quorum in quorums)

    def unwrap(self, wrapped: bytes, shares: Mapping[str, bytes]) -> bytes:
        """Each quorum that is present is tried, so one false share stops nothing that could go on.

        Only someone who had a quorum's shares can have wrapped what opens here.
        """
        self.require_quorum(shares)
        for number, quorum in enumerate(combinations(self.names, self.threshold)):
            if shares.keys() >= set(quorum):
                own = wrapped[number * _WRAPPED_SIZE :][:_WRAPPED_SIZE]
                with suppress(InvalidUnwrap):
                    return aes_key_unwrap(_key_of(quorum, shares), own)
        if missing := set(self.names) - shares.keys():
            raise StewardsMissing(missing)
        message = "The stewards' shares do not open this broker's master key."
        hint = (
            "Check that the database, the stored files and each steward's folder all belong to "
            "this broker."
        )
        raise StrongroomError(Code.DATA_CORRUPT, message, hint)


def _key_of(quorum: tuple[str, ...], shares: Mapping[str, bytes]) -> bytes:
    purpose = f"strongroom master key under {' '.join(quorum)}".encode()
    return HKDF(SHA256(), 32, None, purpose).derive(b"".join(shares[name] for name in quorum))
