"""Running agents, and what a run leaves."""
