"""Choose a config for each range of batch sizes, and compile all that a server can then launch."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

import torch

from vllm_gemlite.formats.catalog import Operands
from vllm_gemlite.gemm import faults, timing
from vllm_gemlite.gemm.deadline import Deadline
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite import api, configs, launch, shipped_configs
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import Problem
from vllm_gemlite.gemm.tuning_cache import Mode, TuningCache

BUCKETS = (1, 4, 16, 32, 64, 128, 256, 1024, 4096)
"""A batch takes the config of the first bucket that holds it, or of the last."""
_WORTHWHILE = 0.99
"""A search goes on while a step gains more than noise would."""

logger = logging.getLogger(f"vllm.{__name__}")


class NoConfig(RuntimeError):
    """Not even the smallest config compiles and fits the GPU."""


@dataclass
class Tuner:
    gpu: Gpu
    mode: Mode = "off"
    cache: TuningCache | None = None
    deadline: Deadline = field(default_factory=Deadline)
    sources: Counter[str] = field(default_factory=Counter)
    """How many configs came from where."""
    benchmarks: int = 0

    def choose(self, problem: Problem, operands: Operands, rows: int) -> LaunchConfig:
        """The config for the bucket `rows`, compiled and launched in each of its variants."""
        trial = _Trial(problem, operands, rows, self.gpu, self.deadline)
        for source, config in self._candidates(trial):
            if trial.try_launch(config):
                if source == "tuned" and self.cache and not self.deadline.was_missed:
                    self.cache.save(cache_name(problem, rows, self.mode), asdict(config))
                self.sources[source] += 1
                self.benchmarks += len(trial.times)
                return config
        *_, failure = trial.failures.values()
        raise NoConfig(f"gemlite has no kernel that runs on the {self.gpu.name}: {failure}")

    def _candidates(self, trial: "_Trial") -> Iterator[tuple[str, LaunchConfig]]:
        """The best first. Each is worked out only when those before it have failed."""
        problem, rows = trial.problem, trial.rows
        for mode in {"off": [], "fast": ["max", "fast"], "max": ["max"]}[self.mode]:
            if saved := self._load(problem, rows, mode):
                yield "saved", saved
        measured = shipped_configs.nearest_config(problem, rows, self.gpu)
        guesses = configs.default_configs(problem, rows, self.gpu)
        if self.mode == "max":
            trial.search(
                [*filter(None, [measured]), *guesses, *shipped_configs.candidates(problem, rows)]
            )
        elif measured:
            yield "shipped", measured
        elif self.mode == "fast":
            trial.time(guesses)
        for config in trial.ranking():
            yield "tuned", config
        if self.mode == "max" and measured:
            yield "shipped", measured
        for guess in guesses:
            yield "guessed", guess
            for config in configs.smaller_configs(guess, problem, rows):
                yield "guessed", config

    def _load(self, problem: Problem, rows: int, mode: str) -> LaunchConfig | None:
        """A result that is damaged, or that we would not choose, counts as absent."""
        fields = self.cache.load(cache_name(problem, rows, mode)) if self.cache else None
        if not isinstance(fields, dict):
            return None
        if any(type(value) is not int for key, value in fields.items() if key != "kernel"):
            return None
        try:
            config = LaunchConfig(**fields)
        except TypeError:
            return None
        if config.kernel not in configs.kernels(problem, rows) or config.warps not in configs.WARPS:
            return None
        # The clamp allows only the warps that compile on every GPU. These have run on this one.
        clamped = replace(configs.clamp_to_problem(config, problem, rows), warps=config.warps)
        return config if config == clamped else None


def cache_name(problem: Problem, rows: int, mode: str) -> str:
    """The name of a result in the tuning cache."""
    return f"gemlite-{api.version()}/{problem.name}-m{rows}-{mode}"


class _Trial:
    """Launches of one layer for one bucket."""

    def __init__(
        self, problem: Problem, operands: Operands, rows: int, gpu: Gpu, deadline: Deadline
    ) -> None:
        self.problem, self.operands, self.rows, self.gpu = problem, operands, rows, gpu
        self.deadline = deadline
        self.times: dict[LaunchConfig, float] = {}
        self.failures: dict[LaunchConfig, str] = {}

    def try_launch(self, config: LaunchConfig) -> bool:
        """Launch the config. False if it does not compile, or does not fit the GPU."""
        if config not in self.failures:
            with self._noting_failure(config):
                for rows in self._variants(config):
                    launch.multiply(self._input(rows), self.operands, self.problem, config)
        return config not in self.failures

    def time(self, candidates: list[LaunchConfig]) -> None:
        x = self._input(self.rows)
        for config in candidates:
            if config not in self.times and self.deadline.allows_more():
                layer = functools.partial(launch.multiply, x, problem=self.problem, config=config)
                self.times[config] = math.inf
                with self._noting_failure(config):
                    self.times[config] = timing.time_with_cuda_graph(layer, self._copies)

    def search(self, candidates: list[LaunchConfig]) -> None:
        """Time the candidates, then go downhill from the best, one setting at a time."""
        self.time(candidates)
        best = math.inf
        while (ranking := self.ranking()) and self.times[ranking[0]] < _WORTHWHILE * best:
            best = self.times[ranking[0]]
            self.time(configs.neighbours(ranking[0], self.problem, self.rows))

    def ranking(self) -> list[LaunchConfig]:
        usable = (config for config, seconds in self.times.items() if seconds < math.inf)
        return sorted(usable, key=self.times.__getitem__)

    @contextmanager
    def _noting_failure(self, config: LaunchConfig) -> Iterator[None]:
        from triton.runtime.errors import OutOfResources

        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton has many kinds, from each stage of its compiler.
            self.failures[config] = failure = faults.describe(error)
            if not isinstance(error, OutOfResources):
                logger.warning(
                    "gemlite passes over %s for %s: %s", config, self.problem.name, failure
                )

    def _variants(self, config: LaunchConfig) -> list[int]:
        """The least batch size for each kernel that Triton compiles for this bucket."""
        if config.is_gemv:
            return [min(self.rows, 2)]  # It is specialized for one row.
        # There is one with masks for the rows and, if a batch can fill its tiles, one without.
        return [1, config.m] if self.rows >= config.m else [1]

    def _input(self, rows: int) -> torch.Tensor:
        """Values without the global generator, whose state a seeded engine depends on."""
        device = self.operands.weight.device
        row = torch.linspace(-1, 1, self.problem.k, dtype=self.problem.dtype, device=device)
        return row.repeat(rows, 1)

    @functools.cached_property
    def _copies(self) -> list[Operands]:
        weight = self.operands.weight
        more = range(timing.copies_needed(weight.nbytes, self.gpu) - 1)
        return [self.operands, *(self.operands._replace(weight=weight.clone()) for _ in more)]
