"""For `--worker-extension-cls`: a worker that imports this checks the int4 kernel in one round.

The other rounds look for races, which Triton's interpreter cannot have.
"""

import triton

from vllm_gemlite.gemm.int4 import self_check

if triton.knobs.runtime.interpret:
    self_check.ROUNDS = 1


class Extension:
    """vLLM wants a class."""
