"""Whether source compiles on the Pythons that a wheel is for, which need not include ours.

Our own compiler has the last word where it can. Ruff knows the grammar of the other versions.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruff.__main__ import find_ruff_bin

from vllm_fork import process
from vllm_fork.process import CommandFailed

PYTHONS = range(9, 100)
"""Every Python 3 that may be asked about, by its minor version."""

_OURS = sys.version_info.minor
_NEWEST_GRAMMAR = 14
# Beside its syntax errors, these rules are what the compiler refuses, such as a stray `return`.
_RULES = "F404,F407,F62,F701,F702,F704,F706,F707,PLE0115,PLE0117,PLE0118,PLE1142"
_RUFF = ("check", "--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", "--quiet")


@dataclass(frozen=True)
class CompileError:
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.message} (line {self.line})"


def find_error(source: bytes, pythons: Sequence[int] = PYTHONS) -> CompileError | None:
    """Return the first error in source that none of these Pythons can compile."""
    newest, error = max(pythons), _compile(source)
    if error is None and newest >= _OURS:
        return None
    (here,), (there,) = (grammar_errors([source], minor) for minor in (_OURS, newest))
    if here == there:  # The version makes no difference.
        return error
    return next(iter(there), None)


def grammar_errors(sources: Sequence[bytes], minor: int) -> list[list[CompileError]]:
    """Return the errors that Python 3.`minor` would find in each source, according to ruff.

    It finds none if a source is nested too deeply for it.
    """
    errors: list[list[CompileError]] = [[] for _ in sources]
    target = f"--target-version=py3{min(minor, _NEWEST_GRAMMAR)}"
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
        for number, source in enumerate(sources):
            Path(folder, f"{number}.py").write_bytes(source)
        options = (target, f"--select={_RULES}", "--output-format=json")
        try:
            report = process.run([find_ruff_bin(), *_RUFF, *options, "."], env={}, cwd=Path(folder))
        except CommandFailed as failure:
            if "overflowed its stack" not in failure.output:
                raise
            return errors
    for item in json.loads(report):
        error = CompileError(item["location"]["row"], item["message"])
        errors[int(Path(item["filename"]).stem)].append(error)
    return errors


def _compile(source: bytes) -> CompileError | None:
    """Parsing is not enough: a repeated keyword argument, for one, passes it."""
    if b"\0" in source:
        return CompileError(source.count(b"\n", 0, source.index(b"\0")) + 1, "it has a null byte")
    with warnings.catch_warnings(action="ignore"):
        try:
            compile(source, "<source>", "exec", dont_inherit=True)
        except SyntaxError as error:
            return CompileError(error.lineno or 1, error.msg)
        except (RecursionError, MemoryError):
            return CompileError(1, "it is nested too deeply for the compiler")
        except ValueError as error:
            return CompileError(1, str(error))
    return None
