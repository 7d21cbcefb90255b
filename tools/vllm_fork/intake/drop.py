"""`drop`: take a patch out of its series."""

import difflib
from pathlib import Path, PurePosixPath

from vllm_fork import console
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake.sources import unnumbered
from vllm_fork.patchset import series, transaction
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import job, plan, report, sequencer
from vllm_fork.rebase.carry import Decision
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.series import membership, patch_files, stack
from vllm_fork.series.patch_files import FileUpdates
from vllm_fork.sync import store

_REFUSALS = {
    "drop": (
        "dropped",
        "Drop or change that first, or do both with `git rebase -i` in `vllm-fork edit`.",
    ),
    "park": (
        "parked",
        "Park or change that first. If it is code that only this patch calls, add --no-verify.",
    ),
}


def drop(fork: Fork, series_name: str, given: str, *, auto: bool, verify: bool) -> list[str]:
    """Remove a patch from its series, and return a line for each file changed."""
    with fork.locked():
        pin, folder = fork.pin(series_name), fork.patchset / series_name
        sequencer.require_ready(fork, series_name)
        listing = Series(series_name, (folder / series.LISTING).read_bytes(), [])
        names = series.listed(listing.listing)
        parked = series.parked_in(folder)
        name, repository = find_name(given, names + parked), store.ensure(pin)
        if name in parked:
            return _remove_parked(fork, fork.series(series_name), name)
        try:
            stack.apply(repository, pin, fork.series(series_name))
        except ForkError:
            damaged = _not_applying(repository, pin, folder, names)
            if not damaged:  # The fault is in the folder as a whole.
                raise
            rest = [each for each in names if each != name]
            still_damaged = _not_applying(repository, pin, folder, rest)
            if verify and name not in damaged:
                raise _unverifiable(name, damaged, still_damaged) from None
            if still_damaged:
                console.warn(f"these patches do not apply without it:{itemize(still_damaged)}")
            return _remove(fork, listing, name, rest)

        task = RebaseJob("drop", pin, pin, job.origin(fork, series_name), auto=auto, verify=verify)
        task.decisions[name] = Decision()
        return take_out(fork, task, name)


def take_out(fork: Fork, task: RebaseJob, name: str) -> list[str]:
    """Land a job that drops or parks one patch, or raise if the rest depends on that patch."""
    made = plan.make(fork, task, trial=False)
    document = report.of(made)
    entries = [(p["name"], r) for p in document["patches"] for r in report.patch_lines(document, p)]
    entries += [("the overlay", entry) for entry in report.overlay_lines(document)]
    if not made.is_complete:
        reasons = [f"{n}: {r.text}" for n, r in entries if r.label in ("conflict", "problem")]
        done, remedy = _REFUSALS[task.command]
        raise CheckFailed(
            f"{name} is not {done}, because the rest depends on it:{itemize(reasons)}", remedy
        )
    changes = sequencer.changes_for(fork, made)
    lines = patch_files.describe(fork, changes)
    task.decisions.clear()
    sequencer.land(fork, task, changes)
    return lines + [f"{n}: {r.text}" for n, r in entries if r.label in ("auto", "problem")]


def _not_applying(repository: Repository, pin: Pin, folder: Path, names: list[str]) -> list[str]:
    """Apply the patches in turn, and return those that are missing, malformed or stale."""
    tree, failed = pin.commit, []
    with stack.scratch_index(repository) as index:
        for name in names:
            try:
                tree = index.apply(tree, series.read_patch(folder, name).diff)
            except ForkError:
                failed.append(name)
    return failed


def _unverifiable(name: str, damaged: list[str], still_damaged: list[str]) -> CheckFailed:
    if dependents := [each for each in still_damaged if each not in damaged]:
        cause = f"{name} is not dropped, because these apply only with it:{itemize(dependents)}\n"
        cause += "Nor can they be fitted to its absence while these do not apply:"
    else:
        cause = f"{name} is not dropped. What needs it cannot be found while these do not apply:"
    return CheckFailed(
        cause + itemize(damaged), "Mend or drop those first. --no-verify drops it unchecked."
    )


def _remove(fork: Fork, listing: Series, name: str, rest: list[str]) -> list[str]:
    """Delete a patch and its line, and leave the others as they are."""
    changes: FileUpdates = {f"{listing.name}/{series.LISTING}": listing.relisted(rest)}
    if (fork.patchset / listing.name / name).is_file() and "/" not in name:
        changes[f"{listing.name}/{name}"] = None
    return _write(fork, listing.name, changes)


def _remove_parked(fork: Fork, current: Series, name: str) -> list[str]:
    rest = current.patches
    listing = current.unpark(name).relisted([each.name for each in rest])
    parked = tuple(each for each in current.parked if each.name != name)
    without = Series(current.name, listing, rest, parked)
    return _write(fork, current.name, patch_files.difference(current, without))


def _write(fork: Fork, series_name: str, changes: FileUpdates) -> list[str]:
    changes = membership.with_features(fork, series_name, changes)
    lines = patch_files.describe(fork, changes)
    sequencer.keep_copies(fork, changes)
    transaction.commit(fork.patchset, changes)
    return lines


def find_name(given: str, names: list[str]) -> str:
    """Return the patch that a user means: by its path, its name, or that without the suffix."""

    def stem(name: str) -> str:
        return name.removesuffix(".patch").removesuffix(".diff")

    wanted = PurePosixPath(given).name
    for form in (str, stem, lambda name: patch_files.claim_name(unnumbered(stem(name)), set())):
        if len(found := [name for name in names if form(name) == form(wanted)]) == 1:
            return found[0]
    close = difflib.get_close_matches(wanted, names, n=1)
    raise ForkError(
        f"The series has no patch {given}{f'; did you mean {close[0]}?' if close else '.'}",
        "`vllm-fork status` lists the patches.",
    )
