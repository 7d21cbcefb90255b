"""Race the kernels on each of Llama-8B's layers, under CUDA graphs."""

import functools
import importlib.util
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

import contenders
import setting
from vllm_gemlite.bench import race, report
from vllm_gemlite.bench.race import Checked, Contender
from vllm_gemlite.bench.shapes import Scheme
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite.tuning import Tuner
from vllm_gemlite.gemm.int4.tuning import Int4Tuner
from vllm_gemlite.gemm.tuning_cache import Mode, TuningCache

OURS, PATCHED, SAME_TILES = "this wheel", "gemlite's kernels", "released, our tiles"
GOALS = {1: 1.2, 4: 1.2, 16: 1.2, 256: 0.9}
"""For each batch size, our speed as a multiple of the fastest of stock's kernels."""
_IN_VLLM = (*report.STOCK, report.OURS)


def main() -> int:
    parser = setting.parser(__doc__)
    parser.add_argument("--autotune", choices=["off", "fast", "max"], default="fast")
    parser.add_argument("--group", type=int, choices=[32, 64, 128], default=128)
    parser.add_argument("--kernels", nargs="+", metavar="NAME", help="default: all that are here")
    parser.add_argument("--out", type=Path, help="a folder for the times and the tuning results")
    args = parser.parse_args()
    where = setting.choose_device(parser, args.check)
    gpu, scheme = device.require(), Scheme(getattr(torch, args.dtype), group=args.group)
    print(f"{gpu.name}, torch {torch.__version__}, {scheme}", flush=True)

    results: list[Checked] = []
    with ExitStack() as stack:
        offered = _without_vllm(args.autotune, args.out and TuningCache(args.out / "tuning", gpu))
        if importlib.util.find_spec("vllm") and set(args.kernels or _IN_VLLM) & set(_IN_VLLM):
            from vllm_gemlite.bench import backends

            stack.enter_context(backends.one_worker(where))
            offered |= {n: each for n, each in backends.contenders().items() if n in _IN_VLLM}
        if unknown := set(args.kernels or ()) - offered.keys():
            parser.error(f"there is no {', '.join(unknown)} here, only {', '.join(offered)}")
        chosen = {name: offered[name] for name in args.kernels or offered}
        for result in race.run(chosen, args.shapes, scheme, where, timed=not args.check):
            results.append(result)
            _show(result)
            if args.out:
                _save(args.out / f"layers-{args.dtype}.json", results, gpu.name, args.dtype)
    required = args.kernels if args.check and args.kernels else [OURS]
    on_target = args.check or report_on(results)
    all_ran = not any(each.left_out and each.kernel in required for each in results)
    return 0 if on_target and all_ran else 1


def report_on(results: list[Checked]) -> bool:
    """Print the totals over all the layers, and each goal that they miss. True if there is none."""
    whole, missed = report.totals(results), []
    times = {(each.kernel, each.rows): each.microseconds for each in whole}
    for each in whole:
        goal = GOALS.get(each.rows, 0)
        if each.kernel == OURS and each.ratio is not None and each.ratio < goal:
            speed = f"{each.ratio:.2f}x the fastest stock kernel"
            missed.append(f"{speed} at {each.rows} rows, where the goal is {goal:.2f}x")
        if each.kernel == PATCHED and (SAME_TILES, each.rows) in times:
            cost = each.microseconds / times[SAME_TILES, each.rows] - 1
            if cost > 0.02:
                missed.append(f"our fixes cost {cost:.1%} at {each.rows} rows, over the 2% allowed")
    print(report.table(whole), *(f"Missed: {each}." for each in missed), sep="\n")
    return not missed


def _without_vllm(mode: Mode, cache: TuningCache | None) -> dict[str, Contender]:
    gpu = device.require()
    tuner = Tuner(gpu, mode, cache)
    found: dict[str, Contender] = {
        OURS: functools.partial(contenders.int4_kernel, tuner=Int4Tuner(gpu, mode, cache)),
        "torch int4": contenders.torch_int4,
        "16-bit matmul": contenders.sixteen_bit,
        PATCHED: functools.partial(contenders.patched_gemlite, tuner=tuner),
    }
    if importlib.util.find_spec("gemlite"):
        found["released"] = contenders.released_gemlite
        found[SAME_TILES] = functools.partial(contenders.released_with_our_configs, tuner=tuner)
    return found


def _show(result: Checked) -> None:
    shape = f"{result.shape.k}x{result.shape.n}"
    outcome = f"left out: {result.left_out}" if result.left_out else "right"
    print(f"{shape} {result.kernel}: {outcome}")
    for each in result.timings:
        speed = f"{each.microseconds:9.1f} us {each.gigabytes_per_second:6.0f} GB/s"
        print(f"{shape:11} M={each.rows:<4} {each.kernel:20} {speed}")
    sys.stdout.flush()


def _save(path: Path, results: list[Checked], gpu: str, dtype: str) -> None:
    """Written after each result, and replaced whole, so that a killed run leaves what it had."""
    timings = [asdict(timing) for each in results for timing in each.timings]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"gpu": gpu, "dtype": dtype, "timings": timings}, indent=1))
    draft.replace(path)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
