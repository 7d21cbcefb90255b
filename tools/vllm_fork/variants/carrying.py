"""Carry a series for a variant, as a rebase that never lands. The result is cached."""

from pathlib import Path

from vllm_fork import console, records, storage
from vllm_fork.errors import CheckFailed
from vllm_fork.filetree import read_folder
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase import kept
from vllm_fork.series.patch_files import FileUpdates


def carry(fork: Fork, target: Pin, variant: Variant) -> FileUpdates:
    """Return how the variant's files of one series, and of the overlay, differ from the fork's."""
    inputs = variant.patchset, variant.features, variant.verified, target
    resolutions = read_folder(fork.patchset / kept.FOLDER)
    toolkit = read_folder(Path(__file__).parents[1])
    file = storage.cache("variants") / f"{storage.key(inputs, resolutions, toolkit)}.json"
    changes = records.read_cached(file, FileUpdates)
    if changes is None:
        changes = _carry(fork, target, variant)
        with storage.locked(file):
            records.write(file, changes)
    return changes


def _carry(fork: Fork, target: Pin, variant: Variant) -> FileUpdates:
    from vllm_fork.rebase import job, plan, report, sequencer, terminal  # Slow to import.

    made = plan.make(fork, job.for_variant(fork, target, variant), trial=True)
    document = report.of(made)
    document["patches"] = [each for each in document["patches"] if each["outcome"] != "skipped"]
    if made.is_complete:
        needs_review = any(step.problems or step.warnings for step in made.steps)
        if needs_review or any(report.overlay_lines(document)):
            console.say(terminal.render(document))
        else:
            console.say(f"{report.title(document)}. {report.summary(document)}")
        return sequencer.series_changes(made) | made.overlay_changes

    console.say(terminal.render(document))
    subject = "The series" if made.stopped_step else "The overlay"
    cause = f"{subject} does not carry to {target} unaided"
    remedies = []
    if variant.features is not None and made.stopped_step:
        cause = f"{subject} does not hold on {target} with only the chosen features"
        remedies.append(
            "If a patch builds on one that is left out, say so in its feature's `needs`."
        )
    if made.stopped_step:
        series = "" if target.name == VLLM else f" --series {target.name}"
        remedies.append(
            f"`vllm-fork rebase{series} {variant.carry_options}` stops at each conflict, and keeps "
            "your resolution for this build."
        )
    else:
        remedies.append("Make the overlay fit both, or leave out its feature with --without.")
    if not any(step.conflicts for step in made.steps):
        remedies.append("If it is right as it is, add --no-verify.")
    raise CheckFailed(f"{cause}. Nothing was built.", "\n".join(remedies))
