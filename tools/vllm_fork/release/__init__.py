"""Assemble a release from wheels and the gate's verdicts on them."""
