"""Run a transaction against the fork: try it, land it, stop for a person, go on, or give it up.

The patchset changes in one step at the very end. The gitlink and the workspace follow from it, and
the transaction's record stays until they have, so that the next command can finish what a killed
one left.
"""

from dataclasses import replace

from vllm_fork import console, process, records, storage
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.patchset import backups, pending
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.rebase import conflict_workspace, landing, plan, state
from vllm_fork.rebase.picking import Outcome, Pick
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.report import collect, terminal
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.transaction import Action, Decision, Step, Stop, Transaction, series_digest
from vllm_fork.series import stack, workspace
from vllm_fork.series.patch_files import FileUpdates
from vllm_fork.series.workspace import Workspace
from vllm_fork.sync import store, submodule
from vllm_fork.text import encode


def require_ready(fork: Fork, series: str) -> None:
    """Refuse before any work is done, if landing would have to overwrite somebody's."""
    fork.require_no_rebase()
    _require_exported(fork, series)


def _require_exported(fork: Fork, series: str) -> None:
    if (opened := Workspace.find(fork, series)) and (work := opened.unexported()):
        raise ForkError(
            f"{opened} has {work}.", "Commit there and run `vllm-fork export`, or discard them."
        )


def check(
    fork: Fork,
    transaction: Transaction,
    start_command: str,
    *,
    keep: bool = False,
) -> Report:
    """Report on every patch, and change nothing. `start_command` is the one that would.

    With `keep`, here and below, the resolutions by hand are written to the patchset.
    """
    with plan.make(fork, transaction, is_local=not transaction.variant) as planned:
        if keep:
            _keep_resolutions(fork, planned)
        return collect.of_trial(planned, start_command)


def run(fork: Fork, transaction: Transaction, *, keep: bool = False) -> Report:
    """Land a transaction or stop in `work/`. The caller has the lock and has `require_ready`."""
    with plan.make(fork, transaction) as planned:
        return carry_out(fork, planned, keep=keep)


def carry_out(fork: Fork, planned: Plan, *, keep: bool = False) -> Report:
    """Do that for a transaction that is planned already."""
    transaction, report = planned.transaction, collect.of_run(planned)
    for other in transaction.others:
        if not other.owns_workspace:
            _require_exported(fork, other.series)
    _remember_resolutions(planned)
    if not planned.is_complete:
        _stop(fork, planned, report)
        if keep:
            _keep_resolutions(fork, planned)
        return report
    kept = landing.resolution_changes(planned) if keep or transaction.variant else {}
    changes = {} if transaction.variant else landing.all_changes(fork, planned)
    land(fork, transaction, changes | kept)
    if keep or kept:
        _announce(planned, kept)
    return report


def land(fork: Fork, transaction: Transaction, changes: FileUpdates) -> None:
    """Write the changes to the patchset in one step, and close the transaction."""
    backups.keep_files(fork, changes)
    with process.uninterrupted():
        state.save(fork, transaction)
        pending.commit(fork.patchset, changes)
        _close(fork, transaction)


def resume(fork: Fork, action: Action, *, verify: bool, fix_imports: bool, keep: bool) -> Report:
    """Go on after a stop: push the patch as it is staged, delete it, or park it."""
    with fork.locked():
        fork, transaction = _require_transaction(fork)
        if changed := _changed_series(fork, transaction):
            raise ForkError(
                f"patchset/{changed[0]} or its pin has changed since the rebase started.",
                "Restore it, or run `vllm-fork rebase --abort` and start again. The patches that "
                "you have resolved and continued from are remembered.",
            )
        current = transaction.current
        stop, opened = current.stop, Workspace.find(fork, current.series)
        decision = None
        if action is not Action.PUSH:
            _decide(fork, current, _require_patch(stop), action, None)
        elif stop and opened:
            decision = conflict_workspace.read_resolution(
                opened, stop, store.ensure(current.target)
            )
            if stop.is_empty and not decision.diff:
                raise CheckFailed(
                    f"{stop.patch} still changes nothing.",
                    "Stage what it should do, keep it for later with `vllm-fork rebase --park`, or "
                    "drop it with `--skip`.",
                )
            if stop.patch:
                action = Action.PUSH if decision.diff else Action.DELETE
                _decide(fork, current, stop.patch, action, decision)
        options = replace(
            transaction.options,
            verify=transaction.options.verify and verify,
            fix_imports=transaction.options.fix_imports or fix_imports,
        )
        for part in transaction.parts:
            part.options, part.stop = options, None
        state.save(fork, transaction)
        if opened and decision:
            conflict_workspace.mark_as_taken(opened)
        return run(fork, transaction, keep=keep)


def abort(fork: Fork, *, keep: bool = False) -> None:
    """Give up the transaction that is under way, and put the workspace back.

    With `keep`, its resolutions go to the patchset first, the one that is staged included.
    """
    with fork.locked():
        fork, transaction = _require_transaction(fork)
        if keep:
            _keep_with_what_is_staged(fork, transaction)
        for step in _steps(transaction):
            if step.decision and not keep:
                backups.keep_diff(fork, step.name, step.decision.diff)
            step.action, step.decision = Action.PUSH, None
        transaction.current.stop = None
        state.save(fork, transaction)
        _close(fork, transaction)


def recover_interrupted(fork: Fork) -> bool:
    """Clear up after a command that was killed. Return whether its transaction is now over."""
    with fork.locked():
        transaction = state.load(fork)
        if transaction is None or transaction.current.stop:
            return False
        fork = fork.including(part.target for part in transaction.parts)
        has_landed = bool(_changed_series(fork, transaction))
        has_stopped = any(part.owns_workspace for part in transaction.parts)
        is_resumed = any(
            step.decision or step.action is not Action.PUSH for step in _steps(transaction)
        )
        if has_stopped and is_resumed and not has_landed:
            return False  # A person's work is in it, and `--continue` goes on from there.
        outcome = "It had landed" if has_landed else "The patchset is as it was"
        console.say(
            f"The last `vllm-fork {transaction.command}` was cut short. {outcome}; clearing up."
        )
        _close(fork, transaction)
        return True


def _steps(transaction: Transaction) -> list[Step]:
    return [step for part in transaction.parts for step in part.todo]


def _changed_series(fork: Fork, transaction: Transaction) -> list[str]:
    parts = transaction.parts
    return [part.series for part in parts if series_digest(fork, part.series) != part.series_digest]


def _decide(
    fork: Fork, transaction: Transaction, name: str, action: Action, decision: Decision | None
) -> None:
    if action is not Action.PUSH and transaction.variant:
        raise ForkError(
            f"A rebase with {transaction.variant.carry_options} keeps resolutions, and cannot "
            "leave a patch out.",
            "Resolve it. Or run `vllm-fork rebase --abort`, give the patch a feature of its own in "
            f"patchset/{CONFIG}, and build --without that.",
        )
    step = transaction.step(name)
    is_refined = (
        action is Action.PUSH
        and decision
        and step.decision
        and decision.parent == step.decision.parent
    )
    if step.decision and not is_refined:
        backups.keep_diff(fork, name, step.decision.diff)
    if action is Action.PARK:
        transaction.park(name, transaction.stop_reason)
    elif action is Action.DELETE:
        transaction.delete(name)
    else:
        step.decision = decision


def _stop(fork: Fork, planned: Plan, report: Report) -> None:
    stopped = next(part for part in planned.parts if part.stops)
    current = stopped.transaction
    with process.uninterrupted():
        current.owns_workspace = True
        state.save(fork, planned.transaction)
        for part in planned.parts:
            records.write(plan.progress_file(fork, part.transaction.series), part.progress)
            part.transaction.has_progress = True
        stop = conflict_workspace.stage_conflict(fork, stopped)
        text = terminal.render(report, limit=None)
        storage.write(conflict_workspace.notes_file(fork, current.series), encode(text + "\n"))
        current.stop = stop
        state.save(fork, planned.transaction)


def _picks(planned: Plan) -> list[Pick]:
    return [pick for part in planned.parts for pick in part.picks]


def _remember_resolutions(planned: Plan) -> None:
    for part in planned.parts:
        made_on = str(part.transaction.target)
        for pick in part.picks:
            if pick.key and pick.outcome is Outcome.MANUAL:
                part.resolutions.remember(pick.key, pick.name, made_on, pick.parent, pick.tree)


def _keep_resolutions(fork: Fork, planned: Plan) -> None:
    changes = landing.resolution_changes(planned)
    backups.keep_files(fork, changes)
    pending.commit(fork.patchset, changes)
    _announce(planned, changes)


def _announce(planned: Plan, kept: FileUpdates) -> None:
    if kept:
        paths = [f"patchset/{path}" for path in kept]
        console.say(f"Commit these, and other clones replay them:{itemize(paths, len(paths))}")
    elif any(pick.outcome in (Outcome.MANUAL, Outcome.REMEMBERED) for pick in _picks(planned)):
        console.say("The patchset has these resolutions already.")
    else:
        console.warn("no patch was resolved by hand, so there is no resolution to keep.")


def _keep_with_what_is_staged(fork: Fork, transaction: Transaction) -> None:
    """Raise if work is half done or broken. A conflict that nobody has touched is left out."""
    current = transaction.current
    stop, opened = current.stop, Workspace.find(fork, current.series)
    staged = None
    if stop and stop.patch and opened and not conflict_workspace.is_untouched(opened):
        decision = conflict_workspace.read_resolution(opened, stop, store.ensure(current.target))
        if decision.diff:
            staged = current.step(stop.patch).decision = decision
    with plan.make(fork, transaction) as planned:
        for pick in _picks(planned):
            decided = pick.original.step.decision
            if staged and decided is staged and pick.outcome.stops:
                problems = [f"{problem.path}: {problem.detail}" for problem in pick.problems]
                raise CheckFailed(
                    f"What is staged for {pick.name} does not pass:{itemize(problems)}",
                    "Fix it, or leave out --keep-resolutions.",
                )
            if decided and pick.outcome is not Outcome.MANUAL:
                backups.keep_diff(fork, pick.name, decided.diff)
        _remember_resolutions(planned)
        _keep_resolutions(fork, planned)
    if opened and staged:
        conflict_workspace.mark_as_taken(opened)


def _require_transaction(fork: Fork) -> tuple[Fork, Transaction]:
    """Return the fork with any series that the transaction starts, and the transaction."""
    if (transaction := state.load(fork)) is None:
        raise ForkError("No rebase is under way.", "Start one with `vllm-fork rebase`.")
    return fork.including(part.target for part in transaction.parts), transaction


def _require_patch(stop: Stop | None) -> str:
    if not (stop and stop.patch):
        raise ForkError("The rebase is not stopped at a patch.", "Use --continue or --abort.")
    return stop.patch


def _close(fork: Fork, transaction: Transaction) -> None:
    """Make the submodule and the workspaces agree with the patchset, whichever state it is in."""
    for part in transaction.parts:
        pin, series = fork.pin(part.series), fork.series(part.series)
        if pin.name == VLLM and pin == part.target and part.moves_pin:
            submodule.sync(fork)
        if opened := Workspace.find(fork, pin.name):
            if part.owns_workspace:
                conflict_workspace.reset(fork, opened, stack.apply(store.ensure(pin), pin, series))
            elif not (opened.unexported() or opened.sync_point.covers(pin, series)):
                part.owns_workspace = True  # A checkout that is cut short looks like edits.
                state.save(fork, transaction)
                workspace.refresh(opened, pin, series)
        conflict_workspace.notes_file(fork, pin.name).unlink(missing_ok=True)
        plan.progress_file(fork, pin.name).unlink(missing_ok=True)
    fork.rebase_record.unlink()
