"""Run a job against the fork: start it, go on after a stop, land it or give it up.

The patchset changes in one transaction at the very end. The gitlink and the workspace follow from
it, and the job's record stays until they have, so that the next command can finish what a killed
one left.
"""

from vllm_fork import console, process, storage
from vllm_fork.errors import ForkError
from vllm_fork.patchset import transaction
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.rebase import handover, job, plan, report, terminal
from vllm_fork.rebase.carry import Decision
from vllm_fork.rebase.job import Job
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import stack, workspace, writing
from vllm_fork.series.workspace import Workspace
from vllm_fork.series.writing import Changes, Commit
from vllm_fork.sync import store, submodule
from vllm_fork.text import encode


def require_ready(fork: Fork, series: str) -> None:
    """Refuse before any work is done, if landing would have to overwrite somebody's."""
    fork.require_no_rebase()
    if (opened := Workspace.find(fork, series)) and (work := opened.unexported()):
        raise ForkError(
            f"{opened} has {work}.", "Commit there and run `vllm-fork export`, or discard them."
        )


def rebase(
    fork: Fork,
    target: Pin,
    *,
    check: bool = False,
    auto: bool = True,
    verify: bool = True,
    fix_imports: bool = False,
) -> Plan:
    with fork.locked():
        source, origin = fork.pin(target.name), job.origin(fork, target.name)
        new = Job(
            "rebase", source, target, origin, auto=auto, verify=verify, fix_imports=fix_imports
        )
        if check or source == target:
            return plan.make(fork, new, trial=True)
        if target.name == VLLM:
            submodule.require_pristine(fork, source)
        return advance(fork, new)


def resume(fork: Fork, *, skip: bool, verify: bool, fix_imports: bool) -> Plan:
    with fork.locked():
        current = _under_way(fork)
        if job.origin(fork, current.series) != current.origin:
            raise ForkError(
                f"patchset/{current.series} or its pin has changed since the rebase started.",
                "Restore it, or run `vllm-fork rebase --abort` and start again. The patches that "
                "you have resolved and continued from are remembered.",
            )
        stop, opened = current.stop, Workspace.find(fork, current.series)
        if skip and not (stop and stop.patch):
            raise ForkError("The rebase is not stopped at a patch.", "Use --continue or --abort.")
        if stop and (skip or opened):
            decision = Decision()
            if opened and not skip:
                decision = handover.collect(opened, stop, store.holding(current.target))
            if stop.patch:
                current.decisions[stop.patch] = decision
        current.verify &= verify
        current.fix_imports |= fix_imports
        current.stop = None
        job.save(fork, current)
        return advance(fork, current)


def abort(fork: Fork) -> None:
    with fork.locked():
        current = _under_way(fork)
        current.stop, current.decisions = None, {}
        job.save(fork, current)
        _close(fork, current)


def settle(fork: Fork) -> bool:
    """Clear up after a command that was killed. Returns whether its job is now over."""
    with fork.locked():
        found = job.load(fork)
        if found is None or found.stop:
            return False
        has_landed = job.origin(fork, found.series) != found.origin
        if found.decisions and not has_landed:
            return False  # A person's work is in it, and `--continue` goes on from there.
        state = "It had landed" if has_landed else "The patchset is as it was"
        console.say(f"The last `vllm-fork {found.command}` was cut short. {state}; clearing up.")
        _close(fork, found)
        return True


def keep_copies(fork: Fork, changes: Changes) -> None:
    """What is replaced may never have been committed."""
    copies = fork.state / "replaced"
    storage.remove(copies)
    for path in changes:
        if (fork.patchset / path).is_file():
            storage.write(copies / path, (fork.patchset / path).read_bytes())


def land(fork: Fork, current: Job, changes: Changes) -> None:
    keep_copies(fork, changes)
    with process.uninterrupted():
        job.save(fork, current)
        transaction.commit(fork.patchset, changes)
        _close(fork, current)


def changes_for(fork: Fork, finished: Plan) -> Changes:
    repository, current = finished.repository, finished.job
    kept = zip(finished.current.patches, finished.start, finished.start[1:], strict=False)
    commits = {
        patch.name: Commit(repository.tree_of(parent), repository.tree_of(own), patch.description)
        for patch, parent, own in kept
    }
    for step in finished.steps:
        if not step.outcome.drops:
            commits[step.patch.name] = Commit(step.parent, step.tree, step.patch.description)
    changes = writing.changes(repository, finished.current, commits) | finished.overlay_changes
    if current.target != fork.pin(current.series):
        from vllm_fork.patchset import pinning  # Slow to import.

        changes[CONFIG] = pinning.with_pin((fork.patchset / CONFIG).read_bytes(), current.target)
    return changes


def advance(fork: Fork, current: Job) -> Plan:
    """Land the job or stop in `work/`. The caller holds the lock and has called `require_ready`."""
    made = plan.make(fork, current, trial=False)
    if made.is_complete:
        land(fork, current, changes_for(fork, made))
        return made
    with process.uninterrupted():
        current.owns_workspace = True
        job.save(fork, current)
        stop = handover.show(fork, made)
        text = terminal.render(report.of(made), limit=None)
        storage.write(handover.notes_file(fork, current.series), encode(text + "\n"))
        current.stop = stop
        job.save(fork, current)
    return made


def _under_way(fork: Fork) -> Job:
    if (found := job.load(fork)) is None:
        raise ForkError("No rebase is under way.", "Start one with `vllm-fork rebase`.")
    return found


def _close(fork: Fork, current: Job) -> None:
    """Make the submodule and the workspace agree with the patchset, whichever state that is in."""
    pin, series = fork.pin(current.series), fork.series(current.series)
    if pin.name == VLLM and current.command == "rebase" and pin == current.target:
        submodule.sync(fork)
    if opened := Workspace.find(fork, pin.name):
        if current.owns_workspace:
            handover.take_over(opened, stack.apply(store.holding(pin), pin, series))
        elif not (opened.unexported() or opened.agreement.covers(pin, series)):
            current.owns_workspace = True  # A checkout that is cut short looks like edits.
            job.save(fork, current)
            workspace.refresh(opened, pin, series)
    handover.notes_file(fork, pin.name).unlink(missing_ok=True)
    fork.rebase_record.unlink()
