"""Datasets and secrets."""
