"""Start a fork, and bring patches into a series or take them out."""
