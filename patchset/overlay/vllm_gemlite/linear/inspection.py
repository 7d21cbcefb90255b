"""Find out which kernel vLLM chose for a layer. It keeps that in several places."""

from vllm.model_executor.kernels.linear.base import MMLinearKernel
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import Mxfp8LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsScheme,
)
from vllm.model_executor.layers.quantization.inc.inc_linear import INCLinearMethod
from vllm.model_executor.layers.quantization.inc.schemes.inc_fp8_linear import INCFp8LinearScheme
from vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_linear import (
    INCWNA16LinearScheme,
)
from vllm.model_executor.layers.quantization.quark.schemes import QuarkScheme

from vllm_gemlite.layers.shape import Layer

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
