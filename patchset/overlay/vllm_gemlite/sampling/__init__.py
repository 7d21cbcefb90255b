"""Sampling parameters that would otherwise end the engine."""
