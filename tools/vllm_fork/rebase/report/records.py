"""The report of a transaction. `as_json` gives its documented form."""

import enum
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from vllm_fork.checks.finding import Finding
from vllm_fork.gate.listed_tests import EntryChange
from vllm_fork.merge.note import Note
from vllm_fork.rebase.interdiff import Interdiff
from vllm_fork.rebase.picking import Outcome
from vllm_fork.rebase.replay import OverlayResult
from vllm_fork.rebase.surroundings import ClassChange
from vllm_fork.rebase.transaction import Transaction

FORMAT = 1


class State(enum.StrEnum):
    CHECKED = "checked"
    LANDED = "landed"
    STOPPED = "stopped"


class Cause(enum.StrEnum):
    REWRITTEN = "rewritten"
    DELETED = "deleted"
    ADOPTED = "adopted"
    BROKEN = "broken"
    DEPENDENT = "dependent"


@dataclass(frozen=True)
class StopReport:
    cause: Cause
    detail: str
    next: str


@dataclass(frozen=True)
class NewLocation:
    """Where one name of a deleted file has gone."""

    name: str
    paths: list[str]
    sure: bool
    """Whether an import or a caller leads there. If not, the paths only have the same name."""
    renamed: str | None = None
    """Its new name, if it has one."""


@dataclass(frozen=True)
class ConflictReport:
    path: str
    reasons: Sequence[str]
    is_upstreams: bool = False
    """Whether the other side of it is upstream's doing, and not another patch's."""
    diff: str = ""
    """The other side's change."""
    commits: Sequence[tuple[str, str]] = ()
    """Each one's id and subject, newest first."""
    names: Sequence[NewLocation] = ()


@dataclass(frozen=True)
class PatchReport:
    name: str
    subject: str
    outcome: Outcome
    is_new: bool = False
    stop: StopReport | None = None
    effect: Interdiff | None = None
    changed_around: Sequence[str] = ()
    notes: Sequence[Note] = ()
    conflicts: Sequence[ConflictReport] = ()
    problems: Sequence[Finding] = ()
    warnings: Sequence[Finding] = ()
    """The weightiest first."""
    classes: Sequence[ClassChange] = ()
    needs: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    transaction: Transaction
    stops: bool
    """Whether this series needs a person."""
    state: State
    patches: Sequence[PatchReport]
    overlay: OverlayResult
    tests: Sequence[EntryChange]
    start_command: str | None = None
    """In a trial: the command that would do it."""
    others: "Sequence[Report]" = ()
    """Those of the transaction's other series."""

    @property
    def parts(self) -> "list[Report]":
        return [self, *self.others]

    @property
    def is_complete(self) -> bool:
        return not any(part.stops for part in self.parts)

    @property
    def stopped_patch(self) -> PatchReport | None:
        return next((patch for patch in self.patches if patch.outcome.stops), None)

    @property
    def adds_nothing(self) -> bool:
        """Whether it was given new patches, and has dropped them all."""
        new = [patch.outcome for part in self.parts for patch in part.patches if patch.is_new]
        return bool(new) and all(outcome in (Outcome.MERGED, Outcome.SKIPPED) for outcome in new)


def as_json(report: Report) -> dict[str, object]:
    transaction, overlay = report.transaction, report.overlay
    document: dict[str, object] = {
        "format": FORMAT,
        "command": transaction.command,
        "series": transaction.series,
        "from": transaction.source.describe(),
        "to": transaction.target.describe(),
        "ok": report.is_complete,
        "state": report.state,
        "patches": list(map(_patch, report.patches)),
        "overlay": {
            "problems": _findings(overlay.problems),
            "warnings": _findings(overlay.warnings),
            "fixed": _findings(overlay.fixed),
        },
        "tests": list(map(asdict, report.tests)),
    }
    if transaction.variant:
        document["variant"] = transaction.variant.carry_options
    if report.others:
        document["others"] = list(map(as_json, report.others))
    return document


def _patch(patch: PatchReport) -> dict[str, object]:
    effect = None
    if patch.effect:
        effect = {"same": patch.effect.is_same, **asdict(patch.effect)}
        effect["changed_around"] = patch.changed_around
    return {
        "name": patch.name,
        "subject": patch.subject,
        "outcome": patch.outcome,
        "stop": patch.stop and asdict(patch.stop),
        "effect": effect,
        "resolutions": [asdict(note) | {"fix": None} for note in patch.notes],
        "conflicts": list(map(_conflict, patch.conflicts)),
        "problems": _findings(patch.problems),
        "warnings": _findings(patch.warnings),
        "classes": list(map(asdict, patch.classes)),
        "needs": list(patch.needs),
    }


def _conflict(conflict: ConflictReport) -> dict[str, object]:
    return {
        "path": conflict.path,
        "reasons": conflict.reasons,
        "upstream_diff": conflict.diff,
        "upstream_commits": [{"id": id_, "subject": subject} for id_, subject in conflict.commits],
        "names": [{"name": n.name, "paths": n.paths, "sure": n.sure} for n in conflict.names],
    }


def _findings(findings: Sequence[Finding]) -> list[dict[str, object]]:
    keys = "kind", "path", "where", "detail", "fix"
    return [{key: getattr(finding, key) for key in keys} for finding in findings]
