"""An agent's project: which files and wheels it is made of, and uploading them."""
