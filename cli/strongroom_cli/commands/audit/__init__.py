"""The log, receipts and quotes."""
