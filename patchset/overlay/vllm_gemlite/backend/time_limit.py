"""How long a worker may tune before a process that waits for it gives up."""

from typing import NamedTuple

import psutil
from vllm import envs
from vllm.config import ParallelConfig

from vllm_gemlite.gemm.deadline import Deadline

_SHARE = 0.5
"""Of the wait, for loading and tuning. Compiling and the capture of graphs need the rest."""
_NCCL_SECONDS = 600
"""torch's default."""


class TimeLimit(NamedTuple):
    seconds: float
    setting: str
    """What a user raises it with."""

    def deadline(self) -> Deadline:
        """The wait began at about the time that this process did."""
        return Deadline(psutil.Process().create_time() + _SHARE * self.seconds)


def shortest(parallel: ParallelConfig) -> TimeLimit | None:
    """The first wait for this worker to run out. None if nothing waits by the clock."""
    limits = []
    # A dense model's data-parallel engines each take themselves for the only one.
    is_one_of_several = parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0
    if is_one_of_several or parallel._api_process_count > 1 or envs.VLLM_USE_RUST_FRONTEND:
        limits.append(TimeLimit(envs.VLLM_ENGINE_READY_TIMEOUT_S, "VLLM_ENGINE_READY_TIMEOUT_S"))
    if parallel.data_parallel_size > 1:  # An engine that is ready sooner waits in a collective.
        seconds = parallel.distributed_timeout_seconds or _NCCL_SECONDS
        limits.append(TimeLimit(seconds, "--distributed-timeout-seconds"))
    return min(limits, default=None)
