"""Find out which kernel vLLM chose for a layer, and why it was not ours.

vLLM chooses without saying for which layer, so the answer is read off the layer afterwards.
"""

from collections.abc import Iterator

from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.base import MMLinearKernel
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel, Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel, Int8LinearLayerConfig
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import (
    MPLinearKernel,
    MPLinearLayerConfig,
)
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel, MxFp4LinearLayerConfig
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import (
    Mxfp8LinearKernel,
    Mxfp8LinearLayerConfig,
)
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel, NvFp4LinearLayerConfig
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsScheme,
)
from vllm.model_executor.layers.quantization.inc.inc_linear import INCLinearMethod
from vllm.model_executor.layers.quantization.inc.schemes.inc_fp8_linear import INCFp8LinearScheme
from vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_linear import (
    INCWNA16LinearScheme,
)
from vllm.model_executor.layers.quantization.quark.schemes import QuarkScheme

from vllm_gemlite.layers import shape
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear import eight_bit, microscaled
from vllm_gemlite.linear.mixed_precision import GemLiteLinearKernel

_KERNELS = (
    MPLinearKernel,
    MMLinearKernel,
    Fp8LinearKernel,
    Int8LinearKernel,
    MxFp4LinearKernel,
    Mxfp8LinearKernel,
    NvFp4LinearKernel,
)
"""vLLM's base classes for the kinds of layer that we have kernels for."""


def scheme_of(layer: Layer) -> object:
    """What holds the layer's kernel: its scheme, or else its quantization method."""
    if layer.quant_method.uses_meta_device:
        return layer.quant_method  # It quantizes anew. A scheme would be that of its source.
    if isinstance(layer.quant_method, INCLinearMethod):
        scheme = layer.quant_method.scheme
        if isinstance(scheme, INCFp8LinearScheme | INCWNA16LinearScheme):
            return scheme.linear_method
        return scheme
    for each in vars(layer).values():
        if isinstance(each, CompressedTensorsScheme | QuarkScheme):
            return each
    return layer.quant_method


def chosen_kernel(layer: Layer) -> object:
    """The layer's linear kernel, or its scheme or method if that has none."""
    scheme = scheme_of(layer)
    kernels = (each for each in vars(scheme).values() if isinstance(each, _KERNELS))
    return next(kernels, scheme)


def refusal(layer: Layer) -> str | None:
    """Why our kernel for such a layer declined it. None if we have none, or it was not offered."""
    kernel = chosen_kernel(layer)
    if isinstance(kernel, _KERNELS):
        for kind, reason in _refusals(kernel.config, layer):
            if reason and _get_linear_backend(quantization=kind) == "gemlite":
                return reason
    return None


def _refusals(config: object, layer: Layer) -> Iterator[tuple[str, str | None]]:
    """The key of `linear_backend_per_quant` for this config, with each reason that there may be."""
    if isinstance(config, MPLinearLayerConfig):
        yield "mixed_precision", GemLiteLinearKernel.refusal(config)
    elif isinstance(config, Int8LinearLayerConfig):
        yield "int8_w8a8", eight_bit.GemLiteInt8LinearKernel.refusal(config)
    elif isinstance(config, Fp8LinearLayerConfig):
        if config.weight_only:
            yield "w8a16_fp8", eight_bit.GemLiteFp8WeightOnlyLinearKernel.refusal(config)
        elif config.activation_quant_key.scale.group_shape.is_per_group():
            yield "fp8_block_w8a8", eight_bit.misaligned_blocks_reason(shape.widths(layer))
            yield "fp8_block_w8a8", eight_bit.GemLiteFp8BlockLinearKernel.refusal(config)
        else:
            yield "fp8_w8a8", eight_bit.GemLiteFp8LinearKernel.refusal(config)
    elif isinstance(config, MxFp4LinearLayerConfig):
        if config.activation_quant_key is not None:
            yield "mxfp4", microscaled.GemLiteMxFp4LinearKernel.refusal(config)
        yield "mxfp4", microscaled.GemLiteMxFp4WeightOnlyLinearKernel.refusal(config)
    elif isinstance(config, Mxfp8LinearLayerConfig):
        yield "mxfp8", microscaled.GemLiteMxFp8LinearKernel.refusal(config)
    elif isinstance(config, NvFp4LinearLayerConfig):
        # Both kinds have the same config. Only quantized activations have a scale in the layer.
        if not any(name.startswith("input_") for name, _ in layer.named_parameters()):
            yield "nvfp4_w4a16", microscaled.GemLiteNvFp4WeightOnlyLinearKernel.refusal(config)
        else:
            yield "nvfp4_w4a4", microscaled.GemLiteNvFp4LinearKernel.refusal(config)
