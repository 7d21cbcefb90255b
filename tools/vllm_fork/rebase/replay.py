"""The one loop of a transaction: merge each patch, check the result, and resolve what stops."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_fork import console
from vllm_fork.checks import runner
from vllm_fork.checks.change import Change, MergedSeries
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.checks.runner import Results
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase import import_fixes
from vllm_fork.rebase.originals import Original
from vllm_fork.rebase.overlay import PREFIX, Overlay
from vllm_fork.rebase.picking import CherryPicker, Pick
from vllm_fork.rebase.resolutions import Obstacle
from vllm_fork.rebase.transaction import Origin


@dataclass(frozen=True)
class OverlayResult:
    """What the checks found in the overlay. Paths start at the fork's root."""

    findings: Sequence[Finding] = ()
    fixed: Sequence[Finding] = ()
    rewritten: dict[str, bytes] = field(default_factory=dict)
    """The files whose imports were fixed, by their paths in the wheel."""

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.PROBLEM]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.WARNING]


@dataclass
class Replay:
    """It goes on past a stop, so that every patch is judged, and `--continue` has little to do."""

    picker: CherryPicker
    originals: Sequence[Original]
    onto: str
    """The tree that the first patch goes on top of."""
    current: str
    """The tree of the series as the fork has it now."""
    overlay: Overlay
    scratch: Path
    results: Results | None = None
    """What the checks found last."""
    rewritten: dict[str, bytes] = field(default_factory=dict)
    """The overlay's files whose imports are fixed."""
    _fixable: list[Finding] = field(default_factory=list)
    _trees: dict[tuple[str, str], str] = field(default_factory=dict)

    def run(self) -> tuple[list[Pick], OverlayResult]:
        picks: list[Pick] = []
        while True:
            self._pick_rest(picks)
            findings = self._check(picks)
            judged = [self.picker.judge(pick, findings[pick.name], picks) for pick in picks]
            for position, pick in enumerate(judged):
                if revised := self.picker.revise(pick, judged):
                    picks[position:] = [revised]
                    break
            else:
                if not self._fix_imports(findings):
                    return list(map(_with_key, judged)), self._overlay_result(findings)

    def _pick_rest(self, picks: list[Pick]) -> None:
        rest = self.originals[len(picks) :]
        if not rest:
            return
        title = f"Merging {console.count(len(rest), 'patch')} onto {self.picker.target}"
        with console.progress(title, len(rest) if len(rest) > 3 else None) as advance:
            for original in rest:
                picks.append(
                    self.picker.pick(original, picks[-1].tree if picks else self.onto, picks)
                )
                advance(1)

    def _check(self, picks: list[Pick]) -> dict[str, list[Finding]]:
        repository = self.picker.index.repository
        fixed = Overlay({**self.overlay.files, **Overlay.store(repository, self.rewritten).files})
        tip = picks[-1].tree if picks else self.onto
        old_tip = repository.tree_of(self.originals[-1].commit) if picks else self.current
        series = MergedSeries(
            repository,
            self.picker.target,
            self.scratch,
            is_strict=self.picker.options.verify,
            before=self._with_overlay(old_tip, self.overlay),
            current=self._with_overlay(self.current, self.overlay),
            base=self._with_overlay(self.onto, fixed),
            after=self._with_overlay(tip, fixed),
        )
        series.changes += [_as_change(series, pick) for pick in picks]
        base, ours, upstream, merged = (
            Modules(repository, tree) for tree in (self.current, series.current, tip, series.after)
        )
        for path, file in self.overlay.files.items():
            name, old, new = PREFIX + path, [file], [fixed.files[path]]
            change = Change(series, name, base, ours, upstream, merged, old, new, is_overlay=True)
            series.changes.append(change)
        self.results = runner.run(series, self.results)
        return self.results.findings

    def _with_overlay(self, tree: str, overlay: Overlay) -> str:
        key = tree, repr(overlay.entries)
        if key not in self._trees:
            self._trees[key] = self.picker.index.put(tree, overlay.entries)
        return self._trees[key]

    def _fix_imports(self, findings: dict[str, list[Finding]]) -> bool:
        """Rewrite the overlay's imports that have a fix, once. Return whether any had one."""
        if self.rewritten or not self.picker.options.fix_imports:
            return False
        for path, file in self.overlay.files.items():
            fixable = [finding for finding in findings[PREFIX + path] if finding.fix]
            if fixable and (text := import_fixes.fixed(file.after, fixable)) != file.after:
                self.rewritten[path] = text
                self._fixable += fixable
        return bool(self.rewritten)

    def _overlay_result(self, findings: dict[str, list[Finding]]) -> OverlayResult:
        left = [finding for path in self.overlay.files for finding in findings[PREFIX + path]]
        unfixed = {finding.identity for finding in left}
        fixed = [finding for finding in self._fixable if finding.identity not in unfixed]

        def from_the_root(finding: Finding) -> Finding:
            is_ours = finding.path in self.overlay.files
            return replace(finding, path=PREFIX + finding.path) if is_ours else finding

        return OverlayResult(
            [*map(from_the_root, left)], [*map(from_the_root, fixed)], self.rewritten
        )


def _as_change(series: MergedSeries, pick: Pick) -> Change:
    original, repository = pick.original, series.repository
    base, ours, upstream, merged = (
        Modules(repository, repository.tree_of(tree))
        for tree in (original.base, original.commit, pick.parent, pick.tree)
    )
    is_unseen = original.step.origin is not Origin.SERIES and pick.moves is not None
    return Change(
        series,
        pick.name,
        base,
        ours,
        upstream,
        merged,
        old_files=original.files,
        new_files=pick.files,
        moves=pick.moves,
        unmerged=[conflict.old_path for conflict in pick.conflicts],
        unseen_files=original.files if is_unseen else (),
    )


def _with_key(pick: Pick) -> Pick:
    """A patch that has failed its checks gets the key under which its resolution will be kept."""
    if pick.outcome.stops and pick.key is None:
        return replace(pick, key=Obstacle(pick.original.files, (), pick.findings).key)
    return pick
