"""Carry a series from one upstream commit to another, and verify the result."""
