"""The only part of the SDK that imports the host, for its code that reads and builds images.

That code is slow to load, so import these modules inside the function that needs them.
"""
