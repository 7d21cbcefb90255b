"""Refuse a checkpoint that leaves any parameter of the model unloaded.

A parameter is loaded if the model's `load_weights` says so. That is vLLM's rule for 16-bit models,
but it passes over linear layers, embeddings and experts, which models do not always report. So for
those we also look whether anything was written.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module, Parameter
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from vllm_gemlite.layers import decisions, shape

_Call = tuple[str, Mapping[str, Any]]
"""A parameter's name, and the arguments of one call of its loader."""

_UNUSED = ("weight_shape", "g_idx", "g_idx_sort_indices")
_MOST_NAMED = 5


def load(
    model: Module,
    config: ModelConfig,
    load_weights: Callable[[], Iterable[str] | None],
    copied: Container[torch.UntypedStorage] = (),
) -> set[str] | None:
    """Return the result of `load_weights`, or raise `ValueError` naming what it left unloaded.

    `copied` comes to hold the storages on the meta device that were filled.
    """
    watched = {
        parameter
        for layer in model.modules()
        if isinstance(layer, shape.Layer | RoutedExperts | MoERunner)
        or "quant_method" in vars(layer)
        for parameter in layer.parameters()
    }
    with _marking(watched) as unwritten, _watching_experts(model) as calls:
        result = load_weights()
    reported = set(result or ())
    parameters = list(model.named_parameters(remove_duplicate=False))
    loaded = {parameter for name, parameter in parameters if name in reported}
    layers = dict(model.named_modules())
    for layer in layers.values():
        buffered = {name for name, _ in get_layerwise_info(layer).loaded_weights}
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.is_meta and parameter in watched:
                arrived = name in buffered or parameter.untyped_storage() in copied
            elif parameter in watched or _is_quantized_by_now(layer):
                arrived = parameter not in unwritten
            else:
                arrived = result is None
            if arrived:
                loaded.add(parameter)

    problems = []
    for name, layer in layers.items():
        if missing := _missing(layer, config, loaded, calls[layer]):
            if decision := decisions.find(layer):
                name = decision.name
            problems.append(f"Cannot load {name}: the checkpoint has no {_some(missing)} for it.")
    if problems:
        raise ValueError(_some(problems, "\n"))
    if result is None:
        return None
    return reported


def _is_quantized_by_now(layer: Module) -> bool:
    """Quantizing as the weights arrive gives a layer new parameters."""
    return isinstance(layer, shape.Layer | RoutedExperts) and layer.quant_method.uses_meta_device


def _missing(
    layer: Module, config: ModelConfig, loaded: set[Parameter], calls: list[_Call]
) -> list[str]:
    if _needs_nothing(layer, config):
        return []
    # `Arrivals` knows which of a quantized layer's tensors its kernel does without.
    expected: Container[str] = ()
    decision = decisions.find(layer)
    if decision and decision.arrivals:
        expected = decision.arrivals.expected
    missing = [
        name
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter not in loaded and name not in expected and _holds_weights(name, parameter)
    ]
    if isinstance(layer, StackedColumnParallelLinear) and not expected:
        missing += layer.pop_missing_shards()
    if isinstance(layer, RoutedExperts):
        buffered = get_layerwise_info(layer).loaded_weights
        missing += _missing_experts(
            layer, calls + [(name, call.arguments) for name, call in buffered]
        )
    return missing


def _holds_weights(name: str, parameter: Parameter) -> bool:
    return not name.endswith(_UNUSED) and parameter.numel() > 0


def _needs_nothing(layer: Module, config: ModelConfig) -> bool:
    """A draft model borrows its target's embeddings and head, and a pooling model uses no head."""
    if isinstance(layer, VocabParallelEmbedding) and config.runner_type == "draft":
        return True
    if isinstance(layer, ParallelLMHead) and config.runner_type == "pooling":
        return True
    return isinstance(vars(layer).get("quant_method"), BaseKVCacheMethod)


def _missing_experts(layer: RoutedExperts, calls: list[_Call]) -> Iterator[str]:
    """Of the parameters that are filled one matrix at a time, the matrices that did not come."""
    arrived = defaultdict(set)
    stacked = set()
    for name, arguments in calls:
        expert, shard = arguments.get("expert_id"), arguments.get("shard_id")
        if expert is None or shard not in ("w1", "w2", "w3") or arguments["loaded_weight"].ndim > 2:
            stacked.add(name)
        arrived[name].add((expert, shard))
    projections = {
        "w1": layer.ckpt_gate_proj_name,
        "w2": layer.ckpt_down_proj_name,
        "w3": layer.ckpt_up_proj_name,
    }
    for name in sorted(arrived.keys() - stacked):
        stem, _, suffix = name.partition("_")
        if name.endswith(_UNUSED):
            continue
        shards = ["w2"]
        if stem == "w13":
            shards = ["w1", "w3"][: layer.moe_config.w13_num_shards]
        for expert in range(layer.moe_config.num_experts):
            for shard in shards:
                if (expert, shard) not in arrived[name] and _is_local(layer, expert):
                    yield f"{expert}.{projections[shard]}.{suffix}"


def _is_local(layer: RoutedExperts, expert: int) -> bool:
    return layer._map_global_expert_id_to_local_expert_id(expert) != -1


@contextmanager
def _marking(parameters: Iterable[Parameter]) -> Iterator[set[Parameter]]:
    """Put a mark in each one's first element. The set gets those that still have it at the end."""
    marks = {}
    for parameter in parameters:
        # A byte has no value that weights are unlikely to have.
        if parameter.is_meta or not parameter.numel() or parameter.itemsize == 1:
            continue
        first = _first(parameter)
        before = first.clone()
        if parameter.is_floating_point():
            first.fill_(torch.finfo(parameter.dtype).min)
        else:
            first.fill_(torch.iinfo(parameter.dtype).min)
        marks[parameter] = before, first.item()
    unwritten: set[Parameter] = set()
    yield unwritten
    for parameter, (before, mark) in marks.items():
        if parameter.numel() and _first(parameter).item() == mark:
            _first(parameter).copy_(before)
            unwritten.add(parameter)


def _first(parameter: Parameter) -> torch.Tensor:
    return parameter.data[(0,) * parameter.dim()]


@contextmanager
def _watching_experts(model: Module) -> Iterator[dict[Module, list[_Call]]]:
    """Record the calls of the experts' loaders. vLLM does so for those that it will quantize."""
    calls: dict[Module, list[_Call]] = defaultdict(list)
    with ExitStack() as stack:
        for layer in model.modules():
            if not isinstance(layer, RoutedExperts) or layer.quant_method.uses_meta_device:
                continue
            for name, parameter in layer.named_parameters(recurse=False):
                attributes = vars(parameter)
                if name.startswith(("w13_", "w2_")) and (loader := attributes.get("weight_loader")):
                    attributes["weight_loader"] = _recording(loader, name, calls[layer])
                    stack.callback(attributes.update, weight_loader=loader)
        yield calls


def _recording(
    loader: Callable[..., object], name: str, calls: list[_Call]
) -> Callable[..., object]:
    signature = inspect.signature(loader)

    @functools.wraps(loader)
    def record(*args: object, **kwargs: object) -> object:
        arguments = signature.bind(*args, **kwargs).arguments
        # The tensor itself would keep the whole checkpoint in memory.
        blank = arguments["loaded_weight"].to("meta")
        calls.append((name, arguments | {"loaded_weight": blank}))
        return loader(*args, **kwargs)

    return record


def _some(items: list[str], separator: str = ", ") -> str:
    shown = items[:_MOST_NAMED]
    if len(items) > _MOST_NAMED:
        shown.append(f"and {len(items) - _MOST_NAMED} more")
    return separator.join(shown)
