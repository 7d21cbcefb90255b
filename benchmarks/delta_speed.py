"""The delta against installing the wheel, and `run` after an edit against swapping the wheel.

All run as whole commands, in turns, with warm caches. pip and uv install no dependencies.
"""

import argparse
import shutil
import sys
import tempfile
import time
import venv
from pathlib import Path

from uv import find_uv_bin

from measuring import TOOLKIT, Command, Cost, measure, summarize
from vllm_fork import storage
from vllm_fork.build import official
from vllm_fork.patchset.fork import Fork

MOST_MEGABYTES = 2
LEAST_GAIN = 5
LEAST_GAIN_OF_RUN = 2


def new_python(folder: Path) -> Path:
    venv.create(folder, clear=True, symlinks=True)
    return folder / "bin" / "python"


def install(installer: str, python: Path, wheel: Path) -> Command:
    if installer == "uv":
        return (find_uv_bin(), "pip", "install", "--python", python, "--no-deps", "-n", wheel)
    return (sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)


def compare(ours: Cost, theirs: Cost) -> float:
    """Print how many times as fast ours is, by the clock and in CPU time, and return the worse."""
    wall, cpu = theirs.seconds / ours.seconds, theirs.cpu_seconds / ours.cpu_seconds
    print(f"  That is {wall:.1f} times as fast, and {cpu:.1f} times in CPU time.")
    return min(wall, cpu)


def meets_delta_targets(fork: Fork, rounds: int) -> bool:
    measure((*TOOLKIT, "-C", fork.root, "build", "--delta"))
    (delta,) = fork.dist.glob("*.pyz")
    stock = official.resolve_artifact(fork.pin("vllm"), "x86_64").ensure_downloaded()
    megabytes = delta.stat().st_size / 1e6
    print(f"The delta has {megabytes:.2f} MB; the target is under {MOST_MEGABYTES}.")
    gains = {}
    for installer in ("pip", "uv"):
        patched = new_python(fork.root / "stock")
        measure(install(installer, patched, stock))
        installs, deltas, repeats = [], [], []
        for _ in range(rounds):
            empty = new_python(fork.root / "empty")
            installs.append(measure(install(installer, empty, delta.with_suffix(".whl"))))
            deltas.append(measure((patched, delta)))
            repeats.append(measure((patched, delta)))
            measure((patched, delta, "--undo"))
        theirs = summarize(f"{installer} install", installs)
        gains[installer] = compare(summarize(f"the delta, after {installer}", deltas), theirs)
        summarize("the delta again", repeats)
    print(f"The target is {LEAST_GAIN} times as fast as pip.")
    return megabytes < MOST_MEGABYTES and gains["pip"] >= LEAST_GAIN


def meets_run_target(fork: Fork, rounds: int) -> bool:
    toolkit = (*TOOLKIT, "-C", fork.root)
    module = min(fork.patchset.glob("overlay/*/__init__.py"))
    source = module.read_text()
    measure((*toolkit, "run", "true"))
    swaps, updates = [], []
    for _ in range(rounds):
        module.write_text(f"{source}# {time.time_ns()}\n")
        build = measure((*toolkit, "build"))
        (wheel,) = fork.dist.glob("*.whl")
        swap = measure((*toolkit, "run", "--wheel", wheel, "true"))
        megabytes = max(build.megabytes, swap.megabytes)
        busy = build.cpu_seconds + swap.cpu_seconds
        swaps.append(Cost(build.seconds + swap.seconds, megabytes, busy))
        module.write_text(f"{source}# {time.time_ns()}\n")
        updates.append(measure((*toolkit, "run", "true")))
    theirs = summarize("build, and run --wheel", swaps)
    gain = compare(summarize("run after an edit", updates), theirs)
    print(f"The target is {LEAST_GAIN_OF_RUN} times as fast.")
    return gain >= LEAST_GAIN_OF_RUN


def main() -> int:
    parts = {"delta": meets_delta_targets, "run": meets_run_target}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    source = Fork.find(Path(__file__).resolve().parent)
    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        fork = Fork(Path(scratch), Path(scratch, "patchset"))
        shutil.copytree(source.patchset, fork.patchset)
        chosen = [options.only] if options.only else parts
        met = [parts[name](fork, options.rounds) for name in chosen]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
