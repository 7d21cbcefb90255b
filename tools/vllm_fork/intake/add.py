"""`add`: merge patches onto the series, from the tree that they were written for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_fork import console
from vllm_fork.build import strays
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import exclusions, placing, sources
from vllm_fork.intake.fitting import Fitted, Fitter
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.rebase import job, sequencer
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import compile_check, patch_files
from vllm_fork.sync import store, submodule

Intake = Callable[[Fork, Pin, str | None, Sequence[str]], Fitted]
"""One way in. It is given the fork, the series' pin, `--base` and the globs of `--exclude`."""


@dataclass(frozen=True)
class PatchFiles:
    """The way in for files, folders, URLs and pull requests."""

    given: Sequence[str]
    fuzzy: bool = False

    def __call__(self, fork: Fork, pin: Pin, base: str | None, exclude: Sequence[str]) -> Fitted:
        remote = submodule.url(fork.root, pin)
        found = [each for one in self.given for each in sources.read(one, remote, self.fuzzy)]
        series.check_length(f"patchset/{pin.name}", len(fork.series(pin.name).patches) + len(found))
        return placing.place(fork, pin, Fitter(found, self.fuzzy, exclude), base)


def add(
    fork: Fork,
    name: str,
    intake: Intake,
    base: str | None,
    *,
    auto: bool,
    verify: bool,
    exclude: Sequence[str] = (),
    message: str | None = None,
) -> Plan:
    """Merge patches onto the end of a series. Return the plan, which has landed or stopped."""
    with fork.locked():
        pin = fork.pin(name)
        sequencer.require_ready(fork, name)
        store.ensure(pin)
        fitted = intake(fork, pin, base, exclude)
        _report_omissions(fitted, exclude)
        if message is not None:
            _reword(fitted, message)
        with store.ensure(fitted.pin).open_reader() as repository:
            if verify:
                _require_compiling(repository, fitted, fork.pin(VLLM))
            changes = repository.changes(fitted.start, fitted.tree)
            strays.warn_of_unshipped(repository, fitted.pin, changes)
        taken = {path.name for path in (fork.patchset / name).iterdir()}
        incoming = [
            replace(each.patch, name=patch_files.claim_name(each.stem, taken))
            for each in fitted.patches
        ]
        on_series = fitted.start != fitted.pin.commit
        new = RebaseJob(
            "add", fitted.pin, pin, job.origin(fork, name), incoming, on_series, auto, verify
        )
        plan = sequencer.advance(fork, new)
    _report_fuzz(plan, incoming, fitted.fuzz)
    return plan


def _report_omissions(fitted: Fitted, exclude: Sequence[str]) -> None:
    exclusions.report(exclude, fitted.excluded)
    if fitted.leftovers:
        console.warn(f"these leftovers are left out:{itemize(fitted.leftovers)}")
    if binaries := fitted.without_content:
        console.warn(f"the diff lacks the content of these, which are left out:{itemize(binaries)}")
    if not fitted.patches:
        rest = "what is left out" if fitted.excluded or binaries else "leftovers"
        raise ForkError(f"There is nothing to add but {rest}.")


def _reword(fitted: Fitted, message: str) -> None:
    if len(fitted.patches) > 1:
        raise ForkError(
            f"--message describes one patch, and there are {len(fitted.patches)}.",
            "Add them without it, and reword them in `vllm-fork edit`.",
        )
    (only,) = fitted.patches
    old = only.patch.description
    new = Description.of(old.author, old.email, old.date, message)
    reworded = patch.parse(only.patch.name, patch.render(new, only.patch.diff))
    fitted.patches = [replace(only, patch=reworded, stem=new.subject)]


def _require_compiling(repository: Repository, fitted: Fitted, vllm: Pin) -> None:
    """Only the end counts, since one mail may mend what an earlier one broke."""

    def blame(path: str) -> str:
        return ", ".join(each.patch.name for each in fitted.patches if path in each.patch.paths)

    compile_check.require_compiling(
        compile_check.changed_sources(repository, fitted.start, fitted.tree, blame),
        vllm,
        "Nothing was added. Correct the patch, or add it with --no-verify and mend it in "
        "`vllm-fork edit`.",
    )


def _report_fuzz(plan: Plan, incoming: list[Patch], fuzz: dict[int, list[Finding]]) -> None:
    """The report of a later `rebase --continue` will not know of the patches that still wait."""
    for position, findings in fuzz.items():
        if position < len(plan.steps):
            plan.steps[position].warnings += findings
            continue
        for each in findings:
            console.warn(f"{incoming[position].name}: {each.path}, {each.where}: {each.detail}")
