"""The first release's tables. Only databases that it made have them."""

revision = "1"
down_revision = None
