"""Where `add` gets its commits, and the plainest such source: patch files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_fork.intake import routing, sources
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.intake.targets import Targets
from vllm_fork.sync import submodule

PatchSource = Callable[[Targets, str | None, Sequence[str]], list[AppliedPatches]]
"""It is given `--base` and the globs of `--exclude`, and returns the commits of each project."""


@dataclass(frozen=True)
class PatchFiles:
    """Files, folders, URLs and pull requests."""

    given: Sequence[str]
    fuzzy: bool = False

    def __call__(
        self, targets: Targets, base: str | None, exclude: Sequence[str]
    ) -> list[AppliedPatches]:
        remote = submodule.url(targets.fork.root, targets.chosen)
        incoming = []
        for source in self.given:
            incoming += sources.read(source, remote, self.fuzzy)
        return routing.place(targets, Applier(incoming, self.fuzzy, exclude), base)
