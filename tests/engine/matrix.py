"""Run a few cases of a matrix by default, and the others in `make test-long`."""

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def sample(cases, *usual):
    """Parameters for all `cases`, each a value or a tuple. Those not among `usual` are long."""
    cases = list(cases)
    assert all(case in cases for case in usual), usual
    return [
        case if case in usual else long(*case) if isinstance(case, tuple) else long(case)
        for case in cases
    ]


def selected(request, parameter):
    """The values of that parameter in the tests of this run that use the requesting fixture."""
    return {
        item.callspec.params[parameter]
        for item in request.session.items
        if item.path == request.path and request.fixturename in item.fixturenames
    }
