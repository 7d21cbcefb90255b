"""Which of gemlite's kernels `--linear-backend gemlite` offers for each kind of layer."""

from vllm_gemlite.linear import eight_bit, microscaled
from vllm_gemlite.linear.mixed_precision import GemLiteLinearKernel

__all__ = ["GemLiteLinearKernel", "gemlite_first"]

# The keys are those of vLLM's `linear_backend_per_quant`.
_KERNELS: dict[str, list[type]] = {
    "mixed_precision": [GemLiteLinearKernel],
    "int8_w8a8": [eight_bit.GemLiteInt8LinearKernel],
    "fp8_w8a8": [eight_bit.GemLiteFp8LinearKernel, eight_bit.GemLiteFp8As16BitLinearKernel],
    "fp8_block_w8a8": [eight_bit.GemLiteFp8BlockLinearKernel],
    "w8a16_fp8": [eight_bit.GemLiteFp8WeightOnlyLinearKernel],
    "mxfp4": [microscaled.GemLiteMxFp4LinearKernel, microscaled.GemLiteMxFp4WeightOnlyLinearKernel],
    "mxfp8": [microscaled.GemLiteMxFp8LinearKernel],
    "nvfp4_w4a4": [microscaled.GemLiteNvFp4LinearKernel],
    "nvfp4_w4a16": [microscaled.GemLiteNvFp4WeightOnlyLinearKernel],
}


def gemlite_first(kernels: list[type], quantization: str) -> list[type]:
    """Our kernels for that kind of layer, then vLLM's in their usual order."""
    return list(dict.fromkeys([*_KERNELS.get(quantization, []), *kernels]))
