"""The files of the patchset that a complete plan changes."""

import re
from dataclasses import replace

from vllm_fork.merge import three_way
from vllm_fork.merge.cherry_pick import cherry_pick
from vllm_fork.patchset import series as series_file
from vllm_fork.patchset.config import OVERLAY
from vllm_fork.patchset.fork import CONFIG, RESOLUTIONS, Fork
from vllm_fork.rebase import gate_update, parking
from vllm_fork.rebase.picking import Outcome
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import membership, patch_files
from vllm_fork.series.patch_files import Commit, FileUpdates
from vllm_fork.series.stack import Index


def all_changes(fork: Fork, plan: Plan) -> FileUpdates:
    """Return those of each series and the overlay, with what `fork.toml` and `gate.toml` need."""
    changes = gate_update.rewrite(fork, plan.progress.gate.changes)
    for part in plan.parts:
        target = part.transaction.target
        changes |= source_changes(part)
        is_new = target.name in fork.new_pins
        if is_new and f"{target.name}/{series_file.LISTING}" not in changes:
            continue  # It would have no patch.
        if is_new or target != part.current.pin:
            from vllm_fork.patchset import edit_config  # Slow to import.

            raw = changes.get(CONFIG) or (fork.patchset / CONFIG).read_bytes()
            changes[CONFIG] = edit_config.with_pin(raw, target)
        changes = membership.with_features(fork, target.name, changes)
    return changes


def source_changes(plan: Plan) -> FileUpdates:
    """Return the files of the series and of the overlay that change."""
    repository, current = plan.index.repository, plan.current.series
    staying = zip(current.patches, plan.start, plan.start[1:], strict=False)
    unchanged = {
        patch.name: Commit(
            repository.tree_of(parent), repository.tree_of(commit), patch.description
        )
        for patch, parent, commit in staying
    }
    commits = unchanged | {
        pick.name: Commit(pick.parent, pick.tree, pick.patch.description)
        for pick in plan.picks
        if not pick.outcome.drops
    }
    series = parking.apply(plan)
    series_file.check_length(f"patchset/{series.name}", len(commits))
    commits = _in_listed_order(plan.index, [patch.name for patch in series.patches], commits)
    exact = [name for name, commit in commits.items() if unchanged.get(name) == commit]
    changes = patch_files.difference(current, series)
    changes |= patch_files.changes(repository, series, commits, exact)
    return changes | {f"{OVERLAY}/{path}": text for path, text in plan.overlay.rewritten.items()}


def resolution_changes(plan: Plan) -> FileUpdates:
    """Return the files that would let other clones replay the plan's resolutions by hand."""
    variant, prefix = plan.transaction.variant, ""
    if variant:  # The same conflict may need another resolution in another variant.
        prefix = "-".join(re.findall(r"[\w.]+", variant.carry_options))[:100] + "-"
    changes: FileUpdates = {}
    for part in plan.parts:
        made_on = str(part.transaction.target)
        for pick in part.picks:
            if pick.key and pick.outcome in (Outcome.MANUAL, Outcome.REMEMBERED):
                files = part.resolutions.to_commit(
                    pick.key, pick.name, made_on, pick.parent, pick.tree
                )
                changes |= {f"{RESOLUTIONS}/{prefix}{name}": text for name, text in files.items()}
    return changes


def _in_listed_order(
    index: Index, listed: list[str], commits: dict[str, Commit]
) -> dict[str, Commit]:
    """Move patches up to the lines that the listing has for them, if the result stays the same."""
    order = [name for name in dict.fromkeys([*listed, *commits]) if name in commits]
    if order == list(commits):
        return commits
    tree, moved = next(iter(commits.values())).parent_tree, {}
    for name in order:
        commit = commits[name]
        if commit.parent_tree != tree:
            base = three_way.commit_on(index.repository, commit.parent_tree, None)
            ours = three_way.commit_on(index.repository, commit.tree, base)
            merged = cherry_pick(index, base, tree, ours, auto=True)
            if merged.conflicts or merged.tree == tree:
                return commits
            commit = replace(commit, parent_tree=tree, tree=merged.tree)
        moved[name], tree = commit, commit.tree
    return moved if tree == next(reversed(commits.values())).tree else commits
