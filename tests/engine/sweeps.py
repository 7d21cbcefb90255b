"""Parameters that only `make test-long` runs."""

import pytest


def long(*values):
    """One case: a value for each of the test's parameters."""
    return pytest.param(*values, marks=pytest.mark.long)
