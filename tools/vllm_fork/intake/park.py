"""`park` and `unpark`: keep a patch in the patchset and out of the wheel, and bring it back."""

from vllm_fork.errors import ForkError
from vllm_fork.intake import drop
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import job, sequencer
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.plan import Plan


def park(
    fork: Fork, series_name: str, given: str, reason: str, *, auto: bool, verify: bool
) -> list[str]:
    """Park a patch, and return a line for each file changed."""
    with fork.locked():
        pin, series = fork.pin(series_name), fork.series(series_name)
        sequencer.require_ready(fork, series_name)
        name = _find(series, given)
        if series.find_parked(name):
            raise ForkError(f"{name} is parked already.", "`vllm-fork unpark` brings it back.")
        task = RebaseJob("park", pin, pin, job.origin(fork, series_name), auto=auto, verify=verify)
        task.parked[name] = reason
        return drop.take_out(fork, task, name)


def unpark(fork: Fork, series_name: str, given: str, *, auto: bool, verify: bool) -> Plan:
    """Merge a parked patch onto its series. Return the plan, which has landed or stopped."""
    with fork.locked():
        pin, series = fork.pin(series_name), fork.series(series_name)
        sequencer.require_ready(fork, series_name)
        name = _find(series, given)
        if (parked := series.find_parked(name)) is None:
            raise ForkError(f"{name} is not parked.", "`vllm-fork status` lists those that are.")
        origin = job.origin(fork, series_name)
        task = RebaseJob("unpark", parked.pin, pin, origin, [parked.patch], False, auto, verify)
        return sequencer.advance(fork, task)


def _find(series: Series, given: str) -> str:
    names = [each.name for each in series.patches] + [each.name for each in series.parked]
    return drop.find_name(given, names)
