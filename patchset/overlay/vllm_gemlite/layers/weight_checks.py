"""Refuse a damaged checkpoint. For quantized models vLLM leaves what is missing uninitialized."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from vllm.config import LoadConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.parameter import BasevLLMParameter, RowvLLMParameter

from vllm_gemlite.layers.decisions import Decision, find

_E8M0_NAN = 255


class Arrivals:
    """Watches a layer's tensors arrive through `loader`, and names one that does not fit."""

    def __init__(
        self, layer: torch.nn.Module, decision: Decision, loader: Callable[..., object]
    ) -> None:
        self.layer, self.decision = layer, decision
        self.expected: dict[str, bool] = {}
        """For each parameter that the first load must supply, whether it has."""

        @functools.wraps(loader)
        def load(
            param: torch.Tensor, loaded_weight: torch.Tensor, *args: object, **kwargs: object
        ) -> object:
            with self._checking(param, loaded_weight):
                return loader(param, loaded_weight, *args, **kwargs)

        self.loader = load

    def expect(self) -> None:
        """Watch the parameters that load through `loader`. A model may give some its own."""
        self.expected = {
            name: False
            for name, parameter in self.layer.named_parameters(recurse=False)
            if isinstance(parameter, BasevLLMParameter)
            and parameter.numel()
            and parameter.weight_loader is self.loader
        }

    def check(self) -> None:
        """Raise if a tensor that the layer's kernel needs has not arrived."""
        if self.expected and self.decision.kernel:
            missing = [name for name, arrived in self.expected.items() if not arrived]
            unused = self.decision.kernel.unused_parameters()
            check_complete(self.layer, self.decision, missing, unused)

    @contextmanager
    def _checking(self, param: torch.Tensor, loaded: torch.Tensor) -> Iterator[None]:
        parameters = self.layer.named_parameters(recurse=False)
        name = next((name for name, parameter in parameters if parameter is param), "")
        if name not in self.expected:
            yield
            return
        self.expected[name] = True
        stated = f"the checkpoint's {name} is {loaded.dtype} {list(loaded.shape)}"
        # Copying would convert packed bits as if they were numbers.
        other_bits = loaded.is_floating_point() or loaded.itemsize != param.itemsize
        if other_bits and not param.is_floating_point() and name != "weight_shape":
            raise self.decision.error(f"{stated}, where its config implies {param.dtype}.")
        try:
            # vLLM takes this rank's share of the inputs, and would not notice any left over.
            if isinstance(param, RowvLLMParameter):
                axis = param.input_dim
                assert loaded.shape[axis] <= param.shape[axis] * param.tp_size
            yield
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, IndexError, RuntimeError) as error:
            raise self.decision.error(
                f"{stated}, which does not fit the {list(param.shape)} that its config implies "
                f"for this layer. {error}"
            ) from error


def check_complete(
    layer: torch.nn.Module, decision: Decision, missing: list[str], unused: Collection[str] = ()
) -> None:
    """Raise if the layer needs a `missing` parameter, or has only part of a fused one."""
    if not tracks_weights():
        return
    if isinstance(layer, StackedColumnParallelLinear):
        missing = missing + layer.pop_missing_shards()
    needed = [name for name in missing if name.partition(".")[0] not in unused]
    if needed:
        raise decision.error(f"the checkpoint has no {', '.join(needed)} for it.")


def check_experts(layer: RoutedExperts) -> None:
    """Raise if the 16-bit experts that vLLM has just buffered are incomplete or not finite."""
    decision, info, moe = find(layer), get_layerwise_info(layer), layer.moe_config
    if decision is None or not info.can_load() or is_dummy_load():
        return
    hidden, inner = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    assert hidden is not None
    assert inner is not None
    needed = layer.local_num_experts * (moe.w13_num_shards + 1) * hidden * inner
    if info.load_numel < needed and tracks_weights() and not moe.tp_shard_with_padding:
        raise decision.error(f"the checkpoint has {info.load_numel} of its {needed} weights.")
    weights = layer.named_parameters(recurse=False)
    check_finite({name: each for name, each in weights if each.dim() == 3}, decision)


def check_finite(tensors: Mapping[str, torch.Tensor | None], decision: Decision) -> None:
    """Raise if a tensor holds NaN or infinity."""
    for name, tensor in tensors.items():
        if tensor is not None and not _is_finite(name, tensor) and not is_dummy_load():
            label = name.replace("_", " ")
            raise decision.error(f"NaN or infinity in its {label}, read as {tensor.dtype}.")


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


def tracks_weights() -> bool:
    extra = _load_config().model_loader_extra_config
    return not (isinstance(extra, dict) and extra.get("enable_weights_track") is False)


def _load_config() -> LoadConfig:
    config = get_current_vllm_config_or_none()
    return config.load_config if config else LoadConfig()
