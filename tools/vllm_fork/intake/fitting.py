"""Apply incoming patches to the tree that they were written for, which makes them exact diffs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import exclusions, foreign_paths, fuzzy_patch, leftovers
from vllm_fork.intake.foreign_paths import NoSuchFile
from vllm_fork.intake.sources import IncomingPatch
from vllm_fork.intake.tree import Tree, blob_id
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.process import CommandFailed
from vllm_fork.rebase.finding import Finding
from vllm_fork.series import patch_files, stack
from vllm_fork.series.stack import DoesNotApply, Index

MISFITS = (DoesNotApply, NoSuchFile)


@dataclass
class Fitted:
    """Patches as exact diffs, which lead from the commit `start` to `tree`."""

    pin: Pin
    start: str
    """The pin's commit, or the tip of the series on it."""
    tree: str
    patches: list[IncomingPatch] = field(default_factory=list)
    fuzz: dict[int, list[Finding]] = field(default_factory=dict)
    """The hunks whose place is a guess, by their patch's position."""
    leftovers: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    without_content: list[str] = field(default_factory=list)
    """Binary files that a diff names, and that `patch` passes over."""
    discrepancies: int = 0
    """How many blob ids and line numbers say that the patches were made on another tree."""

    @property
    def guesses(self) -> int:
        return sum(map(len, self.fuzz.values()))


@dataclass(frozen=True)
class Fitter:
    """Some incoming patches, and how freely to apply them."""

    incoming: Sequence[IncomingPatch]
    fuzzy: bool = False
    exclude: Sequence[str] = ()

    def fit(self, repository: Repository, pin: Pin, starts: Sequence[str]) -> Fitted:
        """Apply the patches to the first of the commits that needs the least fuzz."""
        fits, failures = [], []
        for start in starts:
            try:
                fits.append(self._fit_to(repository, pin, start))
            except MISFITS as failure:
                failures.append(failure)
            if fits and not fits[-1].guesses:
                break
        if not fits:
            raise min(failures, key=lambda failure: isinstance(failure, NoSuchFile))
        return min(fits, key=lambda fitted: fitted.guesses)

    def _fit_to(self, repository: Repository, pin: Pin, start: str) -> Fitted:
        fitted = Fitted(pin, start, start)
        with stack.scratch_index(repository) as index:
            for each in self.incoming:
                tree = Tree.of(repository, fitted.tree, pin)
                wanted = self._wanted(each.patch, tree, fitted)
                if not wanted.files:
                    continue
                result = tree.id
                for part in _split_after_new_files(wanted):
                    result = self._apply_part(index, part, replace(tree, id=result), fitted)
                result, deleted = leftovers.delete(index, tree.id, result)
                fitted.leftovers += deleted
                if not (changes := patch_files.diff(repository, tree.id, result)):
                    raise ForkError(f"{wanted.name} changes nothing.")
                rendered = patch.parse(wanted.name, patch.render(wanted.description, changes))
                fitted.patches.append(replace(each, patch=rendered))
                fitted.tree = result
        return fitted

    def _apply_part(self, index: Index, part: Patch, tree: Tree, fitted: Fitted) -> str:
        """Return the tree with a patch applied, and note how well it fitted."""
        found = foreign_paths.locate(part, tree)
        fitted.discrepancies += _count_discrepancies(found, tree)
        if self.fuzzy:
            exact, findings = fuzzy_patch.make_exact(found, tree, fitted.pin)
            fitted.fuzz.setdefault(len(fitted.patches), []).extend(findings)
            return _apply(index, tree, replace(found, diff=exact), fitted.pin)
        result = _apply(index, tree, found, fitted.pin)
        _require_one_place(found, tree, fitted.pin)
        return result

    def _wanted(self, found: Patch, tree: Tree, fitted: Fitted) -> Patch:
        """Return the patch without the files that are left out, and note those."""
        found, omitted = leftovers.omit(found, tree)
        fitted.leftovers += omitted
        kept = []
        for file, path in zip(found.files, foreign_paths.likeliest_paths(found, tree), strict=True):
            if matching := [p for p in (path, *file.paths) if exclusions.covers(self.exclude, p)]:
                fitted.excluded.append(matching[0])
            elif not file.lacks_content:
                kept.append(file)
            elif self.fuzzy:
                fitted.without_content.append(path)
            else:
                raise DoesNotApply(
                    f"{found.name} lacks the content of the binary file {path}.",
                    "Write the patch with `git diff --binary`.",
                )
        return replace(found, files=kept)


def _split_after_new_files(found: Patch) -> list[Patch]:
    """In diffs that were joined with `cat`, a later one may change what an earlier one creates."""
    parts: list[list[FileDiff]] = [[]]
    created: set[str] = set()
    for file in found.files:
        if file.paths[-1] in created:
            parts.append([])
            created.clear()
        parts[-1].append(file)
        if file.is_added or file.is_renamed or any(not hunk.old_lines for hunk in file.hunks):
            created.add(file.paths[-1])
    return [replace(found, files=files) for files in parts]


def _apply(index: Index, tree: Tree, found: Patch, pin: Pin) -> str:
    try:
        return index.apply(tree.id, found.diff)
    except CommandFailed as failure:
        with suppress(CommandFailed):
            index.apply(tree.id, found.diff, reverse=True)
            cause = f"{found.name} is applied already: {pin} has its changes."
            raise DoesNotApply(cause, "There is nothing to add.") from None
        problems = itemize(stack.mismatches(found, failure).split("; "))
        raise DoesNotApply(f"{found.name} does not apply to {pin}:{problems}") from None


def _places(text: bytes, expected: bytes) -> list[int]:
    """Return the lines of a file at which a hunk's old lines stand."""
    text = b"\n" + text.replace(b"\r\n", b"\n") + b"\n"
    matches = re.finditer(b"\n(?=%b)" % re.escape(expected), text) if expected else []
    return [text.count(b"\n", 0, match.end()) for match in matches]


def _require_one_place(found: Patch, tree: Tree, pin: Pin) -> None:
    """Git would put a hunk at the nearest place that looks right, in whichever function."""
    for file in found.files:
        text = tree.read(file.paths[0]) or b""
        for number, (line, expected) in enumerate(foreign_paths.old_lines(file), 1):
            places = _places(text, expected)
            if len(places) > 1 and line not in places:
                raise DoesNotApply(
                    f"Hunk {number} of {file.paths[0]} in {found.name} is not at line {line} of "
                    f"{pin}, and would fit at lines {', '.join(map(str, places[:5]))} alike."
                )


def _count_discrepancies(found: Patch, tree: Tree) -> int:
    count = 0
    for file in found.files:
        if (text := tree.read(file.paths[0])) is None:
            continue
        if file.blobs and file.blobs[0].strip("0"):
            count += not blob_id(text).startswith(file.blobs[0])
        for line, expected in foreign_paths.old_lines(file):
            count += bool(expected) and line not in _places(text, expected)
    return count
