"""Who keeps the master key."""
