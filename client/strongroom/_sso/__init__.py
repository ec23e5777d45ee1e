"""Single sign-on: getting a token from a provider, and a certificate for it from the broker."""
