"""What parking and unparking do to a series when a transaction lands."""

from vllm_fork.patchset.parked import ParkedPatch
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import dependencies
from vllm_fork.rebase.picking import Outcome, Pick
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.transaction import Origin
from vllm_fork.series import delta


def apply(plan: Plan) -> Series:
    """Return the series with the plan's patches parked or unparked, and their files as they are."""
    series = plan.current.series
    parked = {pick.name for pick in plan.picks if pick.outcome is Outcome.PARKED}
    for pick in plan.picks:
        was_parked = pick.original.step.origin is Origin.PARKED
        if was_parked and pick.name not in parked:
            series = series.unpark(pick.name)
        elif pick.name in parked and not was_parked:
            needs = tuple(name for name in pick.needs if name in parked)
            series = series.park(_record(plan, pick, needs))
    return series


def _record(plan: Plan, pick: Pick, needs: tuple[str, ...]) -> ParkedPatch:
    """The record names no remote but the fork's own, which every clone can reach."""
    original, target, repository = pick.original, plan.transaction.target, plan.index.repository
    pin = original.pin if original.pin.git in (None, target.git) else target
    paths = _relevant_paths(pick)
    changes = repository.changes(pin.commit, original.base)
    tree = plan.index.put(pin.commit, {c.path: c.new for c in changes if c.path in paths})
    base = repository.run("diff-tree", "-p", "-U1", "--binary", "--full-index", pin.commit, tree)
    reason = original.step.reason
    if needs:
        reason = f"It depends on {' and '.join(needs)}."
    elif pick.attempt:
        reason = plan.transaction.stop_reason
    return ParkedPatch.of(pick.patch, reason, pin, base, needs)


def _relevant_paths(pick: Pick) -> set[str]:
    """The files that the patch edits, under any name, and those that define what it uses."""
    original = pick.original
    repository, words = original.repository, dependencies.used_words(original.files)
    paths = {path for file in original.files for path in (file.old_path, file.path)}
    for file in delta.between(repository, original.pin.commit, original.base):
        if words & dependencies.offered_names(file):
            paths |= {file.old_path, file.path}
    return paths | delta.renamed(repository, original.base, pick.parent, paths)
