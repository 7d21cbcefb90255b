"""Settle a layer: write its outcome, from the method that it got and the refusals on the way."""

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_gemlite.layers import sealing
from vllm_gemlite.layers.decisions import NO_EXPERTS, Decision, Left
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear import inspection
from vllm_gemlite.linear.base import GemLiteLinearBase
from vllm_gemlite.linear.repacking import RepackingBase
from vllm_gemlite.methods import load_time


def settle(layer: Module, decision: Decision, exemption: str | None = None) -> None:
    """`exemption` is why the model as a whole would have a preset leave the layer."""
    if isinstance(layer, RoutedExperts):
        _settle_experts(layer, decision)
    elif isinstance(layer, Layer):
        _settle_linear(layer, decision, exemption)


def _settle_linear(layer: Layer, decision: Decision, exemption: str | None) -> None:
    kernel = inspection.chosen_kernel(layer)
    if isinstance(decision.method, load_time.GemLiteLoadTimeLinearMethod):
        if exemption:
            load_time.keep_16_bit(layer)
            decision.outcome = Left(exemption, in_16_bits=True)
        else:
            load_time.enable_quantization(layer)
            _take(layer, decision.method)
    elif not isinstance(kernel, GemLiteLinearBase):
        decision.outcome = _left(layer, decision)
    elif layer.quant_method is not decision.method:
        decision.outcome = Left("the model gave it a method of its own")
    else:
        _take(layer, kernel)


def _take(layer: Layer, kernel: GemLiteLinearBase) -> None:
    decision = kernel.claim(layer)
    if decision.arrivals:
        decision.arrivals.expect()
    # vLLM's own methods still read the weight, so their layers are sealed once we convert them.
    if isinstance(kernel, RepackingBase):
        kernel.seal(layer, decision.name)


def _left(layer: Layer, decision: Decision) -> Left | None:
    """None for embeddings, and for a head that nobody asked to quantize."""
    method = layer.quant_method
    unquantized = isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)
    if decision.refusals:
        return Left(decision.refusals[0], in_16_bits=unquantized)
    if not unquantized and isinstance(method, LinearMethodBase):
        return Left(f"gemlite has no kernel for {type(inspection.scheme_of(layer)).__name__}")
    if isinstance(layer, LinearBase):
        return Left("not quantized")
    return None


def _settle_experts(layer: RoutedExperts, decision: Decision) -> None:
    if decision.experts:
        way_out = sealing.OTHER_CHECKPOINT
        if layer.quant_method.uses_meta_device:
            way_out = sealing.ignoring(decision.name)
        sealing.seal(layer, decision.name, way_out)
    elif decision.refusals:
        decision.outcome = Left(decision.refusals[0], in_16_bits=True)
    else:
        decision.outcome = Left(NO_EXPERTS)
