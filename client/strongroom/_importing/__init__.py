"""Adding a dataset from wherever its data is. Start reading at `adding`."""
