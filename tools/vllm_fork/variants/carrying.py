"""Carry a series for a variant, in a transaction that never lands. The result is cached."""

from dataclasses import replace

from vllm_fork import console, records, storage
from vllm_fork.errors import CheckFailed
from vllm_fork.filetree import read_folder
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import RESOLUTIONS, Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase.transaction import Options, Transaction, toolkit_digest
from vllm_fork.series.patch_files import FileUpdates


def begin(fork: Fork, target: Pin, variant: Variant) -> Transaction:
    """Return the transaction that pushes a variant's patches of one series onto its pin."""
    options = Options(verify=variant.verified, fix_imports=True)
    transaction = Transaction.begin(fork, "rebase", target, options)
    transaction.variant = variant
    transaction.replay(fork.series(target.name))
    return transaction


def command(target: Pin, variant: Variant) -> str:
    """Return the command that stops at the conflicts of that transaction."""
    series = "" if target.name == VLLM else f" --series {target.name}"
    return f"vllm-fork rebase{series} {variant.carry_options}"


def carry(fork: Fork, target: Pin, variant: Variant) -> FileUpdates:
    """Return how the variant's files of one series, and of the overlay, differ from the fork's."""
    inputs = variant.patchset, variant.features, variant.verified, target
    resolutions = read_folder(fork.patchset / RESOLUTIONS)
    toolkit = toolkit_digest()
    file = storage.cache("variants") / f"{storage.key(inputs, resolutions, toolkit)}.json"
    changes = records.read_cached(file, FileUpdates)
    if changes is None:
        changes = _carry(fork, target, variant)
        with storage.locked(file):
            records.write(file, changes)
    return changes


def _carry(fork: Fork, target: Pin, variant: Variant) -> FileUpdates:
    from vllm_fork.rebase import landing, plan  # Slow to import.
    from vllm_fork.rebase.picking import Outcome
    from vllm_fork.rebase.report import collect, terminal, wording

    # Every clone must build the same variant, so what only this one remembers does not count.
    with plan.make(fork, begin(fork, target, variant), is_local=False) as planned:
        report = collect.of_trial(planned, command(target, variant))
        changes = landing.source_changes(planned) if planned.is_complete else None
    present = [patch for patch in report.patches if patch.outcome is not Outcome.SKIPPED]
    report = replace(report, patches=present)
    needs_review = any(patch.problems or patch.warnings for patch in present)
    if changes is None or needs_review or any(wording.overlay_lines(report)):
        console.say(terminal.render(report))
    else:
        console.say(f"{wording.title(report)}. {wording.summary(report)}")
    if changes is not None:
        return changes

    subject = "The series" if planned.stopped_pick else "The overlay"
    cause = f"{subject} does not carry to {target} unaided"
    remedies = []
    if variant.features is not None and planned.stopped_pick:
        cause = f"{subject} does not hold on {target} with only the chosen features"
        remedies.append(
            "If a patch builds on one that is left out, say so in its feature's `needs`."
        )
    if planned.stopped_pick:
        remedies.append(
            f"`{command(target, variant)}` stops at each conflict, and keeps your resolution for "
            "this build."
        )
    else:
        remedies.append("Make the overlay fit both, or leave out its feature with --without.")
    if not any(pick.conflicts for pick in planned.picks):
        remedies.append("If it is right as it is, add --no-verify.")
    raise CheckFailed(f"{cause}. Nothing was built.", "\n".join(remedies))
