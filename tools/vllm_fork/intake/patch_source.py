"""Where `add` gets its commits, and the plainest such source: patch files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_fork.intake import placing, sources
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.patchset import series
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.sync import submodule

PatchSource = Callable[[Fork, Pin, str | None, Sequence[str]], AppliedPatches]
"""It is given the fork, the series' pin, `--base` and the globs of `--exclude`."""


@dataclass(frozen=True)
class PatchFiles:
    """Files, folders, URLs and pull requests."""

    given: Sequence[str]
    fuzzy: bool = False

    def __call__(
        self, fork: Fork, pin: Pin, base: str | None, exclude: Sequence[str]
    ) -> AppliedPatches:
        remote = submodule.url(fork.root, pin)
        incoming = []
        for source in self.given:
            incoming += sources.read(source, remote, self.fuzzy)
        length = len(fork.series(pin.name).patches) + len(incoming)
        series.check_length(f"patchset/{pin.name}", length)
        return placing.place(fork, pin, Applier(incoming, self.fuzzy, exclude), base)
