"""Storing and evaluating policies, the counters that they test, and explaining refusals."""
