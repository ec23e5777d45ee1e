"""Policies as stored, asking them, the counters that they test, and explaining a refusal."""
