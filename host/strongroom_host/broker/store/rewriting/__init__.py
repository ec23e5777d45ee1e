"""Moves a table to new pages, which no deleted row was ever in, while others go on using it.

`VACUUM` would do that under one long lock. Here triggers keep a spare table up to date while it is
filled in short steps, and it then takes the table's name. A rewrite can be cut short anywhere: the
next one clears away what is left.
"""

SPARE = "spare_"  # begins the name of each table that is here only for a rewrite
