"""`add`: apply patches to what they were written for, and merge them onto the series from there."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from vllm_fork import console
from vllm_fork.build import official, strays
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import foreign_paths, leftovers, sources
from vllm_fork.intake.foreign_paths import NoSuchFile
from vllm_fork.intake.sources import IncomingPatch
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Patch
from vllm_fork.process import CommandFailed
from vllm_fork.rebase import job, sequencer
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import compile_check, patch_files, stack
from vllm_fork.series.stack import DoesNotApply
from vllm_fork.sync import resolve_pin, store, submodule

_REMEDY = "If it was written for another release, name that with --base VERSION."


@dataclass
class _Fitted:
    """The incoming patches as exact diffs, which lead from the commit `start` to `tree`."""

    start: str
    tree: str
    patches: list[IncomingPatch] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)


def add(
    fork: Fork, name: str, given: Sequence[str], base: str | None, *, auto: bool, verify: bool
) -> Plan:
    """Merge patches onto the end of a series. Return the plan, which has landed or stopped."""
    with fork.locked():
        pin, current = fork.pin(name), fork.series(name)
        sequencer.require_ready(fork, name)
        remote = submodule.url(fork.root, pin)
        incoming_patches = [each for source in given for each in sources.read(source, remote)]
        series.check_length(f"patchset/{name}", len(current.patches) + len(incoming_patches))
        source = pin if base is None else resolve_pin.resolve(fork.root, pin, base)
        store.ensure(source)
        with store.ensure(pin).open_reader() as repository:
            starts = [source.commit]
            if source == pin and current.patches:
                tip = stack.apply(repository, pin, current).tip
                starts.insert(
                    0 if _names_blobs_of(repository, tip, pin, incoming_patches) else 1, tip
                )
            fitted = _first_that_fits(repository, source, starts, incoming_patches)
            if fitted.leftovers:
                console.warn(f"these leftovers are left out:{itemize(fitted.leftovers)}")
            if not fitted.patches:
                raise ForkError("There is nothing to add but leftovers.")
            if verify:
                _require_compiling(repository, fitted, fork.pin(VLLM))
            changes = repository.changes(fitted.start, fitted.tree)
            strays.warn_of_unshipped(repository, source, changes)
        taken = {path.name for path in (fork.patchset / name).iterdir()}
        incoming = [
            replace(each.patch, name=patch_files.claim_name(each.stem, taken))
            for each in fitted.patches
        ]
        on_series = fitted.start != source.commit
        new = RebaseJob(
            "add", source, pin, job.origin(fork, name), incoming, on_series, auto, verify
        )
        return sequencer.advance(fork, new)


def _names_blobs_of(
    repository: Repository, tip: str, pin: Pin, incoming_patches: list[IncomingPatch]
) -> bool:
    """Whether the `index` lines show that the patches were made on our patched files."""
    patched = [change.new.id for change in repository.changes(pin.commit, tip) if change.new]
    named = {file.blobs[0] for each in incoming_patches for file in each.patch.files if file.blobs}
    return any(blob.startswith(prefix) for blob in patched for prefix in named)


def _first_that_fits(
    repository: Repository, pin: Pin, starts: list[str], incoming_patches: list[IncomingPatch]
) -> _Fitted:
    failures: list[ForkError] = []
    for start in starts:
        try:
            return _applied(repository, pin, start, incoming_patches)
        except (DoesNotApply, NoSuchFile) as failure:
            failures.append(failure)
    missing = [failure for failure in failures if isinstance(failure, NoSuchFile)]
    if len(missing) < len(failures):
        raise next(failure for failure in failures if isinstance(failure, DoesNotApply))
    if path := _only_in_the_wheel(pin, missing[0].guesses):
        raise ForkError(
            f"The patch changes {path}, which the wheel has but the source lacks: upstream's build "
            "generates it, or fetches it from another repository.",
            "A series can change only what is in the source.",
        )
    raise ForkError(missing[0].cause, _REMEDY)


def _applied(
    repository: Repository, pin: Pin, start: str, incoming_patches: list[IncomingPatch]
) -> _Fitted:
    fitted, package = _Fitted(start, start), pin.vendor.package if pin.vendor else pin.name
    with stack.scratch_index(repository) as index:
        for each in incoming_patches:
            tree = Tree(repository, fitted.tree, package)
            wanted, omitted = leftovers.omit(each.patch, tree)
            fitted.leftovers += omitted
            if not wanted.files:
                continue
            found = foreign_paths.locate(wanted, tree)
            try:
                result = index.apply(tree.id, found.diff)
            except CommandFailed as failure:
                with suppress(CommandFailed):
                    index.apply(tree.id, found.diff, reverse=True)
                    cause = f"{found.name} is applied already: {pin} has its changes."
                    raise DoesNotApply(cause, "There is nothing to add.") from None
                cause = f"{found.name} does not apply to {pin}: {stack.mismatches(found, failure)}."
                raise DoesNotApply(cause, _REMEDY) from None
            _require_one_place(found, tree, pin)
            result, deleted = leftovers.delete(index, tree.id, result)
            fitted.leftovers += deleted
            if not (changes := patch_files.diff(repository, tree.id, result)):
                raise ForkError(f"{found.name} changes nothing.")
            exact = patch.parse(found.name, patch.render(found.description, changes))
            fitted.patches.append(replace(each, patch=exact))
            fitted.tree = result
    return fitted


def _require_compiling(repository: Repository, fitted: _Fitted, vllm: Pin) -> None:
    """Only the end counts, since one mail may mend what an earlier one broke."""

    def blame(path: str) -> str:
        return ", ".join(each.patch.name for each in fitted.patches if path in each.patch.paths)

    compile_check.require_compiling(
        compile_check.changed_sources(repository, fitted.start, fitted.tree, blame),
        vllm,
        "Nothing was added. Correct the patch, or add it with --no-verify and mend it in "
        "`vllm-fork edit`.",
    )


def _require_one_place(found: Patch, tree: Tree, pin: Pin) -> None:
    """Git would put a hunk at the nearest place that looks right, in whichever function."""
    for file in found.files:
        text = b"\n" + (tree.read(file.paths[0]) or b"").replace(b"\r\n", b"\n") + b"\n"
        for number, (line, expected) in enumerate(foreign_paths.old_lines(file), 1):
            matches = re.finditer(b"\n(?=%b)" % re.escape(expected), text) if expected else []
            places = [text.count(b"\n", 0, match.end()) for match in matches]
            if len(places) > 1 and line not in places:
                raise DoesNotApply(
                    f"Hunk {number} of {file.paths[0]} in {found.name} is not at line {line} of "
                    f"{pin}, and would fit at lines {', '.join(map(str, places[:5]))} alike.",
                    _REMEDY,
                )


def _only_in_the_wheel(pin: Pin, guesses: list[str]) -> str | None:
    if pin.name != VLLM:
        return None
    if official.VERSION_MODULE in guesses:
        return official.VERSION_MODULE
    if pin.version and pin.wheels and any(path.startswith(f"{VLLM}/") for path in guesses):
        with official.open_wheel(official.resolve_artifact(pin, next(iter(pin.wheels)))) as wheel:
            return next((path for path in guesses if path in wheel.members), None)
    return None
