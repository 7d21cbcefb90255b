"""The speed of a rebase: beside git, after a stop, and as series and patches grow.

Every release is cached. Beside git, the patches are ones that it carries, since it would stop at
any other.
"""

import argparse
import itertools
import os
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import edit_sites
import sample_forks
from measuring import TOOLKIT, Command, measure, summarize
from sample_forks import pin
from vllm_fork import console, git, storage
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.series import stack
from vllm_fork.sync import store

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
FAR = "0.33.0"
"""It lacks many files of NEW."""
LENGTHS_GONE = (10, 40)
FILE_LINES = (5_000, 20_000)
MOST_TIMES_GIT = 3
MOST_SHARE_TO_CONTINUE = 1 / 3
MOST_MEGABYTES = 500
MOST_GROWTH = 1.25
"""Of the time for each patch or hunk, from the smaller case to the larger."""
MARKERS = re.compile(rb"(?ms)^<{7} .*?^={7}\n(.*?)^>{7} [^\n]*\n")


def patches(repository: Repository, old: Pin, new: Pin, paths: Iterable[str]) -> Iterable[bytes]:
    """One for each file, at a place around which upstream changed nothing, unless it is gone."""
    with stack.scratch_index(repository) as index:
        for path in paths:
            before, after = ((repository.read(p.commit, path) or b"").decode() for p in (old, new))
            lines = before.split("\n")
            quiet = [
                site
                for key, site in edit_sites.sites(path, before)
                if key[0] in ("statement", "field", "import")
                and (not after or after.count(_around(site, lines)) == 1)
            ]
            if quiet:
                text = random.Random(path).choice(quiet).edited(before)
                tree = sample_forks.with_text(index, old.commit, path, text)
                yield sample_forks.render(repository, old.commit, tree, f"Edit {path}")


def _around(site: edit_sites.Site, lines: list[str]) -> str:
    return "\n".join(lines[max(0, site.start - 4) : site.stop + 4])


def fork_with(
    folder: Path, contents: list[bytes], old: Pin, new: Pin
) -> tuple[Command, list[Path]]:
    """The command that checks a new fork, and its patches."""
    files = sample_forks.create(folder, old, contents)
    # Everything is still verified and reported. Of hundreds of random edits, one may fail.
    return (*TOOLKIT, "-C", folder, "rebase", "--check", "--no-verify", "--to", new.release), files


def sample(old: Pin, new: Pin, count: int, gone: bool) -> list[bytes]:
    """Patches to files drawn from those that upstream changed, or else deleted."""
    with store.open_repository().open_reader() as repository, console.progress("Writing patches"):
        changes = repository.changes(old.commit, new.commit)
        paths = [c.path for c in changes if c.old and (c.new is None) == gone]
        paths = [path for path in paths if path.startswith("vllm/") and path.endswith(".py")]
        random.Random(0).shuffle(paths)
        found = list(itertools.islice(patches(repository, old, new, paths), count))
    assert len(found) == count
    return found


def beside_git(scratch: Path, rounds: int) -> bool:
    old, new = pin(OLD), pin(NEW)
    with store.open_repository().open_reader() as repository:
        six = list(patches(repository, old, new, HOOK_FILES))
    assert len(six) == len(HOOK_FILES)
    check, files = fork_with(scratch / "six", six, old, new)
    clone = Repository(scratch / "clone" / ".git", scratch / "clone")
    clone.create()
    for each in (old, new):
        clone.copy_from(store.open_repository(), f"{each.commit}:refs/tags/v{each.version}")
    in_clone = ("git", "-C", scratch / "clone")
    checks, applications = [], []
    for _ in range(rounds):
        measure((*in_clone, "checkout", f"v{OLD}"))
        checks.append(measure(check))
        checkout = (*in_clone, "checkout", f"v{NEW}")
        applications.append(measure(checkout, (*in_clone, "am", "-3", *files)))
    ours = summarize("rebase --check, 6 patches", checks)
    ratio = ours.cpu_seconds / summarize("git checkout + git am -3", applications).cpu_seconds
    print(f"The check takes {ratio:.2f} times git's CPU time. The target is {MOST_TIMES_GIT}.")
    return ratio <= MOST_TIMES_GIT and ours.megabytes < MOST_MEGABYTES


def after_a_stop(scratch: Path, rounds: int) -> bool:
    """Move this fork back to NEW. Each conflict is settled for the patch, so checks may fail."""
    pin(NEW)
    folder = scratch / "fork"
    shutil.copytree(Path(__file__).parents[1] / "patchset", folder / "patchset")
    measure((*TOOLKIT, "-C", folder, "sync"))
    rebase: Command = (*TOOLKIT, "-C", folder, "rebase", "--no-verify")
    checks = [measure((*rebase, "--check", "--to", NEW), status=1) for _ in range(rounds)]
    whole = summarize(f"this fork onto {NEW}", checks)
    summarize("up to the first stop", [measure((*rebase, "--to", NEW), status=1)])
    workspace, shares = folder / "work" / "vllm", []
    while (folder / ".vllm-fork" / "rebase.json").exists():
        take_the_patchs_side(Repository(workspace / ".git", workspace), workspace)
        cost = summarize("--continue", [measure((*rebase, "--continue"), status=None)])
        shares.append(cost.cpu_seconds / whole.cpu_seconds)
    *stopping, landing = shares
    print(f"--continue takes at most {max(stopping):.2f} of a check. The target is a third.")
    print(f"The last takes {landing:.2f}, with the checkouts of upstream/ and work/.")
    return max(shares) <= MOST_SHARE_TO_CONTINUE and whole.megabytes < MOST_MEGABYTES


def take_the_patchs_side(repository: Repository, workspace: Path) -> None:
    for path in repository.text("diff", "--name-only", "--diff-filter=U").splitlines():
        (workspace / path).write_bytes(MARKERS.sub(rb"\1", (workspace / path).read_bytes()))
    repository.run("add", "--all")


def hunks(scratch: Path, rounds: int) -> bool:
    """One patch makes the same edit in each function of a file, and upstream one beside it."""
    costs = []
    for lines in FILE_LINES:
        upstream, folder = scratch / f"upstream-{lines}", scratch / f"hunks-{lines}"
        body = (
            "(x):\n    a = x + 1\n    b = a * 2\n    c = b - 0\n    d = c + 1\n    return d\n\n\n"
        )
        text = "".join(f"def f{number}{body}" for number in range(lines // 8))
        repository = Repository(upstream / ".git", upstream)
        repository.create()
        (upstream / "vllm").mkdir()
        versions = {"old": text, "new": text.replace("c + 1", "c + 2", 1)}
        for tag, version in (versions | {"ours": text.replace("- 0", "- 7")}).items():
            (upstream / "vllm" / "large.py").write_text(version)
            repository.run("add", "--all")
            repository.run("commit", "-m", tag, f"--author={git.NAME} <{git.EMAIL}>")
            repository.run("tag", tag)
        (upstream / "edit.patch").write_bytes(repository.run("diff", "old", "ours"))
        measure((*TOOLKIT, "init", folder, "--empty", "--git", upstream, "--rev", "old"))
        measure((*TOOLKIT, "-C", folder, "add", upstream / "edit.patch"))
        check = (*TOOLKIT, "-C", folder, "rebase", "--check", "--to", "new")
        costs.append(
            summarize(f"{lines // 8} hunks, {lines} lines", [measure(check) for _ in range(rounds)])
        )
    ratio = (costs[1].cpu_seconds / FILE_LINES[1]) / (costs[0].cpu_seconds / FILE_LINES[0])
    print(f"Each hunk of the larger patch takes {ratio:.2f} times as much CPU time.")
    return ratio <= MOST_GROWTH


def growth(scratch: Path, rounds: int, gone: bool) -> bool:
    old, new = (pin(NEW), pin(FAR)) if gone else (pin(OLD), pin(NEW))
    lengths, title = (LENGTHS_GONE, "gone") if gone else (LENGTHS, "changed")
    many, costs = sample(old, new, max(lengths), gone), []
    for length in lengths:
        check, _ = fork_with(scratch / f"{title}-{length}", many[:length], old, new)
        runs = [measure(check, status=int(gone)) for _ in range(rounds)]
        costs.append(summarize(f"{length} patches, files {title}", runs))
    ratio = (costs[1].cpu_seconds / lengths[1]) / (costs[0].cpu_seconds / lengths[0])
    print(f"Each patch of the longer series takes {ratio:.2f} times as much CPU time.")
    return ratio <= MOST_GROWTH and costs[1].megabytes < MOST_MEGABYTES


def main() -> int:
    parts: dict[str, Callable[[Path, int], bool]] = {
        "git": beside_git,
        "continue": after_a_stop,
        "hunks": hunks,
        "changed": partial(growth, gone=False),
        "gone": partial(growth, gone=True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    os.environ |= {"GIT_COMMITTER_NAME": git.NAME, "GIT_COMMITTER_EMAIL": git.EMAIL}
    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        met = [parts[name](Path(scratch), options.rounds) for name in options.only or parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
