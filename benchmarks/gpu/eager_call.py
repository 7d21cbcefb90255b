"""Time the Python in an eager call of the int4 op, beside that of an earlier commit. Needs no GPU.

The op runs on Llama-8B's layers with a Triton driver that compiles for an H100 and launches
nothing. So the driver's own time is left out, and tensors come from the CPU's allocator.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_SOURCES = ["patchset/overlay", "tools"]
_CALLS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit's op")
    parser.add_argument("--rows", type=int, default=1, choices=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="N")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(_microseconds(args.rows)))
        return
    with tempfile.TemporaryDirectory() as folder:
        trees = {"this tree": _ROOT}
        if args.against:
            if not _extract(args.against, folder):
                parser.error(f"git cannot read the sources of {args.against}")
            trees[args.against] = Path(folder)
        # The trees take turns, so that a busy spell of the machine meets both.
        rounds = [
            {name: _time_tree(tree, args.rows) for name, tree in trees.items()}
            for _ in range(args.rounds)
        ]
    best = {name: min(times[name] for times in rounds) for name in trees}
    for name, microseconds in best.items():
        print(f"{name}: {microseconds:.1f} us for each call")
    if args.against:
        print(f"ratio: {best['this tree'] / best[args.against]:.2f}")


def _extract(commit: str, folder: str) -> bool:
    command = ["git", "archive", "--end-of-options", commit, *_SOURCES]
    archive = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        return False
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return True


def _time_tree(tree: Path, rows: int) -> float:
    path = os.pathsep.join(str(tree / source) for source in _SOURCES)
    env = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0"}
    command = [sys.executable, __file__, "--child", "--rows", str(rows)]
    return float(json.loads(subprocess.check_output(command, env=env)))


def _microseconds(rows: int) -> float:
    """The mean over the layers, of the quickest of many runs."""
    from functools import partial
    from unittest import mock

    import torch
    import triton

    from vllm_cpu_testbed import pretend_gpu
    from vllm_gemlite.bench.shapes import LLAMA_8B
    from vllm_gemlite.gemm.device import Gpu
    from vllm_gemlite.gemm.int4 import op, self_check
    from vllm_gemlite.gemm.int4.configs import Int4Problem
    from vllm_gemlite.gemm.int4.tuning import Int4Tuner

    triton.runtime.driver.set_active(pretend_gpu.Gpu("H100", 90, 132))
    tuner, seconds = Int4Tuner(Gpu("H100", 90, 132, 0)), []
    for shape in LLAMA_8B:
        problem = Int4Problem(torch.bfloat16, shape.n, shape.k, 128, "symmetric")
        with mock.patch.object(self_check.Sample, "check"):  # Nothing runs, so nothing is right.
            op.prepare(problem, torch.device("cpu"), tuner)
        weights = self_check.random_weights(problem, torch.Generator())
        with torch.inference_mode():
            call = partial(op.linear, torch.empty(rows, shape.k, dtype=problem.dtype), weights)
            seconds.append(min(timeit.repeat(call, number=_CALLS, repeat=30)) / _CALLS)
    return 1e6 * sum(seconds) / len(seconds)


if __name__ == "__main__":
    main()
