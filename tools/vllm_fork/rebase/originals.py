"""The patches of a transaction as commits, each on the base that it was written for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.merge import three_way
from vllm_fork.patchset import patch as patch_file
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.parked import ParkedPatch
from vllm_fork.patchset.patch import Patch
from vllm_fork.patchset.series import Series
from vllm_fork.process import CommandFailed
from vllm_fork.rebase.transaction import Origin, Step, Transaction
from vllm_fork.series import delta, stack
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index, Stack
from vllm_fork.sync import store


@dataclass(frozen=True)
class Original:
    """A patch that leads from the commit `base`, which is on top of `pin`, to `commit`."""

    repository: Repository
    step: Step
    patch: Patch
    pin: Pin
    base: str
    commit: str
    needs: Sequence[str] = ()
    """The patches that it was parked with."""

    @property
    def name(self) -> str:
        return self.step.name

    @cached_property
    def files(self) -> list[FileDelta]:
        return delta.between(self.repository, self.base, self.commit)


def load(
    index: Index, transaction: Transaction, current: Stack, commits: Mapping[str, str]
) -> list[Original]:
    """Return the original of each step. `commits` has those of new patches, if they are known."""
    repository, originals = index.repository, list[Original]()
    positions = {patch.name: number for number, patch in enumerate(current.series.patches)}
    for step in transaction.todo:
        previous = originals[-1] if originals else None
        if step.origin is Origin.SERIES:
            position = positions[step.name]
            base, commit = current.commits[position : position + 2]
            patch = current.series.patches[position]
            originals.append(Original(repository, step, patch, current.pin, base, commit))
        elif step.origin is Origin.PARKED:
            parked = current.series.find_parked(step.name)
            if parked is None:
                raise ForkError(f"{step.name} is gone.", "Run `vllm-fork rebase --abort`.")
            originals.append(_of_parked(index, step, parked, previous))
        else:
            pin, patch = transaction.source, patch_file.parse(step.name, step.patch)
            start = current.tip if transaction.on_series else pin.commit
            base = previous.commit if previous else start
            commit = commits.get(step.name) or _apply(pin, patch, base)
            originals.append(Original(repository, step, patch, pin, base, commit))
    return originals


def _of_parked(
    index: Index, step: Step, parked: ParkedPatch, previous: Original | None
) -> Original:
    repository, pin = index.repository, parked.pin
    store.ensure(pin)
    tree = repository.tree_of(pin.commit)
    try:
        if parked.base:
            tree = index.apply(tree, parked.base)
    except CommandFailed as failure:
        raise ForkError(
            f"The record of {parked.name} does not fit {pin}:{failure.tail}", "Restore it."
        ) from None
    if previous and previous.pin == pin:  # So that the last one's tree has them all.
        files = {change.path: change.new for change in repository.changes(pin.commit, tree)}
        edited = repository.entries(tree, *parked.patch.paths)
        tree = index.put(previous.commit, files | {p: edited.get(p) for p in parked.patch.paths})
    base = three_way.commit_on(repository, tree, pin.commit)
    commit = _apply(pin, parked.patch, base)
    return Original(repository, step, parked.patch, pin, base, commit, parked.needs)


def _apply(pin: Pin, patch: Patch, base: str) -> str:
    return stack.apply(store.ensure(pin), pin, Series(pin.name, b"", [patch]), base).tip
