"""Work out a whole transaction, without changing the fork."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_fork import records, storage
from vllm_fork.checks.runner import Results
from vllm_fork.filetree import read_folder
from vllm_fork.merge.cherry_pick import MergeResult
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
    merges: dict[str, MergeResult] = field(default_factory=dict)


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
    others: "Sequence[Plan]" = ()
    """Those of the transaction's other series."""

    @property
    def parts(self) -> "list[Plan]":
        return [self, *self.others]

    @property
    def stopped_pick(self) -> Pick | None:
        return next((pick for pick in self.picks if pick.outcome.stops), None)

    @property
    def stops(self) -> bool:
        """Whether this series needs a person."""
        is_broken = self.overlay.problems and self.transaction.options.verify
        return bool(self.stopped_pick or is_broken)

    @property
    def is_complete(self) -> bool:
        return not any(part.stops for part in self.parts)

    @property
    def tree(self) -> str:
        """The tree that the series ends on."""
        return self.picks[-1].tree if self.picks else self.start[-1]


@contextmanager
def make(
    fork: Fork,
    transaction: Transaction,
    commits: Mapping[str, Mapping[str, str]] | None = None,
    *,
    is_local: bool = True,
) -> Iterator[Plan]:
    """Yield a transaction's plan. `commits` has those of each series' new patches, if known.

    Without `is_local`, the resolutions that only this clone remembers are not used.
    """
    files = read_folder(fork.patchset / config.OVERLAY)
    overlay = {path: file.content for path, file in files.items()}
    with ExitStack() as resources:

        def plan(part: Transaction) -> Plan:
            known = (commits or {}).get(part.series, {})
            planned = resources.enter_context(_make_one(fork, part, known, overlay, is_local))
            overlay.update(planned.overlay.rewritten)
            return planned

        first = plan(transaction)
        has_packages = any(pin.is_package for pin in fork.config().pins.values())
        if has_packages and transaction.series == config.VLLM and transaction.moves_pin:
            from vllm_fork.rebase import following  # Slow to import.

            repository = first.index.repository
            transaction.others = following.packages(fork, transaction, repository, first.tree)
        yield replace(first, others=list(map(plan, transaction.others)))


@contextmanager
def _make_one(
    fork: Fork,
    transaction: Transaction,
    commits: Mapping[str, str],
    overlay_files: Mapping[str, bytes],
    is_local: bool,
) -> Iterator[Plan]:
    pin, target, variant = fork.pin(transaction.series), transaction.target, transaction.variant
    for source in (pin, *(other for other in (transaction.source, target) if other != pin)):
        repository = store.ensure(source)
    choice = FeatureChoice(fork.config().features, variant.features if variant else None)
    texts = {path: text for path, text in overlay_files.items() if choice.has_overlay_file(path)}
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
            CherryPicker(index, resolutions, transaction.options, target, progress.merges),
            originals.load(index, replace(transaction, todo=todo), current, commits),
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
        progress = Progress(
            progress.key, replay.results, around, gate, current.commits, progress.merges
        )
        yield Plan(transaction, index, resolutions, current, start, picks, overlay, progress)


def progress_file(fork: Fork, series: str) -> Path:
    """Return where a stopped transaction keeps its progress. Without it, all is checked again."""
    return fork.state / f"progress-{series}.json"


def _load_progress(fork: Fork, transaction: Transaction, index: Index) -> Progress:
    key = storage.key(toolkit_digest(), transaction.series_digest, transaction.target)
    stored = records.read_cached(progress_file(fork, transaction.series), Progress)
    if not (transaction.has_progress and stored and stored.key == key and stored.results):
        return Progress(key)
    is_in_store = all(map(index.repository.find, [stored.results.tree, *stored.commits]))
    return stored if is_in_store else Progress(key)
