"""A vLLM platform plugin that runs the CUDA wheel on a CPU, for tests. It is never in the wheel.

`vllm-fork run` puts it on the path when there is no GPU. vLLM loads it in each of its processes.
"""

import os


def register() -> str | None:
    if "CPU_TESTBED_KERNELS" not in os.environ:
        return None
    from vllm_cpu_testbed import gemlite_support, instruction_sets, triton_experts

    instruction_sets.install()
    gemlite_support.install()
    triton_experts.install()
    return "vllm_cpu_testbed.platform.TestbedPlatform"
