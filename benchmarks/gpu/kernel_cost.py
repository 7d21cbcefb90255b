"""Count what the int4 kernel costs on Llama-8B's layers, from its machine code. Needs no GPU.

The layers go through the engine's own op, with a Triton driver that compiles for the chosen GPU
and records each launch. With no options, it covers groups of 128 on every architecture, and the
other groups on sm_90.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import get_args

os.environ["TRITON_INTERPRET"] = "0"  # The CPU testbed turns it on.
_ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(_ROOT / "tools"), str(_ROOT / "patchset" / "overlay")]

import torch  # noqa: E402
from tqdm import tqdm  # noqa: E402

import launch_cost  # noqa: E402
from launch_cost import GPUS, Cost  # noqa: E402
from vllm_gemlite.bench.shapes import LLAMA_8B  # noqa: E402
from vllm_gemlite.formats import int4  # noqa: E402
from vllm_gemlite.gemm.int4.configs import Int4Problem  # noqa: E402

_GROUPS = (128, 64, 32, int4.WHOLE_ROW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a row for each launch")
    parser.add_argument("--cubins", type=Path, metavar="DIR", help="where to keep the cubins")
    for name, kind, choices, default in (
        ("--arch", int, list(GPUS), list(GPUS)),
        ("--dtype", str, ["bfloat16", "float16"], ["bfloat16", "float16"]),
        ("--zeros", str, get_args(int4.Zeros), get_args(int4.Zeros)),
        ("--group", int, _GROUPS, None),
        ("--rows", _positive, None, [1, 4, 16]),
    ):
        parser.add_argument(name, type=kind, choices=choices, default=default, nargs="+")
    args = parser.parse_args()
    folder = args.cubins or Path(tempfile.mkdtemp(prefix="cubins-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot keep the cubins in {folder}: {error.strerror}")

    cases = [
        (arch, Int4Problem(getattr(torch, dtype), shape.n, shape.k, group, zeros))
        for arch, dtype, zeros in itertools.product(args.arch, args.dtype, args.zeros)
        for group in args.group or (_GROUPS if arch == 90 else [128])
        for shape in LLAMA_8B
    ]
    costs = []
    for arch, problem in tqdm(cases, desc="Compiling", unit="layer", mininterval=2):
        costs += launch_cost.count(arch, problem, args.rows, folder.resolve())
    print(json.dumps(list(map(asdict, costs)), indent=1) if args.json else table(costs))


def table(costs: list[Cost]) -> str:
    """A line for each kind of layer, with the worst figure among its shapes and batch sizes."""
    kinds = defaultdict(list)
    for cost in costs:
        kinds[cost.arch, cost.dtype, cost.zeros, cost.group].append(cost)
    lines = ["arch   dtype     zeros      group  per weight  launches  spills"]
    for (arch, dtype, zeros, group), each in kinds.items():
        lines.append(
            f"sm_{arch:<4}{dtype:10}{zeros:11}{'row' if group == int4.WHOLE_ROW else group:>5}"
            f"{max(cost.instructions_per_weight for cost in each):12.2f}"
            f"{max(cost.launches for cost in each):10}"
            f"{max(cost.spill_bytes for cost in each):8}"
        )
    return "\n".join(lines)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("a batch has at least 1 row")
    return int(text)


if __name__ == "__main__":
    main()
