"""Reading the log, and checking receipts and bundles."""
