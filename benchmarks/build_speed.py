"""`vllm-fork build` after a change to one patch, against `wheel unpack` plus `wheel pack`.

Both run as whole commands, in turns, with warm caches and their output on the same file system.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.build import official
from vllm_fork.patchset.fork import Fork

LEAST_RATIO = 8
MOST_MEGABYTES = 300


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak resident size of the largest process, the command's children included."""


def measure(*commands: list[str | Path]) -> Cost:
    started, peak = time.perf_counter(), 0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            child = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            if child.returncode:
                log.seek(0)
                sys.exit(log.read().decode())
        peak = max(peak, usage.ru_maxrss)
    return Cost(time.perf_counter() - started, peak * 1024 / 1e6)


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
    base = official.artifact(source.pin("vllm"), "x86_64").path()
    builds, repacks = [], []
    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        fork = Fork(Path(scratch), Path(scratch, "patchset"))
        shutil.copytree(source.patchset, fork.patchset)
        build: list[str | Path] = ["-m", "vllm_fork", "-C", fork.root, "build"]
        unpacked = fork.root / "unpacked"
        measure(build)
        with console.progress(f"Running {console.count(rounds, 'round')}", rounds) as advance:
            for number in range(rounds):
                change_a_patch(fork, number)
                builds.append(measure(build))
                tree = unpacked / "-".join(base.name.split("-")[:2])
                unpack: list[str | Path] = ["-m", "wheel", "unpack", "-d", unpacked, base]
                repacks.append(measure(unpack, ["-m", "wheel", "pack", "-d", unpacked, tree]))
                shutil.rmtree(unpacked)
                advance(1)

    medians = []
    for title, costs in ("vllm-fork build", builds), ("wheel unpack + pack", repacks):
        times = [cost.seconds for cost in costs]
        medians.append(statistics.median(times))
        spread = f"{min(times):.2f} to {max(times):.2f}"
        memory = max(cost.megabytes for cost in costs)
        print(f"{title:20} {medians[-1]:6.2f} s ({spread}), {memory:.0f} MB")
    ratio = medians[1] / medians[0]
    print(f"build is {ratio:.1f} times as fast; the target is {LEAST_RATIO}.")
    return int(ratio < LEAST_RATIO or max(cost.megabytes for cost in builds) >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
