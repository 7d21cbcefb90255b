"""The order in which warnings deserve a look."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from vllm_fork.checks.finding import Finding

_KINDS = (
    *("undefined", "import", "field", "fuzz"),  # The code is wrong, or may be in the wrong place.
    *("signature", "override", "attribute", "type"),  # It may fail when it runs.
    *("unverified", "seems-merged", "renamed", "duplicate", "after-conflict"),
)


def ranked(warnings: Iterable[Finding]) -> list[Finding]:
    """Return warnings with the weightiest first, and those about tests last."""

    def rank(warning: Finding) -> tuple[bool, int]:
        return is_about_tests(warning), _KINDS.index(warning.kind) if warning.kind in _KINDS else 0

    return sorted(warnings, key=rank)


def is_about_tests(finding: Finding) -> bool:
    """Return whether a finding is in a test or a benchmark, which no wheel has."""
    return PurePosixPath(finding.path).parts[:1] in (("tests",), ("benchmarks",))
