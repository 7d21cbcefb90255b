"""The transaction over a stack of patches, and the commands that are programs over it."""
