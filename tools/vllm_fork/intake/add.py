"""`add`: push the commits of a source of patches onto their series."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_fork.build import strays
from vllm_fork.checks import compiles
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.errors import ForkError, itemize
from vllm_fork.intake.applied import AppliedPatches, report_omissions
from vllm_fork.intake.patch_source import PatchSource
from vllm_fork.intake.targets import Targets
from vllm_fork.patchset import edit_config, patch, pending, series
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.patchset.patch import Description
from vllm_fork.rebase import plan, sequencer
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.report import collect
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.transaction import Options, Transaction
from vllm_fork.series import patch_files
from vllm_fork.sync import store


def add(
    targets: Targets,
    source: PatchSource,
    base: str | None,
    options: Options,
    *,
    exclude: Sequence[str] = (),
    message: str | None = None,
    check: bool = False,
) -> Report:
    """Merge patches onto the end of their series. With `check`, only report what that would do."""
    if not check:
        sequencer.require_ready(targets.fork, targets.name)
    store.ensure(targets.chosen)
    results = source(targets, base, exclude)
    report_omissions(results, exclude)
    fork, transactions, commits = targets.fork, [], {}
    for applied in results:
        if not applied.patches:
            continue
        name = applied.pin.name
        if not check:
            sequencer.require_ready(fork, name)
        if message is not None:
            _reword(applied, message)
        transaction, commits[name] = _push(fork, applied, options)
        transactions.append(transaction)
    first = transactions[0]
    first.others = transactions[1:]
    with plan.make(fork, first, commits) as planned:
        if check:
            return collect.of_trial(planned, "vllm-fork add …")
        if options.verify:
            _refuse_what_never_compiled(planned)
        return sequencer.carry_out(fork, planned)


def start_series(targets: Targets) -> None:
    """Give the chosen package a series with no patch."""
    fork, pin = targets.fork, targets.chosen
    if pin.name not in fork.new_pins:
        raise ForkError(f"{pin.name} has a series already.", "Give the patches to add to it.")
    fork.require_no_rebase()
    settings = edit_config.with_pin((fork.patchset / CONFIG).read_bytes(), pin)
    pending.commit(fork.patchset, {CONFIG: settings, f"{pin.name}/{series.LISTING}": b""})


def _push(
    fork: Fork, applied: AppliedPatches, options: Options
) -> tuple[Transaction, dict[str, str]]:
    """Return the transaction for one series, and the commit of each new patch."""
    with store.ensure(applied.pin).open_reader() as repository:
        changes = repository.changes(applied.start, applied.tree)
        strays.warn_of_unshipped(repository, applied.pin, changes)
    transaction = Transaction.begin(fork, "add", fork.pin(applied.pin.name), options)
    transaction.source = applied.pin
    transaction.on_series = applied.start != applied.pin.commit
    taken, commits = {path.name for path in (fork.patchset / applied.pin.name).glob("*")}, {}
    for position, new in enumerate(applied.patches):
        name = patch_files.claim_name(new.stem, taken)
        transaction.push_new(replace(new.patch, name=name), _fuzz(applied, position))
        commits[name] = new.commit
    return transaction, commits


def _reword(applied: AppliedPatches, message: str) -> None:
    if len(applied.patches) > 1:
        raise ForkError(
            f"--message describes one patch, and there are {len(applied.patches)}.",
            "Add them without it, and reword them in `vllm-fork edit`.",
        )
    (only,) = applied.patches
    old = only.patch.description
    new = Description.of(old.author, old.email, old.date, message)
    reworded = patch.parse(only.patch.name, patch.render(new, only.patch.diff))
    applied.patches = [replace(only, patch=reworded, stem=new.subject)]


def _fuzz(applied: AppliedPatches, position: int) -> list[Finding]:
    return [
        Finding("fuzz", guess.path, guess.detail, (), Severity.WARNING, where=guess.where)
        for guess in applied.fuzz.get(position, [])
    ]


def _refuse_what_never_compiled(planned: Plan) -> None:
    """Such a patch is bad input, and no conflict for a person to resolve."""
    errors = [
        f"{problem.path}, line {problem.lines[0]} (in {pick.name}): {problem.facts[0]}"
        for part in planned.parts
        for pick in part.picks
        for problem in pick.problems
        if problem.rule == compiles.AS_WRITTEN
    ]
    if errors:
        raise ForkError(
            f"This Python does not compile:{itemize(errors)}",
            "Nothing was added. Correct the patch, or add it with --no-verify and mend it in "
            "`vllm-fork edit`.",
        )
