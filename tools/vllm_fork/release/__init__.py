"""Assemble a release from a wheel that has passed the gate."""
