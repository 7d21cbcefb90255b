"""A kernel with its configuration, and which ones suit a problem."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, replace

from vllm_gemlite.formats.catalog import BLOCK, Scaling
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite.problem import Problem

GEMM = "GEMM"
GEMM_SPLITK = "GEMM_SPLITK"
GEMV_SPLITK = "GEMV_SPLITK"
GEMV_REVSPLITK = "GEMV_REVSPLITK"
WARPS = (1, 2, 4, 8)

_MAX_GEMV_ROWS = 4
_MAX_SPLIT_ROWS = 64


@dataclass(frozen=True)
class LaunchConfig:
    """Tuning results are saved under the names of these fields."""

    kernel: str
    m: int
    n: int
    k: int
    split: int = 1
    """How many programs share the sum over K."""
    order: int = 0
    """gemlite's `A_load_order`."""
    warps: int = 4
    stages: int = 1

    @classmethod
    def from_gemlite(cls, kernel: str, fields: Mapping[str, int]) -> "LaunchConfig":
        m, n, k = (fields[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        rest = [fields[key] for key in ("A_load_order", "num_warps", "num_stages")]
        return cls(kernel, m, n, k, fields.get("SPLIT_K", 1), *rest)

    @property
    def is_gemv(self) -> bool:
        return self.kernel in (GEMV_SPLITK, GEMV_REVSPLITK)

    def partial_sums(self, problem: Problem) -> int:
        """How many programs add to each element of the output."""
        if self.kernel == GEMV_REVSPLITK:
            return -(-problem.k // (2 * self.k))
        return self.split


def kernels(problem: Problem, rows: int) -> list[str]:
    """The kernels worth trying, the likeliest first."""
    if rows > _MAX_SPLIT_ROWS:
        return [GEMM, GEMM_SPLITK] if rows <= 2 * _MAX_SPLIT_ROWS else [GEMM]
    if rows > _MAX_GEMV_ROWS or problem.format.microscaled_group:
        return [GEMM_SPLITK]
    gemv = GEMV_REVSPLITK if problem.format.packed_integers else GEMV_SPLITK
    return [gemv, GEMM_SPLITK] if rows == 1 else [GEMM_SPLITK, gemv]


def clamp_to_problem(config: LaunchConfig, problem: Problem, rows: int) -> LaunchConfig:
    """The nearest config that the kernel can compile and gets right, whatever numbers are given."""
    format = problem.format
    longest_n, longest_k = _ceil2(problem.n), _ceil2(problem.k)
    if format.scaling is Scaling.BLOCKS:
        longest_n, longest_k = min(longest_n, BLOCK), min(longest_k, BLOCK)
    elif format.packed_integers and problem.group < problem.k:
        # A tile that spans groups is right too, but loads a scale for every weight.
        longest_k = problem.group & -problem.group
    if config.kernel == GEMV_REVSPLITK:
        longest_k //= 2  # Each program takes two tiles.
    if config.is_gemv:
        m, shortest_n, shortest_k = 1, 1, max(8, format.per_word)
    else:  # The least that tensor cores take.
        m, shortest_n = _within(config.m, 16, _ceil2(rows)), 16
        shortest_k = 64 if format.microscaled_group else 32
    n, k = _within(config.n, shortest_n, longest_n), _within(config.k, shortest_k, longest_k)
    # To unpack FP4 for a scaled product, Triton needs 8 weights for each of a warp's 32 threads.
    is_scaled_fp4 = format.bits == 4 and format.activations != "a16"
    most_warps = min(WARPS[-1], n * k // (8 * 32)) if is_scaled_fp4 else WARPS[-1]
    most_splits = min(16, _ceil2(-(-problem.k // k))) if config.kernel == GEMM_SPLITK else 1
    return LaunchConfig(
        config.kernel,
        m,
        n,
        k,
        _within(config.split, 1, most_splits),
        min(max(config.order, 0), 1 if config.kernel == GEMV_REVSPLITK else 3),
        _within(config.warps, 1, most_warps),
        min(max(config.stages, 1), 5),
    )


def default_configs(problem: Problem, rows: int, gpu: Gpu) -> list[LaunchConfig]:
    """A few good configs, the likeliest first. They follow what wins most in gemlite's tables."""
    found = [
        clamp_to_problem(config, problem, rows)
        for kernel in kernels(problem, rows)
        for config in _default_configs(kernel, problem, rows, gpu)
    ]
    return list(dict.fromkeys(found))


def _default_configs(kernel: str, problem: Problem, rows: int, gpu: Gpu) -> list[LaunchConfig]:
    if kernel == GEMV_REVSPLITK:
        sizes = (128, 32, 1), (64, 16, 1), (256, 32, 2)
        return [LaunchConfig(kernel, 1, n, k, warps=warps) for n, k, warps in sizes]
    if kernel == GEMV_SPLITK:
        sizes = (2, 1024, 4), (8, 1024, 4), (16, 256, 8)
        return [LaunchConfig(kernel, 1, n, k, warps=warps) for n, k, warps in sizes]
    packed = problem.format.packed_integers
    if kernel == GEMM:
        m = 64 if rows <= 256 else 128
        if packed:
            return [
                LaunchConfig(GEMM, m, 64, 64),
                LaunchConfig(GEMM, 64, 128, 64),
                LaunchConfig(GEMM, 128, 128, 32, 1, 2),
            ]
        sizes = (m, 128, 128), (128, 128, 64), (64, 64, 256)
        return [LaunchConfig(GEMM, *size, stages=3) for size in sizes]

    def filling(n: int, k: int, waves: int, stages: int) -> LaunchConfig:
        """Split K until there are that many programs for each processor."""
        split = waves * gpu.sm_count * n // problem.n
        return LaunchConfig(kernel, min(rows, 64), n, k, split, stages=stages)

    if packed:
        return [filling(64, 64, 4, 1), filling(128, 64, 2, 1), filling(64, 128, 2, 3)]
    return [filling(32, 256, 0, 4), filling(64, 256, 1, 3), filling(128, 128, 2, 3)]


def smaller_configs(config: LaunchConfig, problem: Problem, rows: int) -> Iterator[LaunchConfig]:
    """Configs that need ever less shared memory: first fewer stages, then halved sides."""
    while True:
        options = [replace(config, stages=config.stages - 1)]
        for axis in sorted("mnk", key=lambda axis: -getattr(config, axis)):
            options.append(_scaled(config, axis, 0.5))
        fitted = (clamp_to_problem(option, problem, rows) for option in options)
        smaller = next((each for each in fitted if each != config), None)
        if smaller is None:
            return
        config = smaller
        yield config


def neighbours(config: LaunchConfig, problem: Problem, rows: int) -> list[LaunchConfig]:
    """The configs that differ by one step in one setting."""
    axes = "m", "n", "k", "split", "warps"
    steps = [_scaled(config, axis, factor) for axis in axes for factor in (0.5, 2)]
    steps += [replace(config, stages=config.stages + step) for step in (-1, 1)]
    steps.append(replace(config, order=0 if config.order else 2))
    return sorted({clamp_to_problem(step, problem, rows) for step in steps} - {config}, key=astuple)


def _scaled(config: LaunchConfig, setting: str, factor: float) -> LaunchConfig:
    fields = asdict(config)
    fields[setting] = int(fields[setting] * factor)
    return LaunchConfig(**fields)


def _ceil2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _within(number: int, least: int, most: int) -> int:
    """A power of two. The lower limit wins."""
    return max(least, min(_ceil2(number), most))
