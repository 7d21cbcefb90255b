"""The gate's verdict on one wheel, on one kind of hardware."""

import itertools
import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vllm_fork.errors import ForkError
from vllm_fork.gate import comparison
from vllm_fork.gate.comparison import Case, Standing
from vllm_fork.gate.options import Options
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.settings import Settings, covers

FORMAT = 1
VERDICT, SUMMARY, JUNIT = "verdict.json", "summary.md", "junit.xml"

Verdict = dict[str, Any]

_UNREMARKABLE = (Standing.PASSED, Standing.PASSED_ON_OURS, Standing.SKIPPED)
_KEYS = {
    *("passed", "objections", "wheel", "hardware", "settings", "passed_on_both"),
    *("counts", "files", "unreached", "excluded", "tests"),
}


def of(
    every: list[Case], selection: Selection, settings: Settings, options: Options, subject: Verdict
) -> Verdict:
    objections = list(comparison.objections(every, selection, settings, options.quick))
    suites = sorted({case.job.suite for case in every})

    def describe(case: Case) -> dict[str, object]:
        reasons = [why for entry, why in settings.differences.items() if covers(entry, case.name)]
        return {
            "suite": case.job.suite,
            "test": case.name,
            "standing": case.standing.value,
            "stock": case.stock and case.stock.outcome,
            "ours": case.ours.outcome,
            "message": reasons[0] if case.standing is Standing.INTENDED else case.ours.message,
        }

    return {
        "format": FORMAT,
        "passed": not objections,
        "objections": objections,
        "partial": options.partial,
        **subject,
        "settings": settings.digest,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "passed_on_both": len(comparison.passing_on_both(every)),
        "counts": {s: Counter(c.standing.value for c in every if c.job.suite == s) for s in suites},
        "files": selection.reasons,
        "unreached": comparison.unreached(every, selection),
        "excluded": settings.excluded,
        "tests": [describe(c) for c in every if c.standing not in _UNREMARKABLE],
    }


def folder(dist: Path, wheel_sha256: str, on_gpu: bool, partial: bool) -> Path:
    """Where a verdict goes. A partial run has its own folder, so it never replaces a whole one."""
    name = f"{wheel_sha256[:16]}-{'gpu' if on_gpu else 'cpu'}"
    return dist / "gate" / (f"{name}-partial" if partial else name)


def about(dist: Path, wheel_sha256: str) -> list[Verdict]:
    """Every verdict in `dist` that is bound to these bytes."""
    found = []
    for on_gpu, partial in itertools.product((False, True), repeat=2):
        file = folder(dist, wheel_sha256, on_gpu, partial) / VERDICT
        if file.exists():
            try:
                verdict = json.loads(file.read_bytes())
                is_whole = verdict.keys() >= _KEYS and isinstance(verdict["passed"], bool)
                if verdict["format"] != FORMAT or not is_whole:
                    raise ValueError
                verdict.setdefault("partial", [])
                found += [verdict] if verdict["wheel"]["sha256"] == wheel_sha256 else []
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ForkError(
                    f"{file} is damaged, or was written by a newer vllm-fork.",
                    "Upgrade vllm-fork, or run the gate again.",
                ) from None
    return found
