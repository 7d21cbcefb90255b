"""Merge one commit onto a tree: by git, and by syntax where git gives up."""
