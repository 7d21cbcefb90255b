"""What the layers of a loaded model came to: the start-up line, and the compile cache's key."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch.nn import Module

from vllm_gemlite.layers import decisions


def line(layers: Sequence[Module]) -> str:
    """One line on which kernel took how many of the layers, and why vLLM kept the others."""
    formats: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    others, substituted = [], []
    for layer, decision in decisions.among(layers):
        if kernel := decision.kernel:
            formats[kernel.format.name] += 1
            kernels["gemlite" if kernel.int4_weights(layer) is None else "int4"] += 1
        elif experts := decision.experts:
            formats[f"{experts.format} experts"] += 1
            kernels[experts.kernel] += 1
            if experts.cause:
                substituted.append((decision.name, experts.cause))
        elif decision.reason:
            others.append((decision.name, decision.reason))
    total = formats.total() + len(others)
    if not total:
        return "gemlite took no layers: the model is not quantized. See --quantization."
    text = f"gemlite took {formats.total()} of {total} layers"
    if formats:
        text += f" ({_counts(formats)}). Kernels: {_counts(kernels)}"
    if substituted:
        text += f". In another format: {grouped(substituted)}"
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
    for layer, decision in decisions.among(layers):
        kernel = decision.kernel
        tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        shapes = [(name, each.dtype, each.shape, each.stride()) for name, each in tensors]
        weights = kernel.int4_weights(layer) if kernel else None
        op = kernel and kernel.format.name, weights and (weights.n, weights.k, weights.group)
        described.append((decision.name, decision.experts, op, shapes))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counter.items())


def _first_and_more(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
