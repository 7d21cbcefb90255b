"""`park` and `unpark`: keep a patch in the patchset and out of the wheel, and bring it back."""

from vllm_fork.errors import CheckFailed, ForkError
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import drop, sequencer
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.transaction import Options, Transaction
from vllm_fork.series import patch_names


def park(fork: Fork, series_name: str, given: str, reason: str, options: Options) -> list[str]:
    """Park a patch and those that depend on it. Return a line for each file changed."""
    with fork.locked():
        pin, series = fork.pin(series_name), fork.series(series_name)
        sequencer.require_ready(fork, series_name)
        name = patch_names.find_in(series, given)
        if series.find_parked(name):
            raise ForkError(f"{name} is parked already.", "`vllm-fork unpark` brings it back.")
        transaction = Transaction.begin(fork, "park", pin, options)
        transaction.replay(series)
        transaction.park(name, reason)
        refusal = CheckFailed(
            f"{name} is not parked, because the rest depends on it",
            "Change that first. If it is code that only this patch calls, add --no-verify.",
        )
        return drop.land_or_refuse(fork, transaction, refusal)


def unpark(fork: Fork, series_name: str, given: str, options: Options) -> Report:
    """Merge a parked patch onto its series, and those that were parked with it."""
    with fork.locked():
        pin, series = fork.pin(series_name), fork.series(series_name)
        sequencer.require_ready(fork, series_name)
        name = patch_names.find_in(series, given)
        if (parked := series.find_parked(name)) is None:
            raise ForkError(f"{name} is not parked.", "`vllm-fork status` lists those that are.")
        if missing := [needed for needed in parked.needs if series.find_parked(needed)]:
            raise CheckFailed(
                f"{name} depends on {' and '.join(missing)}, and comes back with that.",
                f"Run `vllm-fork unpark {missing[0]}`.",
            )
        transaction = Transaction.begin(fork, "unpark", pin, options)
        transaction.source = parked.pin
        for returning in _with_dependents(series, name):
            transaction.push_parked(returning)
        return sequencer.run(fork, transaction)


def _with_dependents(series: Series, name: str) -> list[str]:
    """A parked patch and each that waits for no other, in the order that they had."""
    needs = {parked.name: set(parked.needs) for parked in series.parked}
    group, size = {name}, 0
    while size != len(group):
        size = len(group)
        group |= {
            other
            for other, needed in needs.items()
            if needed & group and needed & needs.keys() <= group
        }
    for member in sorted(group):
        series = series.unpark(member)
    return [patch.name for patch in series.patches if patch.name in group]
