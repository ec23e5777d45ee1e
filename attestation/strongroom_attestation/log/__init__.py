"""The transparency log: RFC 9162 proofs under C2SP checkpoints. See docs/reference/formats.md."""
