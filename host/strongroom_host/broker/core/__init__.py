"""The authority, and every decision. Nothing here does I/O, reads a clock or holds a stored key.

A function here is given a `Transaction`: its own copy of the authority, an actor and a time. It
raises a refusal, or leaves in the transaction what is to be logged, changed and kept. What it
returns is sent only once the store has committed all of that.
"""
