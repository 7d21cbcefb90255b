"""Make the report of a plan."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from vllm_fork.checks import ranking, upstreamed
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.merge.note import Note
from vllm_fork.patchset.config import VLLM
from vllm_fork.rebase import interdiff
from vllm_fork.rebase.picking import Outcome, Pick
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.replay import OverlayResult
from vllm_fork.rebase.report import diagnosis
from vllm_fork.rebase.report.records import Cause, PatchReport, Report, State, StopReport
from vllm_fork.rebase.surroundings import Surroundings
from vllm_fork.rebase.transaction import Origin


def of_trial(plan: Plan, start_command: str) -> Report:
    """Return the report on every patch of a plan that is not carried out."""
    patches = [_patch(plan, pick, start_command) for pick in plan.picks]
    others = [of_trial(other, start_command) for other in plan.others]
    report = _report(plan, State.CHECKED, patches, plan.overlay)
    return replace(report, start_command=start_command, others=others)


def of_run(plan: Plan) -> Report:
    """Return the report of a plan that lands, or stops at the first patch that needs a person."""
    state = State.STOPPED
    if plan.is_complete:
        state = State.CHECKED if plan.transaction.variant else State.LANDED
    reports, has_stopped = [], False
    for part in plan.parts:
        patches = []
        for pick in part.picks:
            waiting = PatchReport(pick.name, pick.patch.description.subject, Outcome.WAITING)
            patches.append(waiting if has_stopped else _patch(part, pick, None))
            has_stopped |= pick.outcome.stops
        overlay = OverlayResult() if has_stopped else part.overlay
        reports.append(_report(part, state, patches, overlay))
        has_stopped |= part.stops
    return replace(reports[0], others=reports[1:])


def _report(plan: Plan, state: State, patches: list[PatchReport], overlay: OverlayResult) -> Report:
    overlay = replace(overlay, findings=[*overlay.problems, *ranking.ranked(overlay.warnings)])
    return Report(plan.transaction, plan.stops, state, patches, overlay, plan.progress.gate.changes)


def _patch(plan: Plan, pick: Pick, start_command: str | None) -> PatchReport:
    attempt, original = pick.attempt or pick, pick.original
    around = plan.progress.surroundings.get(pick.name, Surroundings())
    warnings = [*original.step.warnings, *attempt.warnings, *_after_conflict(plan, pick)]
    report = PatchReport(
        pick.name,
        pick.patch.description.subject,
        pick.outcome,
        is_new=original.step.origin is Origin.NEW,
        changed_around=[str(definition) for definition in around.definitions],
        notes=_notes(plan, attempt),
        problems=attempt.problems,
        classes=around.classes,
        needs=attempt.needs,
    )
    if pick.tree != pick.parent and not pick.conflicts:
        report = replace(report, effect=interdiff.compare(original.files, pick.files))
    if attempt.conflicts:
        target = plan.transaction.target.commit
        warnings += upstreamed.compare(original.repository, original.files, original.base, target)
    if attempt.outcome.stops or pick.attempt:
        why = diagnosis.diagnose(attempt, warnings, plan.picks, plan.transaction.target)
        stop = StopReport(why.cause, why.sentence, _advice(plan, pick, why.cause, start_command))
        report = replace(report, stop=stop, conflicts=why.conflicts)
    return replace(report, warnings=ranking.ranked(warnings))


def _notes(plan: Plan, pick: Pick) -> Sequence[Note]:
    """A merge by syntax calls the other side upstream. In a file that upstream left, it is not."""
    repository = plan.index.repository
    commits = pick.original.pin.commit, plan.transaction.target.commit
    notes = []
    for note in pick.notes:
        old, new = (repository.read(commit, note.path) for commit in commits)
        if note.path and old == new:
            note = replace(note, detail="merged by syntax with what the other patches do there")
        notes.append(note)
    return list(dict.fromkeys(notes))


def _after_conflict(plan: Plan, pick: Pick) -> list[Finding]:
    if pick.outcome in (Outcome.CLEAN, Outcome.RESOLVED):
        return []
    incomplete = []
    for earlier in plan.picks:
        if earlier is pick:
            break
        if earlier.conflicts:
            incomplete.append(earlier.name)
    if not incomplete:
        return []
    message = f"judged without the conflicting files of {', '.join(incomplete[-3:])}"
    return [Finding("after-conflict", "", message, tuple(incomplete), Severity.WARNING)]


def _advice(plan: Plan, pick: Pick, cause: Cause, start_command: str | None) -> str:
    series, name = plan.transaction.series, shlex.quote(pick.name)
    option = "" if series == VLLM else f" --series {series}"
    fix = f"fix it in work/{series}, `git add` it, and run `vllm-fork rebase --continue`"
    drop = "`vllm-fork rebase --skip`"
    if start_command is not None:
        fix = f"run `{start_command}`, and fix it at the stop"
    elif pick.outcome is Outcome.PARKED:
        parked = [other.name for other in plan.picks if other.outcome is Outcome.PARKED]
        first = next((needed for needed in pick.needs if needed in parked), None)
        fix = f"run `vllm-fork unpark{option} {name}`, and fix it at the stop"
        if first:
            fix = f"nothing; it comes back with {first}"
    if plan.transaction.variant:
        drop = "`--without` its feature"
    elif pick.original.step.origin is Origin.NEW and start_command is not None:
        drop = "leaving it out"
    elif start_command is not None or pick.outcome is Outcome.PARKED:
        drop = f"`vllm-fork drop{option} {name}`"
    if cause is Cause.ADOPTED:
        return f"compare the two; {drop} drops the patch, or else {fix}"
    if cause is Cause.DELETED or (pick.tree == pick.parent and pick.outcome is Outcome.FAILED):
        return f"{fix}; or {drop}, if it is obsolete"
    return fix
