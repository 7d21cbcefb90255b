"""Run a job against the fork: start it, go on after a stop, land it or give it up.

The patchset changes in one transaction at the very end. The gitlink and the workspace follow from
it, and the job's record stays until they have, so that the next command can finish what a killed
one left.
"""

import re
from dataclasses import replace

from vllm_fork import console, process, storage
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.patchset import transaction
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase import conflict_workspace, job, kept, parking, plan, report, terminal
from vllm_fork.rebase.carry import Decision, Outcome, Step
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import membership, patch_files, stack, workspace
from vllm_fork.series.patch_files import Commit, FileUpdates
from vllm_fork.series.workspace import Workspace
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
    park: bool = False,
) -> Plan:
    """Move a series to `target`, or with `check` only plan it. Return the plan.

    With `park`, each patch that stops is parked.
    """
    with fork.locked():
        source, origin = fork.pin(target.name), job.origin(fork, target.name)
        new = RebaseJob(
            "rebase", source, target, origin, auto=auto, verify=verify, fix_imports=fix_imports
        )
        new.parks_stops = park
        if check or source == target:
            return plan.make(fork, new, trial=True)
        if target.name == VLLM:
            submodule.require_pristine(fork, source)
        return advance(fork, new)


def resolve_variant(fork: Fork, target: Pin, variant: Variant, *, check: bool) -> Plan:
    """Carry a series as a variant's build does, but stop in `work/` for a person to resolve.

    Nothing lands. At the end, the resolutions are kept in the patchset.
    """
    with fork.locked():
        new = job.for_variant(fork, target, variant)
        return plan.make(fork, new, trial=True) if check else advance(fork, new)


def resume(fork: Fork, *, skip: bool, verify: bool, fix_imports: bool, park: bool = False) -> Plan:
    """Go on with a stopped job, with what is staged, or with its patch skipped or parked."""
    with fork.locked():
        current = _require_job(fork)
        if job.origin(fork, current.series) != current.origin:
            raise ForkError(
                f"patchset/{current.series} or its pin has changed since the rebase started.",
                "Restore it, or run `vllm-fork rebase --abort` and start again. The patches that "
                "you have resolved and continued from are remembered.",
            )
        stop, opened = current.stop, Workspace.find(fork, current.series)
        if (skip or park) and not (stop and stop.patch):
            raise ForkError("The rebase is not stopped at a patch.", "Use --continue or --abort.")
        if park and current.variant:
            raise _cannot_leave_out(current.variant)
        if park and stop and stop.patch:
            current.parked[stop.patch] = current.stop_reason
        elif stop and (skip or opened):
            decision = Decision()
            if opened and not skip:
                decision = conflict_workspace.read_resolution(
                    opened, stop, store.ensure(current.target)
                )
            if stop.patch and current.variant and not decision.diff:
                raise _cannot_leave_out(current.variant)
            if stop.patch:
                current.decisions[stop.patch] = decision
        current.verify &= verify
        current.fix_imports |= fix_imports
        current.stop = None
        job.save(fork, current)
        return advance(fork, current)


def keep_resolutions(fork: Fork, made: Plan) -> None:
    """Write the resolutions by hand that a plan has used to the patchset."""
    changes: FileUpdates = {}
    for step in made.steps:
        if step.outcome in (Outcome.MANUAL, Outcome.REMEMBERED):
            trees, target = (step.parent, step.tree), str(made.job.target)
            name, content = kept.render(
                made.repository, step.conflict_key, step.patch.name, target, *trees
            )
            if not made.job.variant:
                changes[f"{kept.FOLDER}/{name}"] = content
            elif not _is_kept(fork, made, step):
                # The same conflict may need another resolution in another variant.
                prefix = "-".join(re.findall(r"[\w.]+", made.job.variant.carry_options))
                changes[f"{kept.FOLDER}/{prefix[:100]}-{name}"] = content
    if not changes:
        if not made.job.variant:
            console.warn("no patch was resolved by hand, so there is no resolution to keep.")
        return
    with fork.locked():
        (fork.patchset / kept.FOLDER).mkdir(exist_ok=True)
        transaction.commit(fork.patchset, changes)
    paths = [f"patchset/{path}" for path in changes]
    console.say(f"Commit these, and other clones replay them:{itemize(paths)}")


def abort(fork: Fork, *, keep: bool = False) -> None:
    """Give up the job that is under way, and put the workspace back.

    With `keep`, its resolutions go to the patchset first, the one that is staged included.
    """
    with fork.locked():
        current = _require_job(fork)
        if keep:
            keep_resolutions(fork, _plan_with_what_is_staged(fork, current))
        current.stop, current.decisions, current.parked = None, {}, {}
        job.save(fork, current)
        _close(fork, current)


def recover_interrupted(fork: Fork) -> bool:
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


def keep_copies(fork: Fork, changes: FileUpdates) -> None:
    """Copy the files that are about to be replaced, which may never have been committed."""
    copies = fork.state / "replaced"
    storage.remove(copies)
    for path in changes:
        if (fork.patchset / path).is_file():
            storage.write(copies / path, (fork.patchset / path).read_bytes())


def land(fork: Fork, current: RebaseJob, changes: FileUpdates) -> None:
    """Write the changes to the patchset in one transaction, and close the job."""
    keep_copies(fork, changes)
    with process.uninterrupted():
        job.save(fork, current)
        transaction.commit(fork.patchset, changes)
        _close(fork, current)


def changes_for(fork: Fork, finished: Plan) -> FileUpdates:
    """Return the files of the patchset that a finished plan changes."""
    changes, target = series_changes(finished) | finished.overlay_changes, finished.job.target
    changes |= finished.gate.files
    if target != fork.pin(target.name):
        from vllm_fork.patchset import edit_config  # Slow to import.

        raw = changes.get(CONFIG) or (fork.patchset / CONFIG).read_bytes()
        changes[CONFIG] = edit_config.with_pin(raw, target)
    return membership.with_features(fork, target.name, changes)


def series_changes(finished: Plan) -> FileUpdates:
    """Return the files of its series that a finished plan changes."""
    repository, current = finished.repository, finished.job
    kept = zip(finished.current.patches, finished.start, finished.start[1:], strict=False)
    commits = {
        patch.name: Commit(repository.tree_of(parent), repository.tree_of(own), patch.description)
        for patch, parent, own in kept
    }
    for step in finished.steps:
        if not step.outcome.drops:
            commits[step.patch.name] = Commit(step.parent, step.tree, step.patch.description)
    series = parking.apply(finished)
    if current.command == "unpark" and current.incoming[0].name in commits:
        commits = parking.restore_order(repository, series, commits)
    changes = patch_files.difference(finished.current, series)
    return changes | patch_files.changes(repository, series, commits)


def advance(fork: Fork, current: RebaseJob) -> Plan:
    """Land the job or stop in `work/`. The caller holds the lock and has called `require_ready`."""
    made = plan.make(fork, current, trial=False)
    if made.is_complete and current.variant:
        with process.uninterrupted():
            job.save(fork, current)
            keep_resolutions(fork, made)
            _close(fork, current)
        return made
    if made.is_complete:
        land(fork, current, changes_for(fork, made))
        return made
    with process.uninterrupted():
        current.owns_workspace = True
        job.save(fork, current)
        stop = conflict_workspace.stage_conflict(fork, made)
        text = terminal.render(report.of(made), limit=None)
        storage.write(conflict_workspace.notes_file(fork, current.series), encode(text + "\n"))
        current.stop = stop
        job.save(fork, current)
    return made


def _plan_with_what_is_staged(fork: Fork, current: RebaseJob) -> Plan:
    """Raise if work that is half done or broken would be lost. An untouched stop is left out."""
    stop, opened = current.stop, Workspace.find(fork, current.series)
    if not (stop and stop.patch and opened) or conflict_workspace.is_unresolved(opened):
        return plan.make(fork, current, trial=False)
    decision = conflict_workspace.read_resolution(opened, stop, store.ensure(current.target))
    decisions = current.decisions | {stop.patch: decision}
    made = plan.make(fork, replace(current, decisions=decisions), trial=False)
    if made.stopped_step and made.stopped_step.patch.name == stop.patch:
        problems = [f"{each.path}: {each.detail}" for each in made.stopped_step.problems]
        raise CheckFailed(
            f"What is staged for {stop.patch} does not pass:{itemize(problems)}",
            "Fix it, or leave out --keep-resolutions.",
        )
    return made


def _is_kept(fork: Fork, made: Plan, step: Step) -> bool:
    with stack.scratch_index(made.repository) as index:
        folder = fork.patchset / kept.FOLDER
        return kept.replay(index, folder, step.conflict_key, step.parent) == step.tree


def _cannot_leave_out(variant: Variant) -> ForkError:
    return ForkError(
        f"A rebase with {variant.carry_options} keeps resolutions, and cannot leave a patch out.",
        "Resolve it. Or run `vllm-fork rebase --abort`, give the patch a feature of its own in "
        f"patchset/{CONFIG}, and build --without that.",
    )


def _require_job(fork: Fork) -> RebaseJob:
    if (found := job.load(fork)) is None:
        raise ForkError("No rebase is under way.", "Start one with `vllm-fork rebase`.")
    return found


def _close(fork: Fork, current: RebaseJob) -> None:
    """Make the submodule and the workspace agree with the patchset, whichever state that is in."""
    pin, series = fork.pin(current.series), fork.series(current.series)
    has_moved = current.command == "rebase" and pin == current.target and not current.variant
    if pin.name == VLLM and has_moved:
        submodule.sync(fork)
    if opened := Workspace.find(fork, pin.name):
        if current.owns_workspace:
            conflict_workspace.reset(opened, stack.apply(store.ensure(pin), pin, series))
        elif not (opened.unexported() or opened.sync_point.covers(pin, series)):
            current.owns_workspace = True  # A checkout that is cut short looks like edits.
            job.save(fork, current)
            workspace.refresh(opened, pin, series)
    conflict_workspace.notes_file(fork, pin.name).unlink(missing_ok=True)
    fork.rebase_record.unlink()
