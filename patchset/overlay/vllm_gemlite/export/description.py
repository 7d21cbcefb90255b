"""The new checkpoint's `quantization_config`: what other tools read, and our record."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods import names, saved_record
from vllm_gemlite.methods.saved_record import Record

_SCHEMES = {  # compressed-tensors' name for each, and for its layout.
    "uint4.a16": ("W4A16", "pack-quantized"),
    "int8.a16": ("W8A16", "pack-quantized"),
    "uint8.a16": ("W8A16", "pack-quantized"),
    "int8.int8": ("W8A8", "int-quantized"),
    "fp8.a16": ("FP8_DYNAMIC", "float-quantized"),
    "fp8.fp8": ("FP8_DYNAMIC", "float-quantized"),
    "fp8_block.fp8_block": ("FP8_BLOCK", "float-quantized"),
    "mxfp8.mxfp8": ("MXFP8", "mxfp8-quantized"),
    "mxfp4.mxfp4": ("MXFP4", "mxfp4-pack-quantized"),
    "mxfp4.a16": ("MXFP4A16", "mxfp4-pack-quantized"),
    "nvfp4.a16": ("NVFP4A16", "nvfp4-pack-quantized"),
    # It has no name for the activations of these two, so other tools keep them in 16 bits.
    "mxfp4.fp8": ("MXFP4A16", "mxfp4-pack-quantized"),
    "nvfp4.nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
}


_WRAPPERS = ("model", "language_model", "transformer")


def describe(
    record: Record, unquantized: list[str], renamed: Mapping[str, str], base_prefix: str
) -> dict[str, Any]:
    """`unquantized` names the modules whose matrix stays as it was.

    `renamed` has Transformers' names for the modules, and `base_prefix` that for its base model.
    """
    layers = list(record.layers.values())
    in_hqq = {layer.setting.in_hqq_layout for layer in layers}
    if in_hqq == {True}:
        config = _hqq(record, unquantized)
    elif in_hqq == {False}:
        config = _compressed_tensors(record, unquantized, renamed, base_prefix)
    else:
        config = {"quant_method": names.SAVED}
    return config | {saved_record.KEY: msgspec.to_builtins(record)}


def _hqq(record: Record, unquantized: list[str]) -> dict[str, Any]:
    """Each layer's tensors state its own settings, so these are only the first one's."""
    first = next(iter(record.layers.values()))
    bits = 4 if first.format == "uint4.a16" else 2
    weights = {"nbits": bits, "group_size": first.group, "axis": 1, "round_zero": bits == 4}
    weights |= {"channel_wise": True, "optimize": True, "view_as_float": False}
    settings = {"weight_quant_params": weights, "offload_meta": False}
    settings |= dict.fromkeys(["scale_quant_params", "zero_quant_params"])
    return {"quant_method": names.HQQ, "quant_config": settings, "skip_modules": unquantized}


def _compressed_tensors(
    record: Record, unquantized: list[str], renamed: Mapping[str, str], base_prefix: str
) -> dict[str, Any]:
    spellings: dict[tuple[names.Setting, bool], list[str]] = defaultdict(list)
    for name, layer in record.layers.items():
        in_transformers = [renamed.get(module, module) for module in layer.modules]
        spellings[layer.setting, layer.experts] += [*layer.modules, *in_transformers, name]
    groups = {}
    # Transformers dequantizes with the first group's scheme. Only too many bits make it raise.
    widest_first = sorted(spellings, key=lambda kind: -FORMATS[kind[0].format].bits)
    for number, (setting, experts) in enumerate(widest_first):
        name, layout = _SCHEMES[setting.format]
        target = _target(spellings[setting, experts], experts, base_prefix)
        scheme = preset_name_to_scheme(name, [target])
        scheme.format = layout
        if layout == "pack-quantized":
            assert scheme.weights is not None
            by_row = setting.group == -1
            scheme.weights.strategy = "channel" if by_row else "group"
            scheme.weights.group_size = None if by_row else setting.group
        if setting.format.endswith(".a16"):
            scheme.input_activations = None
        groups[f"group_{number}"] = scheme
    layout, *others = {scheme.format for scheme in groups.values()}
    config = QuantizationConfig(
        config_groups=groups,
        format="mixed-precision" if others else layout,
        quantization_status="compressed",
        ignore=unquantized,
    )
    return dict(config.model_dump(mode="json"))


def _target(modules: Iterable[str], experts: bool, base_prefix: str) -> str:
    """One expression for the modules, however deep a program or a model's class nests them."""
    wrappers = "|".join(map(re.escape, dict.fromkeys(filter(None, [*_WRAPPERS, base_prefix]))))
    nesting = rf"(?:(?:{wrappers})\.)*"
    blocks: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for module in modules:
        parts = re.fullmatch(rf"{nesting}(.*?)(?:(?<=\.)(\d+)(\..*))?", module)
        assert parts is not None
        before, block, after = parts.groups("")
        blocks[before, after][block] = None
    choices = "|".join(
        f"{re.escape(before)}(?:{'|'.join(numbers)}){re.escape(after)}"
        for (before, after), numbers in blocks.items()
    )
    if experts:
        return rf"re:{nesting}(?:{choices})\.\d+\..*"
    # Transformers takes a group whose expression has this word for that of the routed experts.
    return f"re:{nesting}(?:{choices})$".replace("experts", "expert[s]")
