"""Apply incoming patches to the tree that they were written for, as one commit each."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_leftover
from vllm_fork.git import Entry, Repository
from vllm_fork.intake import exclusions, foreign_paths, fuzz, git_diff, hunks, leftovers
from vllm_fork.intake.applied import AppliedPatches, Fuzz
from vllm_fork.intake.foreign_paths import LocatedFile, NoSuchFile
from vllm_fork.intake.sources import IncomingPatch
from vllm_fork.intake.tree import Tree, blob_id
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.process import CommandFailed
from vllm_fork.series import stack
from vllm_fork.series.stack import DoesNotApply, Index


@dataclass(frozen=True)
class Applier:
    """Some incoming patches, and how freely to apply them."""

    incoming: Sequence[IncomingPatch]
    fuzzy: bool = False
    exclude: Sequence[str] = ()
    has_exact_paths: bool = False
    """Whether they come from a clone of this very project, so that no path needs guessing."""

    def apply(self, repository: Repository, pin: Pin, starts: Sequence[str]) -> AppliedPatches:
        """Apply the patches to the first of the commits that needs the least fuzz."""
        if self.fuzzy:
            fuzz.require_gnu_patch()
        results, failures = [], []
        for start in starts:
            applied = AppliedPatches(pin, start, repository.tree_of(start))
            try:
                with stack.scratch_index(repository) as index:
                    self._apply_all(index, applied)
            except DoesNotApply as failure:
                failures.append(failure)
                continue
            if not applied.guesses:
                return applied
            results.append(applied)
        if not results:
            raise min(failures, key=lambda failure: isinstance(failure, NoSuchFile))
        return min(results, key=lambda applied: applied.guesses)

    def _apply_all(self, index: Index, applied: AppliedPatches) -> None:
        for _, group in itertools.groupby(self.incoming, lambda incoming: id(incoming.total)):
            patches = list(group)
            if total := patches[0].total:
                self._apply_history(index, patches, total, applied)
                continue
            for incoming in patches:
                if outcome := self._apply_patch(index, incoming.patch, applied):
                    if outcome[0] == applied.tree:
                        raise ForkError(f"{incoming.patch.name} changes nothing.")
                    _commit(index, incoming, *outcome, applied)

    def _apply_history(
        self,
        index: Index,
        commits: list[IncomingPatch],
        total: IncomingPatch,
        applied: AppliedPatches,
    ) -> None:
        """Apply commits that lack their merges, and end on the tree that their net change gives."""
        binaries = [file for file in total.patch.files if file.lacks_content]
        texts = replace(total.patch, files=[f for f in total.patch.files if not f.lacks_content])
        goal, guesses = self._apply_patch(index, texts, applied) or (applied.tree, [])
        folded = []
        for incoming in commits:
            try:
                outcome = self._apply_patch(index, incoming.patch, applied)
            except DoesNotApply:
                description = incoming.patch.description
                folded.append(f"{description.subject} ({description.author})")
                continue
            if outcome and outcome[0] != applied.tree:
                _commit(index, incoming, *outcome, applied)
        goal = index.put(goal, self._binaries(index, replace(texts, files=binaries), applied))
        if goal != applied.tree:
            applied.folded += folded
            lines = [*(f"Includes {commit}" for commit in folded), total.patch.description.body]
            description = replace(total.patch.description, body="\n".join(lines).strip())
            rest = replace(total, patch=replace(total.patch, description=description))
            _commit(index, rest, goal, guesses, applied)

    def _binaries(
        self, index: Index, total: Patch, applied: AppliedPatches
    ) -> dict[str, Entry | None]:
        """A forge's net change has a binary file's id alone, so the commits must have given it."""
        entries: dict[str, Entry | None] = {}
        for file in total.files:
            path = file.paths[-1]
            if exclusions.covers(self.exclude, path) or is_leftover(path):
                continue
            present = index.repository.entries(applied.tree, *file.paths)
            blob = present[path].id if path in present else "0" * 40
            if not (file.blobs and blob.startswith(file.blobs[1])):
                raise DoesNotApply(
                    f"The commits of {total.name} do not give its version of {path}.",
                    "Fetch its branch, and add that with --git.",
                )
            entries |= {name: present.get(name) for name in file.paths}
        return entries

    def _apply_patch(
        self, index: Index, patch: Patch, applied: AppliedPatches
    ) -> tuple[str, list[Fuzz]] | None:
        """Return the tree that a patch gives, and its guesses. None if all of it is left out."""
        tree = Tree.of(index.repository, applied.tree, applied.pin, self.has_exact_paths)
        patch = self._without_omissions(patch, tree, applied)
        if not patch.files:
            return None
        guesses: list[Fuzz] = []
        for part in _split_after_new_files(patch):
            files = foreign_paths.locate(part, tree)
            try:
                diff = self._exact_diff(files, tree, guesses, applied)
                tree = replace(tree, id=index.apply(tree.id, diff))
            except _Mismatch as mismatch:
                raise _refusal(index, part, files, tree, applied.pin, mismatch.problems) from None
            except CommandFailed as failure:
                problems = stack.mismatches(part, failure).split("; ")
                raise _refusal(index, part, files, tree, applied.pin, problems) from None
        result, deleted = leftovers.delete(index, applied.tree, tree.id)
        applied.leftovers += deleted
        return result, guesses

    def _exact_diff(
        self, files: list[LocatedFile], tree: Tree, guesses: list[Fuzz], applied: AppliedPatches
    ) -> bytes:
        """Place every hunk, and return a diff of whole files. Note how well they matched."""
        contents: dict[str, bytes] = {}
        sections, problems = [], []
        for file in files:
            if file.is_new or not file.diff.hunks:
                sections.append(git_diff.section(file, tree))
                continue
            old = tree.read(file.old_path) or b""
            if not file.diff.is_renamed:
                old = contents.get(file.old_path, old)
            file_hunks = hunks.with_line_ends_of(old, file.diff.hunks)
            is_base = bool(file.diff.blobs and blob_id(old).startswith(file.diff.blobs[0]))
            try:
                if self.fuzzy:
                    new, file_guesses = fuzz.apply(file.new_path, old, file_hunks, is_base)
                    guesses += file_guesses
                else:
                    new = hunks.apply(old, file_hunks, is_base)
            except hunks.Rejected as rejected:
                problems += [
                    f"hunk {number} of {file.old_path} ({file_hunks[number - 1].header}) {reason}"
                    for number, reason in rejected.reasons.items()
                ]
                continue
            lines = hunks.Lines(old)
            applied.discrepancies += bool(file.diff.blobs) and not is_base
            for hunk in file_hunks:
                applied.discrepancies += not lines.has(hunks.old_side(hunk), hunk.old_range[0])
            contents[file.new_path] = new
            sections.append(git_diff.section(file, tree, (old, new)))
        if problems:
            raise _Mismatch(problems)
        return b"".join(sections)

    def _without_omissions(self, patch: Patch, tree: Tree, applied: AppliedPatches) -> Patch:
        """Return the patch without the files that are left out, and note those."""
        patch, omitted = leftovers.omit(patch, tree)
        applied.leftovers += omitted
        kept = []
        for file, path in zip(patch.files, foreign_paths.likeliest_paths(patch, tree), strict=True):
            if matching := [p for p in (path, *file.paths) if exclusions.covers(self.exclude, p)]:
                applied.excluded.append(matching[0])
            elif not file.lacks_content:
                kept.append(file)
            elif self.fuzzy:
                applied.without_content.append(path)
            else:
                raise DoesNotApply(
                    f"{patch.name} lacks the content of the binary file {path}.",
                    "Write the patch with `git diff --binary`.",
                )
        return replace(patch, files=kept)


class _Mismatch(Exception):
    def __init__(self, problems: list[str]) -> None:
        self.problems = problems


def _commit(
    index: Index, incoming: IncomingPatch, tree: str, guesses: list[Fuzz], applied: AppliedPatches
) -> None:
    if guesses:
        applied.fuzz[len(applied.patches)] = guesses
    applied.commit(index.repository, tree, incoming.patch.description, incoming.stem)


def _split_after_new_files(patch: Patch) -> list[Patch]:
    """In diffs that were joined with `cat`, a later one may change what an earlier one creates."""
    parts: list[list[FileDiff]] = [[]]
    created: set[str] = set()
    for file in patch.files:
        if file.paths[-1] in created:
            parts.append([])
            created.clear()
        parts[-1].append(file)
        if file.is_added or file.is_renamed or any(not hunk.old_lines for hunk in file.hunks):
            created.add(file.paths[-1])
    return [replace(patch, files=files) for files in parts]


def _refusal(
    index: Index, patch: Patch, files: list[LocatedFile], tree: Tree, pin: Pin, problems: list[str]
) -> DoesNotApply:
    with suppress(CommandFailed):
        diff = b"".join(git_diff.section(file, tree) for file in files)
        index.apply(tree.id, diff, reverse=True)
        cause = f"{patch.name} is applied already: {pin} has its changes."
        return DoesNotApply(cause, "There is nothing to add.")
    return DoesNotApply(f"{patch.name} does not apply to {pin}:{itemize(problems)}")
