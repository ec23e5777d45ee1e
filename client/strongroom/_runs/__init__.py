"""Running agents: one call at a time, in a pool of sessions, or as a batch."""
