"""Writing, building and signing agents, and the bases that they are built on."""
