"""Time each of Llama-8B's layers with each kernel, under CUDA graphs."""

import argparse
import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import contenders
from contenders import Layer, Matrix
from vllm_gemlite.kernels import cards, stopwatch, tuning
from vllm_gemlite.kernels.results import Results

LLAMA_8B = ["4096x6144", "4096x4096", "4096x28672", "14336x4096"]
BATCHES = (1, 4, 16, 64, 256)
OURS, SAME_TILES, DENSE = "this wheel", "released, our tiles", "16-bit matmul"
STOCK = ("marlin", "machete", "humming")


@dataclass
class Timing:
    kernel: str
    shape: str
    rows: int
    microseconds: float
    gigabytes_per_second: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--autotune", choices=["off", "fast", "max"], default="fast")
    parser.add_argument("--shapes", nargs="+", default=LLAMA_8B, metavar="INPUTSxOUTPUTS")
    parser.add_argument("--out", type=Path, help="a folder for the times and the tuning results")
    parser.add_argument("--check", action="store_true", help="check each kernel, and time none")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        if not args.check:
            parser.error("timing needs a GPU. On the CPU testbed, --check runs the rest.")
        importlib.import_module("vllm_cpu_testbed.gemlite_support").install()
        importlib.reload(cards)
    card = cards.current()
    assert card is not None
    print(f"{card.name}, torch {torch.__version__}, {args.dtype}, groups of {contenders.GROUP}")

    tuner = tuning.Tuner(card, args.autotune, args.out and Results(args.out / "tuning", card))
    device, timings = "cuda" if torch.cuda.is_available() else "cpu", []
    for shape in args.shapes:
        inputs, outputs = map(int, shape.split("x"))
        matrix = Matrix.random(inputs, outputs, getattr(torch, args.dtype), device)
        for name, build in _contenders(tuner).items():
            try:
                _check(build(matrix), matrix)
                if args.check:
                    print(f"{shape} {name}: right")
                else:
                    timings += _time(name, shape, build, matrix, card)
            except Exception as error:
                if name == OURS:
                    raise
                print(f"{shape} {name}: left out: {str(error).strip().splitlines()[:1]}")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        report = {"gpu": card.name, "dtype": args.dtype, "timings": list(map(asdict, timings))}
        (args.out / f"layers-{args.dtype}.json").write_text(json.dumps(report, indent=1))
    return 0 if args.check or report_on(timings) else 1


def _contenders(tuner: tuning.Tuner) -> dict[str, Callable[[Matrix], Layer]]:
    found: dict[str, Callable[[Matrix], Layer]] = {
        OURS: functools.partial(contenders.ours, tuner=tuner),
        "torch int4": contenders.torch_int4,
        DENSE: contenders.sixteen_bit,
    }
    if importlib.util.find_spec("gemlite"):
        found |= {"released": contenders.released, SAME_TILES: contenders.released_with_our_tiles}
    if importlib.util.find_spec("vllm"):
        backends = (*STOCK, "gemlite")
        found |= {name: functools.partial(contenders.in_vllm, backend=name) for name in backends}
    return found


def _inputs(matrix: Matrix, rows: int) -> torch.Tensor:
    return torch.randn(rows, matrix.codes.shape[1], device=matrix.codes.device).to(matrix.scales)


def _check(layer: Layer, matrix: Matrix) -> None:
    """A kernel that is set up wrongly could be quick for the wrong reason."""
    weight = matrix.dequantized().float()
    for rows in BATCHES:
        expected = (x := _inputs(matrix, rows)).float() @ weight.T
        if not (error := (layer(x) - expected).norm() / expected.norm()) < 0.1:
            raise RuntimeError(f"wrong by {error:.0%} for {rows} rows")


def _time(
    name: str, shape: str, build: Callable[[Matrix], Layer], matrix: Matrix, card: cards.Card
) -> list[Timing]:
    weights = [matrix.dequantized()] if name == DENSE else matrix.operands()
    copies = [build(matrix) for _ in range(stopwatch.copies_needed(weights, card))]
    size = sum(tensor.nbytes for tensor in weights if tensor is not None)
    timings = []
    for rows in BATCHES:
        x = _inputs(matrix, rows)
        seconds = stopwatch.seconds(lambda layer: layer(x), copies, milliseconds=10)  # noqa: B023
        moved = size + x.itemsize * rows * sum(matrix.codes.shape)
        timings.append(Timing(name, shape, rows, seconds * 1e6, moved / seconds / 1e9))
    return timings


def report_on(timings: list[Timing]) -> bool:
    """Print the times, and their ratios over a whole block of the model. True if on target."""
    totals: dict[int, dict[str, list[float]]] = {rows: {} for rows in BATCHES}
    for each in timings:
        totals[each.rows].setdefault(each.kernel, []).append(each.microseconds)
        speed = f"{each.microseconds:9.1f} us {each.gigabytes_per_second:6.0f} GB/s"
        print(f"{each.shape:11} M={each.rows:<4} {each.kernel:20} {speed}")
    on_target = True
    for rows, times in totals.items():
        whole = {name: sum(each) for name, each in times.items() if len(each) == len(times[OURS])}
        ratios = {name: total / whole[OURS] for name, total in whole.items() if name != OURS}
        print(f"M={rows}: our speed against", ", ".join(f"{n} {r:.2f}x" for n, r in ratios.items()))
        stock = min((ratios[name] for name in STOCK if name in ratios), default=None)
        if rows <= 16 and stock is not None and stock < 1.1:
            on_target = False
            print(f"  Missed: {stock:.2f}x the fastest stock kernel, where the goal is 1.10x.")
        if (cost := 1 / ratios.get(SAME_TILES, 1) - 1) > 0.02:
            on_target = False
            print(f"  Missed: our fixes cost {cost:.1%}, where the limit is 2%.")
    return on_target


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
