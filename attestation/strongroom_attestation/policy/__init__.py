"""Cedar policy: what it is asked, what it decides, and why. See docs/reference/grants.md."""
