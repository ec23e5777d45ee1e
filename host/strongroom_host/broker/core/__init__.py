"""The authority (the broker's trusted state, kept in memory) and every decision.

Nothing here does I/O, reads a clock or holds a stored key. A function is given a `Transaction`: its
own copy of the authority, an actor and a time. It either raises a refusal, or records in the
transaction what to log, change and store. Its return value is sent only after the store has
committed all of that.
"""
