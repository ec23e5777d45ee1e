"""The keys of PostgreSQL's advisory locks. They share one space, so all are listed here."""

WRITING = 1937011311  # for each commit. The first release took it too, so it must not change
SERVING = 1937011312  # for as long as a sealed broker serves
REWRITING = 1937011313  # while a table is rewritten after a destruction
