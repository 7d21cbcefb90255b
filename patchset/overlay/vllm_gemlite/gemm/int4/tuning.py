"""Choose a config for each bucket, compile it, and check it on this GPU."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from vllm_gemlite.gemm import faults, timing
from vllm_gemlite.gemm.deadline import Deadline
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, counters, launch, self_check
from vllm_gemlite.gemm.int4.configs import Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.self_check import Sample
from vllm_gemlite.gemm.tuning_cache import Mode, TuningCache

_ACCEPTED: dict[Mode, list[Mode]] = {"off": [], "fast": ["max", "fast"], "max": ["max"]}
"""The modes whose saved results each mode takes, the best first."""


@dataclass
class Int4Tuner:
    """The mode "off" takes the first default, "fast" times them all, and "max" searches."""

    gpu: Gpu
    mode: Mode = "off"
    cache: TuningCache | None = None
    pdl: bool = False
    deadline: Deadline = field(default_factory=Deadline)
    sources: Counter[str] = field(default_factory=Counter)
    """How many configs came from where."""
    benchmarks: int = 0
    faults: list[str] = field(default_factory=list)
    """What was wrong with each config that failed its check."""

    def choose(self, sample: Sample, rows: int) -> Int4Config | None:
        """The best config for the bucket `rows` that passes its check, or None."""
        problem, failed = Int4Problem.of(sample.weights), set()
        for source, config in self._candidates(sample, rows):
            for attempt in self._with_and_without_pdl(config):
                if attempt in failed:
                    continue
                if fault := self.find_fault(sample, attempt, rows):
                    self.faults.append(f"{problem.name}: {fault}")
                    failed.add(attempt)
                    continue
                if source == "tuned" and self.cache and not self.deadline.was_missed:
                    self.cache.save(_name(problem, rows, self.mode), asdict(config))
                self.sources[source] += 1
                return attempt
        return None

    def time(self, sample: Sample, rows: int, choices: list[Int4Config]) -> dict[Int4Config, float]:
        """The seconds that each config takes. Those that fail or come too late are left out."""
        from triton.runtime.errors import OutOfResources

        weights, x = sample.weights, sample.normal(rows, sample.weights.k)
        count = timing.copies_needed(weights.words.nbytes, self.gpu)
        copies = [weights._replace(words=weights.words.clone()) for _ in range(count)]
        times = {}
        for config in choices:
            if not self.deadline.allows_more():
                break
            served = self._with_and_without_pdl(config)[0]
            layer = functools.partial(launch.multiply, x, bias=None, config=served, gpu=self.gpu)
            try:
                with counters.short_lived_graphs():
                    times[config] = timing.time_with_cuda_graph(layer, copies)
            except OutOfResources:
                continue
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                counters.reset()
                self.faults.append(f"{Int4Problem.of(weights).name}: {faults.describe(error)}")
                continue
            self.benchmarks += 1
        return times

    def _candidates(self, sample: Sample, rows: int) -> Iterator[tuple[str, Int4Config]]:
        """The best first. Each is worked out only when those before it have failed."""
        problem = Int4Problem.of(sample.weights)
        defaults = configs.distinct(configs.defaults(rows, self.gpu), rows, problem, self.gpu)
        variants = configs.variants(rows, problem, self.gpu)
        if self.cache:
            for mode in _ACCEPTED[self.mode]:
                saved = self.cache.load(_name(problem, rows, mode))
                yield from (("saved", config) for config in variants if asdict(config) == saved)
        times = {}
        # The default is checked first, so that a kernel that is faulty throughout is not searched.
        if self.mode == "max" and not self.find_fault(sample, defaults[0], rows):
            times = self.time(sample, rows, configs.distinct(variants, rows, problem, self.gpu))
        elif self.mode == "fast" and len(defaults) > 1:
            # Timing takes copies of the layer, and its gain is not worth a failed start.
            with suppress(torch.OutOfMemoryError):
                times = self.time(sample, rows, defaults)
        if times:
            yield "tuned", min(times, key=times.__getitem__)
        yield "default", defaults[0]

    def _with_and_without_pdl(self, config: Int4Config) -> list[Int4Config]:
        if self.pdl and self.gpu.capability >= 90:
            return [replace(config, pdl=True), config]
        return [config]

    def find_fault(self, sample: Sample, config: Int4Config, bucket: int) -> str | None:
        """What is wrong with the config, or None. It is run with K split, and with K whole."""
        problem = Int4Problem.of(sample.weights)
        rows = min(bucket - 1, config.m + 3, self_check.MOST_ROWS)
        # With one SM too few, one tile is split and the others are whole.
        too_few = max(config.tiling(rows, problem).tiles - 1, 1)
        mixed, smaller_gpu = replace(config, programs_per_sm=1), replace(self.gpu, sm_count=too_few)
        try:
            sample.check(_bound(sample, config, self.gpu), rows)
            if mixed.grid(rows, problem, smaller_gpu) != config.grid(rows, problem, self.gpu):
                sample.check(_bound(sample, mixed, smaller_gpu), rows)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton has many kinds, from each stage of its compiler.
            counters.reset()
            return faults.describe(error)
        return None


def _bound(sample: Sample, config: Int4Config, gpu: Gpu) -> self_check.Multiply:
    return lambda x, bias: launch.multiply(x, sample.weights, bias, config, gpu)


def _name(problem: Int4Problem, rows: int, mode: Mode) -> str:
    return f"int4-{_kernel_digest()}/{problem.name}-m{rows}-{mode}"


@functools.cache
def _kernel_digest() -> str:
    return hashlib.sha256(Path(__file__).with_name("kernel.py").read_bytes()).hexdigest()[:10]
