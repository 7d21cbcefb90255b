"""How many of a public set of real patches git and the toolkit carry to the next vLLM release.

On each release, the patches whose anchors all match once are one series, which is checked onto the
next. Git merges them as `git rebase` does, and skips each that conflicts.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import anchor_patches
import sample_forks
from anchor_patches import AnchorPatch
from measuring import TOOLKIT
from vllm_fork import console
from vllm_fork.git import Repository
from vllm_fork.merge import three_way
from vllm_fork.patchset.config import Pin
from vllm_fork.series import stack
from vllm_fork.series.stack import Index
from vllm_fork.sync import store

COMMIT = "dfffdad749e0b90c2388903c018c2a3a84099da2"
RELEASES = ["0.22.0", "0.23.0", "0.24.0", "0.25.0"]
CARRIED = ("clean", "resolved", "merged")


def apply_fitting(index: Index, release: Pin, patches: Sequence[AnchorPatch]) -> dict[str, str]:
    """Apply in turn those that fit, and return the tree after each by its name."""
    tree, trees = release.commit, {}
    for patch in patches:
        text = (index.repository.read(tree, patch.path) or b"").decode()
        edited = patch.apply(text)
        if edited is not None and edited != text:
            tree = trees[patch.name] = sample_forks.with_text(index, tree, patch.path, edited)
    return trees


def with_git(repository: Repository, old: Pin, new: Pin, trees: dict[str, str]) -> Counter[str]:
    base, onto, outcomes = old.commit, repository.tree_of(new.commit), Counter[str]()
    for tree in trees.values():
        commit = three_way.commit_on(repository, tree, base)
        merged, conflicts = three_way.merge_trees(repository, base, onto, commit)
        if not conflicts:
            onto = merged
        outcomes["conflict" if conflicts else "clean"] += 1
        base = commit
    return outcomes


def with_toolkit(repository: Repository, old: Pin, new: Pin, trees: dict[str, str]) -> Counter[str]:
    steps = zip([old.commit, *trees.values()], trees.items(), strict=False)
    patches = [sample_forks.render(repository, base, tree, name) for base, (name, tree) in steps]
    with tempfile.TemporaryDirectory() as scratch:
        fork = Path(scratch, "fork")
        sample_forks.create(fork, old, patches)
        check = *TOOLKIT, "-C", fork, "rebase", "--check", "--json", "--to", new.release
        done = subprocess.run(check, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    outcomes = Counter[str]()
    for patch in json.loads(done.stdout)["patches"]:
        is_dependent = patch["stop"] and patch["stop"]["cause"] == "dependent"
        outcomes["dependent" if is_dependent else patch["outcome"]] += 1
        if patch["outcome"] == "failed":
            console.say(f"{old} {patch['subject']}: {patch['stop']['detail']}")
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="of github.com/Sandermage/genesis-vllm-patches")
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--commit", default=COMMIT, help="of that clone")
    options = parser.parse_args()
    folder = options.clone.resolve()
    clone = Repository.of(folder) or Repository(folder)  # The second is for a bare clone.
    if not (folder.is_dir() and clone.resolve(options.commit)):
        parser.error(f"{folder} is no git repository that has the commit {options.commit}")
    with clone.open_reader() as reader:
        patches = list(anchor_patches.read_all(reader, options.commit))
    if not patches:
        parser.error(f"{options.commit} has no patches in {anchor_patches.FOLDER}")

    pins = list(map(sample_forks.pin, options.releases))
    by_git, by_toolkit = Counter[str](), Counter[str]()
    with (
        store.open_repository().open_reader() as repository,
        stack.scratch_index(repository) as index,
    ):
        for old, new in itertools.pairwise(pins):
            with console.progress(f"Carrying from {old} to {new.release}"):
                trees = apply_fitting(index, old, patches)
                by_git += with_git(repository, old, new, trees)
                by_toolkit += with_toolkit(repository, old, new, trees)
    carried = []
    for tool, outcomes in ("git", by_git), ("vllm-fork", by_toolkit):
        carried.append(sum(outcomes[outcome] for outcome in CARRIED))
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        print(f"{tool:10} carries {carried[-1]} of {outcomes.total()}: {counts}")
    return int(carried[1] < carried[0])


if __name__ == "__main__":
    sys.exit(main())
