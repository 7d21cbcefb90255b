"""A linear layer that `quantize` stored as compressed-tensors, with just the preset's numbers."""

from collections.abc import Callable

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.utils import retire_parameter

from vllm_gemlite.formats import layouts
from vllm_gemlite.formats.catalog import BLOCK, FP8, Format, Operands
from vllm_gemlite.methods.method import GemLiteLinearMethod


@register_weight_loader_v2_supported_method
class GemLiteSavedLinearMethod(GemLiteLinearMethod):
    zeros_kind = "symmetric"

    def __init__(self, format: Format, group: int) -> None:
        self.format, self.group = format, group
        self.parameter_names = (
            layouts.weight_name(format),
            "weight_scale",
            "weight_zero_point",
            "weight_global_scale",
        )

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        format, k, n = self.format, input_size_per_partition, sum(output_partition_sizes)
        matrix = {"output_dim": 0, "input_dim": 1}

        def add(
            name: str,
            kind: Callable[..., parameter.BasevLLMParameter],
            size: tuple[int, ...],
            dtype: torch.dtype,
            **dims: int,
        ) -> None:
            data, loader = torch.empty(size, dtype=dtype), extra_weight_attrs["weight_loader"]
            layer.register_parameter(name, kind(data=data, weight_loader=loader, **dims))

        if format.name in ("int8.a16", "uint4.a16"):
            size, dtype = (n, k * format.bits // 32), torch.int32
            add("weight_shape", parameter.BasevLLMParameter, (2,), torch.int64)
        elif format.bits == 4:
            size, dtype = (n, k // 2), torch.uint8
        else:
            size, dtype = (n, k), torch.int8 if format.weights == "int8" else FP8
        add(self.parameter_names[0], parameter.ModelWeightParameter, size, dtype, **matrix)

        if format.packed_integers:
            size = n, k // self.group
            add("weight_scale", parameter.GroupQuantScaleParameter, size, params_dtype, **matrix)
        elif group := format.microscaled_group:
            dtype = FP8 if format.weights == "nvfp4" else torch.uint8
            add(
                "weight_scale", parameter.GroupQuantScaleParameter, (n, k // group), dtype, **matrix
            )
        elif format.weights == "fp8_block":
            _check_whole_blocks(output_partition_sizes, k if k < input_size else 0)
            vars(layer)["weight_block_size"] = [BLOCK, BLOCK]
            size = n // BLOCK, -(-k // BLOCK)
            add("weight_scale", parameter.BlockQuantScaleParameter, size, torch.float32, **matrix)
        else:
            kind = parameter.ChannelQuantScaleParameter
            add("weight_scale", kind, (n, 1), torch.float32, output_dim=0)
        if format.weights == "nvfp4":
            parts = (len(output_partition_sizes),)
            add("weight_global_scale", parameter.PerTensorScaleParameter, parts, torch.float32)

    def unused_parameters(self) -> tuple[str, ...]:
        return ("weight_shape",)

    def read(self, layer: torch.nn.Module) -> Operands:
        tensors = {name: each.data for name, each in layer.named_parameters(recurse=False)}
        if "weight_shape" in tensors:
            retire_parameter(layer, "weight_shape")
        return layouts.read(tensors, self.format)


def _check_whole_blocks(widths: list[int], share_of_inputs: int) -> None:
    if any(size % BLOCK for size in (*widths, share_of_inputs)):
        raise ValueError(f"this many ranks would split its blocks of {BLOCK} by {BLOCK}.")
