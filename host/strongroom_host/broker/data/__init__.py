"""What the core decides about, but does not hold: files, their keys, and what runs left.

These functions load what a decision needs, have the core make it, and then open what it let out.
"""
