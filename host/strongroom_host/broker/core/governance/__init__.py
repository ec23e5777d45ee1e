"""Changes that people make: grants, requests, owners, quorums, retention and the stop button."""
