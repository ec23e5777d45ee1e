"""Scanning, reading and rebuilding images with the host's code, which is slow to load."""
