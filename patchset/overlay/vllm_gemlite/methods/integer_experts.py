"""Experts in 4 or 8 bits, on the kernel that vLLM chooses for compressed-tensors' integers."""

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationStrategy
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import set_weight_attrs

from vllm_gemlite.formats import integer_zeros
from vllm_gemlite.layers import weight_checks
from vllm_gemlite.layers.decisions import Declined
from vllm_gemlite.linear.base import tensor
from vllm_gemlite.methods.names import Setting
from vllm_gemlite.methods.search import Search, Searching

SUFFIXES = ("weight_packed", "weight_scale", "weight_zero_point")
"""compressed-tensors' names for the fields of `PackedIntegers`."""

_GROUPS = (128, 64, 32)
"""Those that Marlin takes."""
_USUAL_GROUPS = {"uint4.a16": 64, "uint8.a16": 128}


def setting_for(moe: FusedMoEConfig, format: str, asked: Setting) -> Setting:
    """With the nearest group that divides this rank's share of an expert. Raises `Declined`."""
    largest = max(asked.group, _GROUPS[-1])
    if asked.group == -1:
        largest = _USUAL_GROUPS[format]
    widths = moe.hidden_dim, moe.intermediate_size_per_partition
    for group in _GROUPS:
        if group <= largest and not any(width % group for width in widths):
            return Setting(format, group, asked.fit)
    raise Declined(f"integers in groups need widths that {_GROUPS[-1]} divides, not {widths}")


class IntegerExpertsMethod(wna16.CompressedTensorsWNA16MoEMethod):
    """For experts that are stored as integers."""

    def __init__(self, moe: FusedMoEConfig, setting: Setting) -> None:
        bits = 8 if setting.format == "uint8.a16" else 4
        weights = QuantizationArgs(
            num_bits=bits,
            symmetric=bits == 8 or setting.fit == "symmetric",
            strategy=QuantizationStrategy.GROUP,
            group_size=setting.group,
        )
        super().__init__(weights, None, moe)
        self.setting = setting


class LoadTimeIntegerExpertsMethod(IntegerExpertsMethod, Searching):
    """vLLM buffers a layer's 16-bit experts, and calls us as soon as they have all arrived."""

    uses_meta_device = True

    def __init__(self, moe: FusedMoEConfig, setting: Setting) -> None:
        super().__init__(moe, setting)
        if setting.fit == "importance":
            self.search = Search()

    def create_weights(
        self,
        layer: torch.nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        self._sizes = num_experts, hidden_size, intermediate_size_per_partition
        inner = intermediate_size_per_partition
        shapes: dict[str, tuple[int, ...]] = {
            "w13_weight": (self.moe.w13_num_shards * inner, hidden_size),
            "w2_weight": (hidden_size, inner),
        }
        if self.moe.has_bias:
            shapes |= {"w13_bias": shapes["w13_weight"][:1], "w2_bias": (hidden_size,)}
        for name, size in shapes.items():
            data = torch.empty(num_experts, *size, dtype=params_dtype, device="meta")
            layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
            set_weight_attrs(tensor(layer, name), extra_weight_attrs)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        assert isinstance(layer, RoutedExperts)
        # vLLM calls again once the whole model is in. A reload brings new 16-bit weights.
        if not tensor(layer, "w13_weight").is_floating_point():
            return
        weight_checks.check_experts(layer)
        first = tensor(layer, "w13_weight")
        device, dtype = first.device, first.dtype
        del first
        values: dict[str, torch.Tensor] = {}
        for stem in "w13", "w2":
            values |= self._quantize(layer, stem)
        with device:
            super().create_weights(layer, *self._sizes, dtype)
        for name in list(values):
            tensor(layer, name).data.copy_(values.pop(name))
        super().process_weights_after_loading(layer)

    def _quantize(self, layer: RoutedExperts, stem: str) -> dict[str, torch.Tensor]:
        """Take a 16-bit stack off the layer, and return what a checkpoint would hold for it."""
        weight = tensor(layer, f"{stem}_weight").data
        delattr(layer, f"{stem}_weight")
        importance = None
        if self.search and stem == "w13":  # Each expert's down projection has inputs of its own.
            importance = self.search.importance()
        packed = integer_zeros.quantize(weight, self.num_bits, self.group_size, 0, importance)
        values = dict(zip(SUFFIXES, packed, strict=True))
        values["weight_shape"] = torch.tensor(weight.shape[1:])
        if self.moe.has_bias:
            values["bias"] = tensor(layer, f"{stem}_bias").data
        return {f"{stem}_{name}": each for name, each in values.items() if each is not None}
