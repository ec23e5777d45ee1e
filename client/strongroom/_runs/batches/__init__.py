"""Many tasks, with one outcome for each, in order."""
