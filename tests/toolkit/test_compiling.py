"""Nothing gets into the patchset or the wheel that Python cannot compile."""

import pytest

from vllm_fork.pysource.compiling import find_error

NEWER = b'greeting = t"hello"\n'  # From Python 3.14 on.


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (b"a = 1\nb = (\nc = 3\n", 2),
        (b"\nf(a=1, a=2)\n", 2),
        (b"\n\nreturn\n", 3),
        (b"if a:\n\tb\n        c\n", 3),
        (b"a = 1\n\0", 2),
        (b"a = 1\nb = '\xe9'\n", 2),
        (b"z = 1" + b"+1" * 100_000, 1),
        (NEWER + b"return\n", 2),
        (NEWER + b"a = = 1\n", 2),
    ],
    ids=range(9),
)
def test_an_error_has_its_line(source, line):
    assert find_error(source).line == line


@pytest.mark.parametrize(
    "source", [b"", b"\xef\xbb\xbfa = 1\r\n", b"# coding: latin-1\na = '\xe9'", b"a = '\\d' is 1"]
)
def test_source_as_people_save_it(source):
    assert find_error(source) is None


def test_the_wheels_pythons_decide_and_not_ours():
    assert find_error(NEWER, [13, 14]) is None
    assert find_error(NEWER, [12, 13]).line == 1
    ours_compiles = b"try: ...\nexcept* OSError: ...\n"
    assert find_error(ours_compiles, [10, 11]) is None
    assert find_error(ours_compiles, [9, 10]).line == 2
