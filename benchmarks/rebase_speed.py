"""`vllm-fork rebase --check` against `git checkout` plus `git am -3`, and on longer series.

Both releases are cached. The patches are ones that git carries, since it would stop at any other.
"""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

import edit_sites
from measuring import TOOLKIT, Command, measure, summarize
from vllm_fork import console, git, storage
from vllm_fork.git import Entry, Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description
from vllm_fork.series import patch_files, stack
from vllm_fork.sync import releases, store

OLD, NEW = "0.34.0", "0.35.0"
HOOK_FILES = [
    "vllm/config/kernel.py",
    "vllm/engine/arg_utils.py",
    "vllm/entrypoints/openai/chat_completion/serving.py",
    "vllm/entrypoints/openai/completion/serving.py",
    "vllm/envs.py",
    "vllm/model_executor/kernels/linear/__init__.py",
]
LENGTHS = (30, 300)
MOST_MEGABYTES = 500
MOST_GROWTH = 1.25
"""Of the time for each patch, from the shorter series to the longer."""


def patches(repository: Repository, old: Pin, new: Pin, paths: Iterable[str]) -> Iterable[bytes]:
    """One for each file, at a place around which upstream changed nothing."""
    with stack.scratch_index(repository) as index:
        for path in paths:
            before, after = ((repository.read(p.commit, path) or b"").decode() for p in (old, new))
            lines = before.split("\n")
            quiet = [
                site
                for key, site in edit_sites.sites(path, before)
                if key[0] in ("statement", "field", "import")
                and after.count("\n".join(lines[max(0, site.start - 4) : site.stop + 4])) == 1
            ]
            if quiet:
                text = random.Random(path).choice(quiet).edited(before)
                mode = repository.entries(old.commit, path)[path].mode
                tree = index.put(old.commit, {path: Entry(mode, repository.store(text.encode()))})
                description = Description.of(git.NAME, git.EMAIL, git.DATE, f"Edit {path}")
                yield patch_files.render(
                    repository, patch_files.Commit(old.commit, tree, description)
                ).raw


def fork_with(folder: Path, contents: list[bytes]) -> tuple[Command, list[Path]]:
    """The command that checks a new fork, and its patches."""
    measure((*TOOLKIT, "init", folder, "--empty", "--version", OLD))
    files = [folder / "patchset" / "vllm" / f"{n}.patch" for n in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)
    files[0].with_name("series").write_text("".join(f"{file.name}\n" for file in files))
    # Everything is still verified and reported. Of hundreds of random edits, one may fail.
    return (*TOOLKIT, "-C", folder, "rebase", "--check", "--no-verify", "--to", NEW), files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    os.environ |= {"GIT_COMMITTER_NAME": git.NAME, "GIT_COMMITTER_EMAIL": git.EMAIL}

    old, new = (releases.fetch_pin(Pin("vllm", ""), Version(version)) for version in (OLD, NEW))
    with store.open_repository().open_reader() as repository, console.progress("Writing patches"):
        six = list(patches(repository, old, new, HOOK_FILES))
        changes = repository.changes(old.commit, new.commit)
        changed = [c.path for c in changes if c.old and c.new and c.path.endswith(".py")]
        changed = [path for path in changed if path.startswith("vllm/")]
        sample = random.Random(0).sample(changed, 2 * max(LENGTHS))
        many = list(patches(repository, old, new, sample))
    assert len(six) == len(HOOK_FILES)

    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        check, files = fork_with(Path(scratch, "six"), six)
        clone = Repository(Path(scratch, "clone", ".git"), Path(scratch, "clone"))
        clone.create()
        for pin in (old, new):
            clone.copy_from(store.open_repository(), f"{pin.commit}:refs/tags/v{pin.version}")
        in_clone = ("git", "-C", Path(scratch, "clone"))
        checks, applications = [], []
        for _ in range(rounds):
            measure((*in_clone, "checkout", f"v{OLD}"), check)
            checks.append(measure(check))
            checkout = (*in_clone, "checkout", f"v{NEW}")
            applications.append(measure(checkout, (*in_clone, "am", "-3", *files)))
        ours = summarize("rebase --check, 6 patches", checks)
        ratio = ours.seconds / summarize("git checkout + git am -3", applications).seconds
        print(f"rebase --check takes {ratio:.2f} times as long; the target is 1.")

        costs = []
        for length in LENGTHS:
            check, _ = fork_with(Path(scratch, str(length)), many[:length])
            runs = [measure(check) for _ in range(3)]
            costs.append(summarize(f"rebase --check, {length} patches", runs))
    growth = (costs[1].seconds / LENGTHS[1]) / (costs[0].seconds / LENGTHS[0])
    print(f"Each patch of the longer series takes {growth:.2f} times as long.")
    return int(ratio > 1 or growth > MOST_GROWTH or costs[1].megabytes >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
