"""`vllm-fork build` after a change to one patch, against `wheel unpack` plus `wheel pack`.

Both run as whole commands, in turns, with warm caches and their output on the same file system.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from measuring import TOOLKIT, Command, measure, summarize
from vllm_fork import console, storage
from vllm_fork.build import official
from vllm_fork.patchset.fork import Fork

LEAST_RATIO = 8
MOST_MEGABYTES = 300


def change_a_patch(fork: Fork, round_number: int) -> None:
    """Alter a line that the last patch adds, so that no tree or wheel has been seen before."""
    path = fork.patchset / "vllm" / fork.series("vllm").patches[-1].name
    lines = path.read_text().split("\n")
    last_added = max(n for n, line in enumerate(lines) if line.startswith("+"))
    lines[last_added] += f"  # {round_number} {time.time_ns()}"
    path.write_text("\n".join(lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    source = Fork.find(Path(__file__).resolve().parent)
    base = official.resolve_artifact(source.pin("vllm"), "x86_64").ensure_downloaded()
    builds, repacks = [], []
    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        fork = Fork(Path(scratch), Path(scratch, "patchset"))
        shutil.copytree(source.patchset, fork.patchset)
        build = (*TOOLKIT, "-C", fork.root, "build")
        wheel = (sys.executable, "-m", "wheel")
        unpacked = fork.root / "unpacked"
        measure(build)
        with console.progress(f"Running {console.count(rounds, 'round')}", rounds) as advance:
            for number in range(rounds):
                change_a_patch(fork, number)
                builds.append(measure(build))
                tree = unpacked / "-".join(base.name.split("-")[:2])
                unpack: Command = (*wheel, "unpack", "-d", unpacked, base)
                repacks.append(measure(unpack, (*wheel, "pack", "-d", unpacked, tree)))
                shutil.rmtree(unpacked)
                advance(1)

    ours, theirs = summarize("vllm-fork build", builds), summarize("wheel unpack + pack", repacks)
    ratio = theirs.seconds / ours.seconds
    print(f"build is {ratio:.1f} times as fast; the target is {LEAST_RATIO}.")
    return int(ratio < LEAST_RATIO or ours.megabytes >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
