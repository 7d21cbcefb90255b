"""The package index: the user's settings for it, verified downloads, and installs through uv."""
