"""Where an upload's data comes from: a folder, a bucket, a command, a stream or a DataFrame."""
