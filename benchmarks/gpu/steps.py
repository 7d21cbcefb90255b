"""The GPU bundle's quarter of an hour, the most valuable step first. No failure stops a later step.

What only checks or compiles runs side by side, and fills the caches. What is timed runs alone.
Each step has a time by which it must end, so one that is quick leaves more for the next.

The arguments go to layer_speed.py. With `--check`, nothing is timed.
`STEPS` chooses among the steps, `MINUTES` stretches them all, and `EXPERTS` has arguments for
expert_check.py.
"""

import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from jobs import Jobs
from vllm_gemlite.methods.names import PRESETS

OURS, STOCK = "this wheel", ("marlin", "machete", "humming")
_PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "markers=long", "-m", ""]
"""The tests that are marked as long run too: a GPU makes them short."""
_MINUTES = 15
_PACKAGES = Path(__file__).parent / "packages"
_VARIANT_ROWS = ("1", "16", "256", "2048", "64")
# vLLM's torch.compile pipeline needs a later torch than 2.11. Decoding still runs from graphs.
_DECODE_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
_SERVING_ENGINE = {
    "attention_backend": "TRITON_ATTN",
    # Four engines share the GPU, so none may size its cache by the memory that is free.
    "gpu_memory_utilization": 0.2,
    "kv_cache_memory_bytes": 2 << 30,
    "max_num_batched_tokens": 1024,
    "compilation_config": _DECODE_GRAPHS | {"decode_cudagraph_capture_request_sizes": [1, 32]},
}
_EXPERTS_ENGINE = {
    "attention_backend": "TRITON_ATTN",
    "compilation_config": _DECODE_GRAPHS | {"decode_cudagraph_capture_request_sizes": [8]},
}
_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "2",
    # Torch 2.11 was not made for the wheel's Triton, so its compiler stays off.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Steps:
    def __init__(self, out: Path, options: list[str]) -> None:
        self.jobs, self.out, self.options = Jobs(out), str(out), options
        self.timed = "--check" not in options
        self.failed: set[str] = set()

    def tests(self, seconds: float) -> None:
        """The int4 kernel's tests, and a check of each racer, which also compiles it."""
        commands = {
            "test_int4": [*_PYTEST, "-n", "auto", "--maxprocesses=8", "low_bit/test_int4.py"],
            "test_int4_tuning": [*_PYTEST, "low_bit/test_int4_tuning.py", "low_bit/test_timing.py"],
        }
        checks = {f"check-{name.replace(' ', '-')}": name for name in (OURS, *STOCK)}
        for job, name in checks.items():
            commands[job] = ["layer_speed.py", *self.options, "--check", "--kernels", name]
        self.jobs.run(commands, seconds)
        outcomes = self.jobs.outcomes
        self.failed = {name for job, name in checks.items() if outcomes[job]["outcome"] == "failed"}

    def race(self, seconds: float) -> None:
        """A kernel that failed its check stays out: one bad access would end the whole process."""
        racers = [name for name in (OURS, *STOCK, "16-bit matmul") if name not in self.failed]
        command = ["layer_speed.py", *self.options, "--out", self.out, "--kernels", *racers]
        self.jobs.run({"layers": command}, seconds)

    def experts(self, seconds: float) -> None:
        """With enough cores, all the presets of one model start at once."""
        if not any(_PACKAGES.glob("vllm/_moe_C*")):
            self.jobs.fail("experts", "Unpack gpu-bundle-experts.tar.gz too.")
            return
        command = ["expert_check.py", "--out", self.out, "--options", json.dumps(_EXPERTS_ENGINE)]
        command += ["--jobs", str(min(len(os.sched_getaffinity(0)), len(PRESETS)))]
        self.jobs.run({"experts": [*command, *shlex.split(os.environ.get("EXPERTS", ""))]}, seconds)

    def checkpoints(self, seconds: float) -> None:
        command = ["checkpoint_check.py", "--options", json.dumps(_EXPERTS_ENGINE)]
        self.jobs.run({"checkpoints": command}, seconds)

    def variants(self, seconds: float) -> None:
        started, program = time.monotonic(), ["variant_speed.py", *self._shape_options()]
        self.jobs.run(
            {
                f"check-variants-{rows}": [*program, "--check", "--rows", rows]
                for rows in _VARIANT_ROWS
            },
            seconds / 2 if self.timed else seconds,
        )
        if self.timed:
            left = seconds - (time.monotonic() - started)
            command = [*program, "--out", self.out, "--rows", *_VARIANT_ROWS]
            self.jobs.run({"variants": command}, left)

    def engine(self, seconds: float) -> None:
        backends = ["gemlite", *(name for name in STOCK if name not in self.failed)]
        command = ["serving_speed.py", "--out", self.out, "--options", json.dumps(_SERVING_ENGINE)]
        command += [
            "--together",
            str(max(seconds - 40, 1)),
            "--tokens",
            "128",
            "--backends",
            *backends,
        ]
        if self.timed:
            self.jobs.run({"serving": command}, seconds)

    def gemlite(self, seconds: float) -> None:
        """The tests of gemlite's own kernels."""
        files = ["test_op", "test_rows", "test_faults", "test_tuning"]
        commands = {name: [*_PYTEST, f"low_bit/{name}.py"] for name in files}
        commands["test_sweep"] = [
            *_PYTEST,
            "-n",
            "auto",
            "--maxprocesses=10",
            "low_bit/test_sweep.py",
        ]
        self.jobs.run(commands, seconds)

    def _shape_options(self) -> list[str]:
        """Those of the options that variant_speed.py takes too."""
        kept, keeping = [], False
        for word in self.options:
            if word.startswith("--"):
                keeping = word.startswith(("--dtype", "--shapes"))
            if keeping:
                kept.append(word)
        return kept


def _triton_note() -> str:
    version = metadata.version("triton")
    if (_PACKAGES / "triton").is_dir():
        return f"Triton {version}, as in the wheel."
    return (
        f"Triton {version} is this machine's: its code may differ from the wheel's, and before 3.7 "
        "it cannot compile NVFP4. Unpack gpu-bundle-triton.tar.xz too."
    )


def main(options: list[str]) -> int:
    out = Path(os.environ["OUT"])
    out.mkdir(parents=True, exist_ok=True)
    os.environ.update(_VARIABLES)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the jobs are ended too.
    steps, started = Steps(out, options), time.monotonic()
    schedule: list[tuple[Callable[[float], None], int]] = [
        (steps.tests, 110),
        (steps.race, 180),
        (steps.engine, 300),
        (steps.checkpoints, 430),
        (steps.gemlite, 530),
        (steps.variants, 600),
        (steps.experts, 895),
    ]
    names = [step.__name__ for step, _ in schedule]
    wanted, stretch = (
        os.environ.get("STEPS", "").split() or names,
        float(os.environ.get("MINUTES", _MINUTES)) / _MINUTES,
    )
    if unknown := set(wanted) - set(names):
        print(f"STEPS has {', '.join(unknown)}. It takes {', '.join(names)}.", file=sys.stderr)
        return 2
    print(_triton_note(), flush=True)
    for step, ends_by in schedule:
        if step.__name__ in wanted:
            step(started + ends_by * stretch - time.monotonic())
    for name in "layers", "serving", "variants", "experts":
        if name in steps.jobs.outcomes:
            lines = (out / f"{name}.log").read_text(errors="replace").splitlines()
            # Indented lines in the log of experts are the ends of failed engines' logs.
            if name == "experts":
                lines = [line for line in lines if not line.startswith(" ")]
            print("", *lines[-55:], sep="\n")
    return 0 if steps.jobs.all_passed() else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
