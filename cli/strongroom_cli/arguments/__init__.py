"""Reading what is typed: options that commands share, files, keys, names and times."""
