"""`init` and `workflows`: the files with which a fork starts."""
