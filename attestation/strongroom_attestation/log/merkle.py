"""The Merkle tree of RFC 9162, section 2.1.

A proof is the hashes of certain ranges of leaves. Prover and verifier work out the same ranges.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import reduce

from strongroom_proto.errors import Code, StrongroomError

Range = tuple[int, int]  # the first leaf, and the one after the last


def leaf_hash(entry: bytes) -> bytes:
    return hashlib.sha256(b"\0" + entry).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left + right).digest()


def whole_subtrees(start: int, end: int) -> Iterator[Range]:
    """Those that make up a node of the tree, from the left. Each has a power of two of leaves."""
    while start < end:
        yield start, (start := start + (1 << (end - start).bit_length() - 1))


def joined(subtrees: Sequence[bytes]) -> bytes:
    if not subtrees:
        return hashlib.sha256().digest()
    return reduce(lambda right, left: node_hash(left, right), reversed(subtrees))


def inclusion_ranges(index: int, size: int) -> list[Range]:
    return _descend(index + 1, size, to_the_leaf=True)[1:]


def consistency_ranges(old: int, new: int) -> list[Range]:
    """If the old tree is a node of the new one, the verifier already has its hash."""
    ranges = _descend(old, new, to_the_leaf=False)
    return ranges[ranges[0][0] == 0 :]


def verify_inclusion(
    leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> None:
    ranges = inclusion_ranges(index, size) if 0 <= index < size else None
    if ranges is not None and _fits([leaf, *proof], 1 + len(ranges)):
        for (start, _), other in zip(ranges, proof, strict=True):
            leaf = node_hash(other, leaf) if start < index else node_hash(leaf, other)
        if leaf == root:
            return
    raise StrongroomError(Code.PROOF_INVALID, f"Entry {index} is not in the log as it is given.")


def verify_consistency(
    old: int, old_root: bytes, new: int, new_root: bytes, proof: Sequence[bytes]
) -> None:
    if new < old:
        raise rolled_back(old, new)
    if 0 < old == new and not proof and old_root == new_root:
        return
    if 0 < old < new:
        (first, _), *ranges = _descend(old, new, to_the_leaf=False)
        hashes = [old_root] * (first == 0) + list(proof)
        if _fits(hashes, 1 + len(ranges)):
            before = after = hashes[0]
            for (start, _), other in zip(ranges, hashes[1:], strict=True):
                before = node_hash(other, before) if start < old else before
                after = node_hash(other, after) if start < old else node_hash(after, other)
            if (before, after) == (old_root, new_root):
                return
    raise forked(old)


def rolled_back(old: int, new: int) -> StrongroomError:
    message = f"The log was rolled back: it had {old} entries, and now has {new}."
    return StrongroomError(
        Code.LOG_REWRITTEN, f"{message} The last of those entries may differ too."
    )


def forked(size: int) -> StrongroomError:
    message = f"The log has forked: its first {size} entries are not those that were seen before."
    return StrongroomError(Code.LOG_REWRITTEN, message)


class Tree:
    """Enough of a tree to add leaves and give its root."""

    def __init__(self) -> None:
        self.size = 0
        self._subtrees: list[bytes] = []

    def add(self, leaf: bytes) -> None:
        self.size += 1
        for _ in range((self.size & -self.size).bit_length() - 1):
            leaf = node_hash(self._subtrees.pop(), leaf)
        self._subtrees.append(leaf)

    def root(self) -> bytes:
        return joined(self._subtrees)


def _descend(edge: int, size: int, *, to_the_leaf: bool) -> list[Range]:
    """A node that ends at `edge`, then the sibling at each step from it up to the root."""
    start, end, siblings = 0, size, []
    while end - start > 1 and (to_the_leaf or end != edge):
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        siblings.append((middle, end) if edge <= middle else (start, middle))
        start, end = (start, middle) if edge <= middle else (middle, end)
    return [(start, end), *reversed(siblings)]


def _fits(hashes: Sequence[bytes], count: int) -> bool:
    return len(hashes) == count and all(len(node) == 32 for node in hashes)
