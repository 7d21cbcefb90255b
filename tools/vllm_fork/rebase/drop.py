"""`drop`: take a patch out of its series."""

from pathlib import Path

from vllm_fork import console
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.patchset import backups, pending, series
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import landing, plan, sequencer
from vllm_fork.rebase.report import collect, wording
from vllm_fork.rebase.transaction import Options, Transaction
from vllm_fork.series import membership, patch_files, stack
from vllm_fork.series.patch_files import FileUpdates
from vllm_fork.series.patch_names import find_name
from vllm_fork.sync import store


def drop(fork: Fork, series_name: str, given: str, options: Options) -> list[str]:
    """Remove a patch from its series, and return a line for each file changed."""
    with fork.locked():
        pin, folder = fork.pin(series_name), fork.patchset / series_name
        sequencer.require_ready(fork, series_name)
        listing = Series(series_name, (folder / series.LISTING).read_bytes(), [])
        names, parked = series.listed(listing.listing), series.parked_in(folder)
        name, repository = find_name(given, names + parked), store.ensure(pin)
        if name in parked:
            return _remove_parked(fork, fork.series(series_name), name)
        try:
            current = stack.apply(repository, pin, fork.series(series_name))
        except ForkError:
            if not (damaged := _not_applying(repository, pin, folder, names)):
                raise  # The fault is in the folder as a whole.
            return _remove_among_damaged(fork, listing, name, damaged, options)

        transaction = Transaction.begin(fork, "drop", pin, options)
        transaction.replay(current.series)
        transaction.delete(name)
        refusal = CheckFailed(
            f"{name} is not dropped, because the rest depends on it",
            "Drop or change that first, or do both with `git rebase -i` in `vllm-fork edit`.",
        )
        return land_or_refuse(fork, transaction, refusal)


def land_or_refuse(fork: Fork, transaction: Transaction, refusal: CheckFailed) -> list[str]:
    """Land a transaction that may not stop. Return a line for each file and each remark."""
    with plan.make(fork, transaction) as planned:
        report = collect.of_trial(planned, "")
        if not planned.is_complete:
            raise CheckFailed(
                f"{refusal.cause}:{itemize(wording.obstacles(report))}", refusal.remedy
            )
        changes = landing.all_changes(fork, planned)
    lines = patch_files.describe(fork, changes)
    sequencer.land(fork, transaction, changes)
    return lines + wording.remarks(report)


def _remove_among_damaged(
    fork: Fork, listing: Series, name: str, damaged: list[str], options: Options
) -> list[str]:
    pin = fork.pin(listing.name)
    rest = [other for other in series.listed(listing.listing) if other != name]
    still_damaged = _not_applying(store.ensure(pin), pin, fork.patchset / listing.name, rest)
    if options.verify and name not in damaged:
        raise _unverifiable(name, damaged, still_damaged) from None
    if still_damaged:
        console.warn(f"these patches do not apply without it:{itemize(still_damaged)}")
    return _remove(fork, listing, name, rest)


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
    if dependents := [other for other in still_damaged if other not in damaged]:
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
    listing = current.unpark(name).relisted([patch.name for patch in rest])
    parked = tuple(other for other in current.parked if other.name != name)
    without = Series(current.name, listing, rest, parked)
    return _write(fork, current.name, patch_files.difference(current, without))


def _write(fork: Fork, series_name: str, changes: FileUpdates) -> list[str]:
    changes = membership.with_features(fork, series_name, changes)
    lines = patch_files.describe(fork, changes)
    backups.keep_files(fork, changes)
    pending.commit(fork.patchset, changes)
    return lines
