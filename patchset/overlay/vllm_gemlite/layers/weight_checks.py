"""Refuse a damaged checkpoint. For quantized models vLLM leaves what is missing uninitialized."""

import functools
from collections.abc import Callable, Collection, Mapping

import torch
from vllm.config import LoadConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.parameter import BasevLLMParameter, RowvLLMParameter

from vllm_gemlite.layers.state import LayerState, find

_E8M0_NAN = 255


def checking_loader(
    loader: Callable[..., object], layer: torch.nn.Module, state: LayerState
) -> Callable[..., object]:
    """A weight loader that notes each tensor in `state.arrived`, and names one that misfits."""

    @functools.wraps(loader)
    def load(
        param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object
    ) -> object:
        names = (name for name, each in layer.named_parameters(recurse=False) if each is param)
        name = next(names, "")
        if name not in state.arrived:
            return loader(param, loaded_weight, *args, **kwargs)
        state.arrived[name] = True
        found = f"the checkpoint's {name} is {loaded_weight.dtype} {list(loaded_weight.shape)}"
        # Copying would convert packed bits as if they were numbers.
        other_bits = loaded_weight.is_floating_point() or loaded_weight.itemsize != param.itemsize
        if other_bits and not param.is_floating_point() and name != "weight_shape":
            raise state.load_error(f"{found}, where its config implies {param.dtype}.")
        try:
            # vLLM takes this rank's share of the inputs, and would not notice any left over.
            if isinstance(param, RowvLLMParameter):
                axis = param.input_dim
                assert loaded_weight.shape[axis] <= param.shape[axis] * param.tp_size
            return loader(param, loaded_weight, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, IndexError, RuntimeError) as error:
            raise state.load_error(
                f"{found}, which does not fit the {list(param.shape)} that its config implies "
                f"for this layer. {error}"
            ) from error

    return load


def watched_parameters(layer: torch.nn.Module, state: LayerState) -> list[str]:
    """The parameters that load through our loader. A model may give some a loader of its own."""
    return [
        name
        for name, parameter in layer.named_parameters(recurse=False)
        if isinstance(parameter, BasevLLMParameter)
        and parameter.numel()
        and parameter.weight_loader is state.weight_loader
    ]


def check_complete(
    layer: torch.nn.Module, state: LayerState, missing: list[str], unused: Collection[str] = ()
) -> None:
    """Raise if the layer needs a `missing` parameter, or has only part of a fused one."""
    if not _tracks_weights():
        return
    if isinstance(layer, StackedColumnParallelLinear):
        missing = missing + layer.pop_missing_shards()
    needed = [name for name in missing if name.partition(".")[0] not in unused]
    if needed:
        raise state.load_error(f"the checkpoint has no {', '.join(needed)} for it.")


def check_experts(layer: RoutedExperts) -> None:
    """Raise if the 16-bit experts that vLLM has just buffered are incomplete or not finite."""
    own, info, moe = find(layer), get_layerwise_info(layer), layer.moe_config
    if own is None or not info.can_load() or is_dummy_load():
        return
    hidden, inner = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    assert hidden is not None
    assert inner is not None
    needed = layer.local_num_experts * (moe.w13_num_shards + 1) * hidden * inner
    if info.load_numel < needed and _tracks_weights() and not moe.tp_shard_with_padding:
        raise own.load_error(f"the checkpoint has {info.load_numel} of its {needed} weights.")
    weights = layer.named_parameters(recurse=False)
    check_finite({name: each for name, each in weights if each.dim() == 3}, own)


def check_finite(tensors: Mapping[str, torch.Tensor | None], state: LayerState) -> None:
    """Raise if a tensor holds NaN or infinity."""
    for name, tensor in tensors.items():
        if tensor is not None and not _is_finite(name, tensor) and not is_dummy_load():
            label = name.replace("_", " ")
            raise state.load_error(f"NaN or infinity in its {label}, read as {tensor.dtype}.")


def is_dummy_load() -> bool:
    return _load_config().load_format == "dummy"


def _is_finite(name: str, tensor: torch.Tensor) -> bool:
    """Only extremes are taken, which needs no memory. A NaN becomes one of them."""
    if not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # Its NaNs are 0x7F and 0xFF.
        signed, unsigned = tensor.view(torch.int8).amax(), tensor.view(torch.uint8).amax()
        return bool(signed != 0x7F) and bool(unsigned != 0xFF)
    if tensor.is_floating_point():
        return bool(tensor.amin().isfinite() & tensor.amax().isfinite())
    return name != "scales" or not (tensor == _E8M0_NAN).any()


def _tracks_weights() -> bool:
    extra = _load_config().model_loader_extra_config
    return not (isinstance(extra, dict) and extra.get("enable_weights_track") is False)


def _load_config() -> LoadConfig:
    config = get_current_vllm_config_or_none()
    return config.load_config if config else LoadConfig()
