"""Work out a whole transaction, without changing the fork."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_fork import records, storage
from vllm_fork.checks.runner import Results
from vllm_fork.filetree import read_folder
from vllm_fork.patchset import config
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import RESOLUTIONS, Fork
from vllm_fork.rebase import gate_update, originals, surroundings
from vllm_fork.rebase.gate_update import GateUpdate
from vllm_fork.rebase.overlay import Overlay
from vllm_fork.rebase.picking import CherryPicker, Pick
from vllm_fork.rebase.replay import OverlayResult, Replay
from vllm_fork.rebase.resolutions import Resolutions
from vllm_fork.rebase.surroundings import Surroundings
from vllm_fork.rebase.transaction import Action, Origin, Transaction, toolkit_digest
from vllm_fork.series import stack
from vllm_fork.series.stack import Index, Stack
from vllm_fork.sync import store


@dataclass(frozen=True)
class Progress:
    """What a stopped transaction has worked out, and need not work out again."""

    key: str
    """Of the toolkit, the series and the target."""
    results: Results | None = None
    surroundings: dict[str, Surroundings] = field(default_factory=dict)
    gate: GateUpdate = field(default_factory=GateUpdate)
    commits: list[str] = field(default_factory=list)
    """Those of the series as the fork has it."""


@dataclass(frozen=True)
class Plan:
    """What a transaction would do to each patch and to the overlay."""

    transaction: Transaction
    index: Index
    resolutions: Resolutions
    current: Stack
    """The series as the fork has it."""
    start: list[str]
    """The target's commit, and then those of the patches that stay as they are."""
    picks: list[Pick]
    overlay: OverlayResult
    progress: Progress

    @property
    def stopped_pick(self) -> Pick | None:
        return next((pick for pick in self.picks if pick.outcome.stops), None)

    @property
    def is_complete(self) -> bool:
        return not (
            self.stopped_pick or (self.overlay.problems and self.transaction.options.verify)
        )


@contextmanager
def make(
    fork: Fork,
    transaction: Transaction,
    commits: Mapping[str, str] | None = None,
    *,
    is_local: bool = True,
) -> Iterator[Plan]:
    """Yield a transaction's plan. `commits` has those of its new patches, if they are known.

    Without `is_local`, the resolutions that only this clone remembers are not used.
    """
    pin, target, variant = fork.pin(transaction.series), transaction.target, transaction.variant
    for source in (pin, *(other for other in (transaction.source, target) if other != pin)):
        repository = store.ensure(source)
    choice = FeatureChoice(fork.config().features, variant.features if variant else None)
    files = read_folder(fork.patchset / config.OVERLAY)
    texts = {path: file.content for path, file in files.items() if choice.has_overlay_file(path)}
    todo = [
        step if choice.has_patch(pin.name, step.name) else replace(step, action=Action.OMIT)
        for step in transaction.todo
    ]
    with (
        repository.open_reader() as reader,
        stack.scratch_index(reader) as index,
        tempfile.TemporaryDirectory(prefix="vllm-fork-") as scratch,
    ):
        progress, series = _load_progress(fork, transaction, index), fork.series(pin.name)
        current = Stack(reader, pin, series, progress.commits)
        if not progress.commits:
            current = stack.apply(reader, pin, series)
        popped = sum(step.origin is Origin.SERIES for step in todo)
        start = [target.commit, *current.commits[1 : len(current.commits) - popped]]
        local = fork.state / RESOLUTIONS if is_local else None
        resolutions = Resolutions(index, fork.patchset / RESOLUTIONS, local)
        replay = Replay(
            CherryPicker(index, resolutions, transaction.options, target),
            originals.load(index, replace(transaction, todo=todo), current, commits or {}),
            onto=reader.tree_of(start[-1]),
            current=reader.tree_of(current.tip),
            overlay=Overlay.store(reader, texts),
            scratch=Path(scratch),
        )
        replay.results = progress.results
        picks, overlay = replay.run()
        around = {
            pick.name: progress.surroundings.get(pick.name) or surroundings.of(pick, target)
            for pick in picks
            if (pick.attempt or pick).tree != pick.parent or pick.outcome.stops
        }
        gate = GateUpdate()
        if transaction.moves_pin:
            gate = gate_update.plan(fork, pin, target, reader, progress.gate)
        progress = Progress(progress.key, replay.results, around, gate, current.commits)
        yield Plan(transaction, index, resolutions, current, start, picks, overlay, progress)


def progress_file(fork: Fork) -> Path:
    """Return where a stopped transaction keeps its progress. Without it, all is checked again."""
    return fork.state / "progress.json"


def _load_progress(fork: Fork, transaction: Transaction, index: Index) -> Progress:
    key = storage.key(toolkit_digest(), transaction.series_digest, transaction.target)
    stored = records.read_cached(progress_file(fork), Progress)
    if not (transaction.owns_workspace and stored and stored.key == key and stored.results):
        return Progress(key)
    is_in_store = all(map(index.repository.find, [stored.results.tree, *stored.commits]))
    return stored if is_in_store else Progress(key)
