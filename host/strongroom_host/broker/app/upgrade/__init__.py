"""Imports the tables of a release that had no authority. It believes them, this once."""
