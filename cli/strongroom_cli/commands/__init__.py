"""A folder for each subject. `catalogue.py` says which module has which command.

A command imports what is slow to load, or is of the host package, only when it runs.
"""
