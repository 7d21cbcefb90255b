"""Choose a config for each range of batch sizes, and compile all that a server can then launch."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import torch

from vllm_gemlite.formats.catalog import Operands
from vllm_gemlite.gemm import timing
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite import api, configs, launch, shipped_configs
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import Problem
from vllm_gemlite.gemm.tuning_cache import Mode, TuningCache

BUCKETS = (1, 4, 16, 32, 64, 128, 256, 1024, 4096)
"""A batch takes the config of the first bucket that holds it, or of the last."""
_WORTHWHILE = 0.99
"""A search goes on while a step gains more than noise would."""


class NoConfig(RuntimeError):
    """Not even the smallest config compiles and fits the GPU."""


@dataclass
class Tuner:
    gpu: Gpu
    mode: Mode = "off"
    cache: TuningCache | None = None
    sources: Counter[str] = field(default_factory=Counter)
    """How many configs came from where."""
    benchmarks: int = 0

    def choose(self, problem: Problem, operands: Operands, rows: int) -> LaunchConfig:
        """The config for the bucket `rows`, compiled and launched in each of its variants."""
        trial = _Trial(problem, operands, rows, self.gpu)
        for source, config in self._candidates(trial):
            if trial.try_launch(config):
                if source == "tuned" and self.cache:
                    self.cache.save(cache_name(problem, rows, self.mode), asdict(config))
                self.sources[source] += 1
                self.benchmarks += len(trial.times)
                return config
        raise NoConfig(f"gemlite has no kernel that runs on the {self.gpu.name}: {trial.failure}")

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
        for config in itertools.chain(
            guesses[:1], configs.smaller_configs(guesses[0], problem, rows)
        ):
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
        if config.kernel not in configs.kernels(problem, rows):
            return None
        return config if config == configs.clamp_to_problem(config, problem, rows) else None


def cache_name(problem: Problem, rows: int, mode: str) -> str:
    """The name of a result in the tuning cache."""
    return f"gemlite-{api.version()}/{problem.name}-m{rows}-{mode}"


class _Trial:
    """Launches of one layer for one bucket."""

    def __init__(self, problem: Problem, operands: Operands, rows: int, gpu: Gpu) -> None:
        self.problem, self.operands, self.rows, self.gpu = problem, operands, rows, gpu
        self.times: dict[LaunchConfig, float] = {}
        self.failure: Exception | None = None

    def try_launch(self, config: LaunchConfig) -> bool:
        """Launch the config. False if Triton refuses it, as for want of shared memory."""
        try:
            for rows in self._variants(config):
                launch.multiply(self._input(rows), self.operands, self.problem, config)
        except _unfit() as failure:
            self.failure = failure
            return False
        return True

    def time(self, candidates: list[LaunchConfig]) -> None:
        x = self._input(self.rows)
        for config in candidates:
            if config not in self.times:
                layer = functools.partial(launch.multiply, x, problem=self.problem, config=config)
                try:
                    self.times[config] = timing.time_with_cuda_graph(layer, self._copies)
                except _unfit():
                    self.times[config] = math.inf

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


def _unfit() -> tuple[type[Exception], ...]:
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, PTXASError
