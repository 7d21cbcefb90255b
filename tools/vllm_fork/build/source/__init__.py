"""`build --from-source`: compile what a splice cannot carry, with upstream's own build."""
