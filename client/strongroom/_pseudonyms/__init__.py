"""Replacing chosen columns with tokens, on the owner's machine. Start reading at `hiding`."""
