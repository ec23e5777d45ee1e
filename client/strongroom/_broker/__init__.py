"""Reaching a broker as one identity: its profile, the connection, and the log's witness."""
