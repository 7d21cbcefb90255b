"""What the layers of a loaded model came to: the start-up line, and the compile cache's key."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_gemlite.layers import state
from vllm_gemlite.linear import inspection
from vllm_gemlite.linear.base import kernel_of


def line(layers: Sequence[Module]) -> str:
    """One line on which kernel took how many of the layers, and why vLLM kept the others."""
    formats: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    others = []
    for layer in layers:
        own, kernel = state.find(layer), kernel_of(layer)
        if kernel:
            formats[kernel.format.name] += 1
            kernels["gemlite" if kernel.int4_weights(layer) is None else "int4"] += 1
        elif own and own.experts:
            formats[f"{own.experts[0]} experts"] += 1
            kernels[own.experts[1]] += 1
        elif own and (reason := own.fallback_reason or _usual_reason(layer)):
            others.append((own.name, reason))
    total = formats.total() + len(others)
    if not total:
        return "gemlite took no layers: the model is not quantized. See --quantization."
    text = f"gemlite took {formats.total()} of {total} layers"
    if formats:
        text += f" ({_counts(formats)}). Kernels: {_counts(kernels)}"
    if others:
        text += f". Left to vLLM: {grouped(others)}"
    return f"{text}."


def grouped(reasons: Iterable[tuple[str, str]]) -> str:
    """Each reason once, after the layers for which it holds."""
    names = defaultdict(list)
    for name, reason in reasons:
        names[reason].append(name)
    return "; ".join(f"{_first_and_more(each)}: {reason}" for reason, each in names.items())


def digest(layers: Sequence[Module]) -> str:
    """A digest of each layer's op and operands, which are fixed in a compiled graph.

    The model's config does not determine them. An HQQ checkpoint has its widths only in its
    tensors, and a kernel that fails its check hands its layers to another.
    """
    described = []
    for layer in layers:
        own, kernel = state.find(layer), kernel_of(layer)
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        shapes = [(name, each.dtype, each.shape, each.stride()) for name, each in tensors]
        weights = kernel.int4_weights(layer) if kernel else None
        op = kernel and kernel.format.name, weights and (weights.n, weights.k, weights.group)
        described.append((own and (own.name, own.experts), op, shapes))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _usual_reason(layer: Module) -> str | None:
    """Why a layer is left to vLLM if none of our kernels was asked. None if it has no matrix."""
    if isinstance(layer, RoutedExperts):
        return "gemlite has no kernels for mixtures of experts"
    if not isinstance(layer, LinearBase | VocabParallelEmbedding):
        return None
    if isinstance(layer.quant_method, UnquantizedLinearMethod):
        return "not quantized" if isinstance(layer, LinearBase) else None
    if isinstance(layer.quant_method, LinearMethodBase):
        return f"gemlite has no kernel for {type(inspection.scheme_of(layer)).__name__}"
    return None


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counter.items())


def _first_and_more(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
