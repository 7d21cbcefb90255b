"""Time the int4 kernel's variants against its default config, on each of Llama-8B's layers.

They are what `--gemlite-autotune max` tries, and the default with programmatic dependent launch.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

import setting
from vllm_gemlite.gemm import batches, device
from vllm_gemlite.gemm.int4 import configs
from vllm_gemlite.gemm.int4.configs import Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.self_check import Sample
from vllm_gemlite.gemm.int4.tuning import Int4Tuner


def main() -> int:
    parser = setting.parser(__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 256, 64])
    parser.add_argument("--out", type=Path, help="a folder for variants.jsonl")
    args = parser.parse_args()
    where = setting.choose_device(parser, args.check)
    tuner, faults = Int4Tuner(device.require()), 0
    for rows in args.rows:
        for shape in args.shapes:
            problem = Int4Problem(getattr(torch, args.dtype), shape.n, shape.k, 128, "symmetric")
            sample, title = Sample(problem, where), f"{shape.k}x{shape.n} M={rows}"
            bucket = configs.BUCKETS[batches.bucket_index(configs.BUCKETS, rows)]
            variants = _distinct_variants(tuner, problem, bucket, rows)
            right = []
            for config in variants:
                if fault := tuner.find_fault(sample, config, bucket):
                    print(f"{title} {_changes(config, variants[0])}: left out: {fault}")
                    faults += "shared memory" not in fault
                else:
                    right.append(config)
            print(f"{title}: {len(right)} of {len(variants)} variants are right", flush=True)
            if not args.check:
                times = tuner.time(sample, rows, right)
                _report(title, times, variants[0], args.out)
    return 1 if faults else 0


def _distinct_variants(
    tuner: Int4Tuner, problem: Int4Problem, bucket: int, rows: int
) -> list[Int4Config]:
    variants = configs.variants(bucket, problem, tuner.gpu)
    if tuner.gpu.capability >= 90:
        variants.insert(1, replace(variants[0], pdl=True))
    return configs.distinct(variants, rows, problem, tuner.gpu)


def _report(
    title: str, times: dict[Int4Config, float], default: Int4Config, out: Path | None
) -> None:
    best = sorted(times, key=times.__getitem__)[:3]
    for config in times:
        if config in best or config.pdl or config == default:
            ratio = (
                f", {times[default] / times[config]:.2f}x the default" if default in times else ""
            )
            print(
                f"  {times[config] * 1e6:7.1f} us{ratio}: {_changes(config, default)}", flush=True
            )
    if out:
        out.mkdir(parents=True, exist_ok=True)
        with (out / "variants.jsonl").open("a") as file:
            for config, seconds in times.items():
                record = {"case": title, "config": asdict(config), "microseconds": seconds * 1e6}
                print(json.dumps(record), file=file)


def _changes(config: Int4Config, default: Int4Config) -> str:
    changed = sorted(asdict(config).items() - asdict(default).items())
    return ", ".join(f"{name}={value}" for name, value in changed) or "default"


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
