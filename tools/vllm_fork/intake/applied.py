"""What every source of patches returns: commits in the store, and what was left out of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import exclusions
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.series import patch_files, stack


@dataclass(frozen=True)
class Fuzz:
    """A hunk whose place is a guess."""

    path: str
    where: str
    """The function that it landed in."""
    detail: str
    kind: str = "fuzz"
    fix: str | None = None


@dataclass(frozen=True)
class AppliedPatch:
    commit: str
    description: Description
    stem: str
    """What to name its file after."""
    patch: Patch

    @property
    def paths(self) -> list[str]:
        return self.patch.paths


@dataclass
class AppliedPatches:
    """A line of commits, which leads from the commit `start` to `tree`."""

    pin: Pin
    start: str
    """The pin's commit, or the tip of the series on it."""
    tree: str
    patches: list[AppliedPatch] = field(default_factory=list)
    fuzz: dict[int, list[Fuzz]] = field(default_factory=dict)
    """By the patch's position."""
    leftovers: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    without_content: list[str] = field(default_factory=list)
    """Binary files that a diff names, and that `patch` passes over."""
    folded: list[str] = field(default_factory=list)
    """Commits that apply only together with a merge."""
    discrepancies: int = 0
    """How many blob ids and line numbers say that the patches were made on another tree."""

    @property
    def tip(self) -> str:
        return self.patches[-1].commit if self.patches else self.start

    @property
    def guesses(self) -> int:
        return sum(map(len, self.fuzz.values()))

    def commit(
        self, repository: Repository, tree: str, description: Description, stem: str
    ) -> None:
        """Append a commit that has this tree."""
        commit = stack.commit(repository, tree, self.tip, description)
        patch = patch_files.render(repository, patch_files.Commit(self.tree, tree, description))
        self.patches.append(AppliedPatch(commit, description, stem, patch))
        self.tree = tree


def report_omissions(results: Sequence[AppliedPatches], exclude: Sequence[str]) -> None:
    """Name all that was left out, and raise if that was everything."""
    excluded = [path for applied in results for path in applied.excluded]
    leftovers = [path for applied in results for path in applied.leftovers]
    without_content = [path for applied in results for path in applied.without_content]
    exclusions.report(exclude, excluded)
    for heading, names in {
        "these leftovers are left out": leftovers,
        "the diff lacks the content of these, which are left out": without_content,
    }.items():
        if names:
            console.warn(f"{heading}:{itemize(names, len(names))}")
    if any(applied.patches for applied in results):
        return
    if excluded or without_content:
        raise ForkError("There is nothing to add but what is left out.")
    raise ForkError("There is nothing to add but leftovers.")
