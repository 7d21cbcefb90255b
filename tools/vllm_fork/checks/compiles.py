"""Whether each Python file still compiles."""

from collections.abc import Iterator

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.pysource import compiling
from vllm_fork.pysource.compiling import CompileError
from vllm_fork.series.delta import FileDelta

AS_WRITTEN = "as-written"
"""The rule for a new patch that does not compile even on its own base."""


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each file that a change breaks, and a warning for one that was broken."""
    for file in change.unseen_files:
        error = compiling.find_error(file.after) if file.is_python else None
        if error and not compiling.find_error(file.before) and not _is_mended(change, file):
            yield _problem(file, error, AS_WRITTEN)
    for file in change.changed_python:
        error = compiling.find_error(file.after)
        if error is None:
            continue
        earlier = (old.after for old in change.old_python if old.path == file.path)
        if compiling.find_error(file.before):
            yield _unverified(file, error, "it does not compile without the patch either")
        elif any(map(compiling.find_error, earlier)):
            yield _unverified(file, error, "it did not compile on the old base either")
        else:
            yield _problem(file, error, "merged")


def _is_mended(change: Change, file: FileDelta) -> bool:
    """One mail of several may mend what an earlier one broke."""
    series = change.series
    return not compiling.find_error(series.repository.read(series.before, file.path) or b"")


def _problem(file: FileDelta, error: CompileError, rule: str) -> Finding:
    words = "no longer compiles" if file.old else "does not compile"
    message = f"it {words}: {error.message}"
    return Finding("compile", file.path, message, (error.message,), rule=rule, lines=(error.line,))


def _unverified(file: FileDelta, error: CompileError, reason: str) -> Finding:
    message = f"not verified, as {reason}: {error.message}"
    return Finding("unverified", file.path, message, (), Severity.WARNING, lines=(error.line,))
