"""Finding out which wheels and local packages an agent needs, and fetching the wheels."""
