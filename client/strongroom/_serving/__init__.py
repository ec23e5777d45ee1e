"""Keeping sessions open, and sending each call to one of them."""
