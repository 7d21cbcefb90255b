"""`vllm-fork build` after a change to one patch, against copying and hashing the official wheel.

It is also set against `wheel unpack` plus `wheel pack`. All run as whole commands, in turns, with
warm caches and their output on the same file system.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measuring import TOOLKIT, Cost, measure, summarize
from vllm_fork import console, storage
from vllm_fork.build import official
from vllm_fork.patchset.fork import Fork
from vllm_fork.sync import store

MOST_RATIO = 1.6
LEAST_GAIN = 8
MOST_MEGABYTES = 300
# OpenSSL uses a processor's SHA instructions, which some builds of sha256sum do not.
COPY_AND_HASH = """
import hashlib, shutil, sys
hashlib.file_digest(open(shutil.copyfile(*sys.argv[1:]), "rb"), "sha256")
"""


def change_a_patch(fork: Fork, round_number: int) -> None:
    """Alter a line of Python that a patch adds, so that no tree or wheel has been seen before.

    The file is the largest that only one patch touches, since the build has to compile it.
    """
    patches = fork.series("vllm").patches
    users = Counter(path for patch in patches for path in patch.paths)
    pin = fork.pin("vllm")
    repository = store.ensure(pin)
    patch, file = max(
        ((p, f) for p in patches for f in p.files if users[f.paths[-1]] == 1 and f.added),
        key=lambda pair: len(repository.read(pin.commit, pair[1].paths[-1]) or b""),
    )
    body = b"\n".join(file.body)
    start = body.rindex(b"\n+") + 1
    line = body[start:].partition(b"\n")[0]
    comment = f"  # {round_number} {time.time_ns()}".encode()
    changed = body[:start] + line + comment + body[start + len(line) :]
    (fork.patchset / "vllm" / patch.name).write_bytes(patch.raw.replace(body, changed))


def repack(wheel: Path, folder: Path) -> Cost:
    tool, tree = (sys.executable, "-m", "wheel"), folder / "-".join(wheel.name.split("-")[:2])
    cost = measure((*tool, "unpack", "-d", folder, wheel), (*tool, "pack", "-d", folder, tree))
    shutil.rmtree(folder)
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--repacks", type=int, default=3, help="Rounds of the slow comparison.")
    options = parser.parse_args()

    source = Fork.find(Path(__file__).resolve().parent)
    base = official.resolve_artifact(source.pin("vllm"), "x86_64").ensure_downloaded()
    builds, copies, copies_in_python, repacks = [], [], [], []
    with tempfile.TemporaryDirectory(dir=storage.cache()) as scratch:
        fork = Fork(Path(scratch), Path(scratch, "patchset"))
        shutil.copytree(source.patchset, fork.patchset)
        build, copy = (*TOOLKIT, "-C", fork.root, "build"), fork.root / "copy.whl"
        measure(build)
        title = f"Running {console.count(options.rounds, 'round')}"
        with console.progress(title, options.rounds) as advance:
            for number in range(options.rounds):
                change_a_patch(fork, number)
                builds.append(measure(build))
                copies.append(measure(("cp", base, copy), ("sha256sum", copy)))
                copy.unlink()
                copies_in_python.append(measure((sys.executable, "-c", COPY_AND_HASH, base, copy)))
                copy.unlink()
                if number < options.repacks:
                    repacks.append(repack(base, fork.root / "unpacked"))
                advance(1)

    ours = summarize("vllm-fork build", builds)
    ratio = compare(ours, summarize("cp + sha256sum", copies))
    compare(ours, summarize("shutil + hashlib", copies_in_python))
    print(f"The target is {MOST_RATIO} times as long as cp + sha256sum.")
    misses = [ratio > MOST_RATIO, ours.megabytes >= MOST_MEGABYTES]
    if repacks:
        gain = summarize("wheel unpack + pack", repacks).seconds / ours.seconds
        print(f"  build is {gain:.1f} times as fast; the target is {LEAST_GAIN}.")
        misses.append(gain < LEAST_GAIN)
    return int(any(misses))


def compare(ours: Cost, theirs: Cost) -> float:
    """Print the ratios of the time and of the CPU time, and return the worse."""
    wall, cpu = ours.seconds / theirs.seconds, ours.cpu_seconds / theirs.cpu_seconds
    print(f"  build takes {wall:.2f} times as long, and {cpu:.2f} times the CPU time.")
    return max(wall, cpu)


if __name__ == "__main__":
    sys.exit(main())
