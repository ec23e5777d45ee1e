"""Adding, downloading and withdrawing a dataset's versions, and getting their keys."""
