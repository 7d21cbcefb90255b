"""gemlite's kernels as vLLM linear kernels."""

# vLLM's kernel registry imports these modules, and they import its base classes. Starting with
# the registry makes that work whichever of the two is asked for first.
import vllm.model_executor.kernels.linear  # noqa: F401
