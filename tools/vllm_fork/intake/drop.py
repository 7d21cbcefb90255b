"""`drop`: take a patch out of its series."""

import difflib
from pathlib import PurePosixPath

from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.intake.sources import unnumbered
from vllm_fork.patchset import series, transaction
from vllm_fork.patchset.fork import Fork
from vllm_fork.rebase import job, plan, report, sequencer
from vllm_fork.rebase.carry import Decision
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.series import patch_files, stack
from vllm_fork.series.patch_files import FileUpdates
from vllm_fork.sync import store


def drop(fork: Fork, series_name: str, given: str, *, auto: bool, verify: bool) -> list[str]:
    """Remove a patch from its series, and return a line for each file changed."""
    with fork.locked():
        pin, folder = fork.pin(series_name), fork.patchset / series_name
        sequencer.require_ready(fork, series_name)
        name = _meant(given, series.listed((folder / series.LISTING).read_bytes()))
        others, repository = series.load(folder, unread=name), store.ensure(pin)
        try:
            stack.apply(repository, pin, fork.series(series_name))
        except ForkError:  # Dropping a damaged patch is one way to mend a series.
            listing = others.relisted([patch.name for patch in others.patches])
            changes: FileUpdates = {f"{series_name}/{series.LISTING}": listing}
            if (folder / name).is_file() and "/" not in name:
                changes[f"{series_name}/{name}"] = None
            lines = patch_files.describe(fork, changes)
            sequencer.keep_copies(fork, changes)
            transaction.commit(fork.patchset, changes)
            return lines

        task = RebaseJob("drop", pin, pin, job.origin(fork, series_name), auto=auto, verify=verify)
        task.decisions[name] = Decision()
        made = plan.make(fork, task, trial=False)
        document = report.of(made)
        entries = [(p["name"], r) for p in document["patches"] for r in report.patch_lines(p)]
        entries += [("the overlay", entry) for entry in report.overlay_lines(document)]
        if not made.is_complete:
            reasons = [f"{n}: {r.text}" for n, r in entries if r.label in ("conflict", "problem")]
            raise CheckFailed(
                f"{name} is not dropped, because the rest depends on it:{itemize(reasons)}",
                "Drop or change that first, or do both with `git rebase -i` in `vllm-fork edit`.",
            )
        changes = sequencer.changes_for(fork, made)
        lines = patch_files.describe(fork, changes)
        task.decisions.clear()
        sequencer.land(fork, task, changes)
        return lines + [f"{n}: {r.text}" for n, r in entries if r.label in ("auto", "problem")]


def _meant(given: str, names: list[str]) -> str:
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
