"""Replacing chosen columns with tokens on the owner's machine, and revealing them in results."""
