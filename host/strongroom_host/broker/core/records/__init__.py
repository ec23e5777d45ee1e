"""The records in the authority, besides those that `strongroom_attestation.log.fold` makes.

An archived record no longer changes, and has moved from memory to the store's archive. `seq` orders
the records of one kind in lists.
"""

# Identifies a wrapped value: its kind, its owner, and anything else that makes it unique. The value
# can be unwrapped only with the same place. A place is never reused, so nobody can put an older
# value back.
Place = tuple[str | int, ...]
Problem = dict[str, str]  # an error's reason, message and hint
Ranges = tuple[tuple[int, int], ...]  # the first and the last number of each
