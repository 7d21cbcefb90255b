"""Random matrices of any shape in each checkpoint format, with the numbers that they stand for.

They are for tests of sharding, biases and odd shapes. Whole checkpoints are in `real_checkpoints`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from compressed_tensors.compressors import pack_to_int32

from low_bit import reference
from low_bit.reference import pack
from vllm_gemlite.formats.catalog import FORMATS

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Scheme:
    config: dict
    """The `quantization_config` in config.json."""
    format: str
    """What gemlite should run it as."""
    write: Callable
    """From outputs, inputs and dtype to a matrix's tensors and its dequantized weight."""
    input_scale: float | None = None


def _integers(outputs, inputs, dtype, bits, group, symmetric):
    """Codes, and a scale and a zero point for each group. All are outputs by inputs."""
    shape, levels = (outputs, 1 if group == -1 else inputs // group), 2**bits
    zeros = torch.full(shape, levels // 2) if symmetric else torch.randint(levels, shape)
    scales = ((0.5 + torch.rand(shape)) * 3 / (levels * inputs**0.5)).to(dtype)
    codes = torch.randint(levels, (outputs, inputs))
    weight = (codes.view(*shape, -1) - zeros[..., None]) * scales[..., None].double()
    return codes, scales, zeros, weight.flatten(1)


def gptq(bits, group, symmetric, version=1):
    def write(outputs, inputs, dtype):
        codes, scales, zeros, weight = _integers(outputs, inputs, dtype, bits, group, symmetric)
        ones = pack(torch.ones(32 // bits), bits)  # As GPTQModel converts to version 1.
        return {
            "qweight": pack(codes, bits).T,
            "scales": scales.T,
            "qzeros": pack(zeros.T, bits) - ones * (version == 1),
            "g_idx": torch.arange(inputs, dtype=torch.int32) * scales.shape[1] // inputs,
        }, weight

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    config |= {"desc_act": False, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Scheme(config, f"uint{bits}.a16", write)


def awq(group):
    def write(outputs, inputs, dtype):
        codes, scales, zeros, weight = _integers(outputs, inputs, dtype, 4, group, False)
        qweight, qzeros = (pack(each.T, 4, AWQ_ORDER) for each in (codes, zeros))
        return {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}, weight

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return Scheme(config | {"version": "gemm"}, "uint4.a16", write)


def hqq(bits, group):
    """As hqq's `save_to_safetensors` writes it, with nothing in config.json."""

    def write(outputs, inputs, dtype):
        codes, scales, zeros, weight = _integers(outputs, inputs, dtype, bits, group, False)
        parts = codes.view(-1, group).chunk(8 // bits)
        packed = sum(part << 8 - bits * place for place, part in enumerate(parts, 1))
        tensors = {"W_q": packed.to(torch.uint8), "shape": torch.tensor(codes.shape)}
        return tensors | {"scale": scales.view(-1, 1), "zero": zeros.view(-1, 1).to(dtype)}, weight

    return Scheme({}, f"uint{bits}.a16", write)


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def compressed_integers(bits, group, symmetric):
    def write(outputs, inputs, dtype):
        codes, scales, zeros, weight = _integers(outputs, inputs, dtype, bits, group, symmetric)
        codes, zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
        tensors = {"weight_packed": pack_to_int32(codes, bits), "weight_scale": scales}
        if not symmetric:
            tensors["weight_zero_point"] = pack_to_int32(zeros, bits, packed_dim=0)
        return tensors | {"weight_shape": torch.tensor(codes.shape)}, weight

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "channel"}
    if group != -1:
        weights |= {"strategy": "group", "group_size": group}
    return Scheme(_compressed("pack-quantized", weights), f"uint{bits}.a16", write)


def _eight_bits(format, strategy, scale_name="weight_scale", input_scale=None, alike=False):
    """With `alike`, fused matrices get one scale, so vLLM has no need to requantize them."""

    def write(outputs, inputs, dtype):
        layer = reference.random_layer(FORMATS[format], dtype, inputs, outputs)
        stored = layer.scales.T
        if strategy == "tensor":
            stored = torch.tensor([1 / (100 * inputs**0.5)]) if alike else stored[0]
            layer = layer._replace(scales=stored.expand(1, outputs))
        tensors = {"weight": layer.weight.T, scale_name: stored}
        if input_scale:
            tensors["input_scale"] = torch.tensor([input_scale])
        return tensors, reference.dequantize(FORMATS[format], layer)

    return write


def compressed_eight_bits(format, strategy):
    kind = {"num_bits": 8, "type": "int" if format.startswith("int") else "float"}
    weights, activations = kind | {"strategy": strategy}, kind | {"dynamic": True}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
        activations |= {"strategy": "group", "group_size": 128}
    else:
        activations = None if format.endswith("a16") else activations | {"strategy": "token"}
    config = _compressed(f"{kind['type']}-quantized", weights, activations)
    return Scheme(config, format, _eight_bits(format, strategy, alike=format == "fp8.fp8"))


def mxfp8():
    def write(outputs, inputs, dtype):
        layer = reference.random_layer(FORMATS["mxfp8.mxfp8"], dtype, inputs, outputs)
        tensors = {"weight": layer.weight.T, "weight_scale": layer.scales}
        return tensors, reference.dequantize(FORMATS["mxfp8.mxfp8"], layer)

    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}
    weights["scale_dtype"] = "torch.uint8"
    config = _compressed("mxfp8-quantized", weights, weights | {"dynamic": True})
    return Scheme(config, "mxfp8.mxfp8", write)


def fp8(format):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if "block" in format:
        write = _eight_bits(format, "block", "weight_scale_inv")
        return Scheme(config | {"weight_block_size": [128, 128]}, format, write)
    scale = 2.5 / 448 if "static" in format else None
    config["activation_scheme"] = "static" if scale else "dynamic"
    write = _eight_bits(format, "tensor", input_scale=scale, alike=True)
    return Scheme(config, format, write, scale)


def fp4(format, producer="compressed-tensors"):
    family, _, activations = format.partition(".")
    input_scale = 4 / (6 * 448) if activations == "nvfp4" else None

    def write(outputs, inputs, dtype):
        layer = reference.random_layer(FORMATS[format], dtype, inputs, outputs)
        tensors = {"weight_scale": layer.scales}
        if producer == "modelopt":
            tensors |= {"weight": layer.weight.T, "weight_scale_2": layer.weight_scale}
            tensors["input_scale"] = torch.tensor(input_scale)
        else:
            tensors["weight_packed"] = layer.weight.T
            if family == "nvfp4":
                tensors["weight_global_scale"] = 1 / layer.weight_scale[None]
            if input_scale:
                tensors["input_global_scale"] = torch.tensor([1 / input_scale])
        return tensors, reference.dequantize(FORMATS[format], layer)

    if producer == "modelopt":
        settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
        settings["exclude_modules"] = ["lm_head"]
        config = {"quant_method": "modelopt_fp4", "quantization": settings}
        return Scheme(config, format, write, input_scale)
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    if family == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": 16}
    else:
        weights["scale_dtype"] = "torch.uint8"
    inputs = weights | {"dynamic": "local" if family == "nvfp4" else True}
    config = _compressed(
        f"{family}-pack-quantized", weights, None if activations == "a16" else inputs
    )
    return Scheme(config, format, write, input_scale)


SCHEMES = {
    **{
        f"gptq-v{version}-{bits}-{'sym' if symmetric else 'asym'}": gptq(
            bits, group, symmetric, version
        )
        for bits, groups in {2: (16, 64), 4: (128, 32), 8: (-1, 64)}.items()
        for version, group in enumerate(groups, 1)
        for symmetric in (True, False)
    },
    "awq": awq(64),
    "awq-16": awq(16),
    "awq-row": awq(-1),
    "ct-2": compressed_integers(2, 32, True),
    "ct-4": compressed_integers(4, 128, True),
    "ct-4-asym": compressed_integers(4, 16, False),
    "ct-4-row-asym": compressed_integers(4, -1, False),
    "ct-8-row": compressed_integers(8, -1, True),
    "ct-8-asym": compressed_integers(8, 64, False),
    "ct-int8-channel": compressed_eight_bits("int8.int8", "channel"),
    "ct-int8-tensor": compressed_eight_bits("int8.int8", "tensor"),
    "ct-fp8-tensor": compressed_eight_bits("fp8.fp8", "tensor"),
    "ct-fp8-channel": compressed_eight_bits("fp8.fp8", "channel"),
    "ct-fp8-block": compressed_eight_bits("fp8_block.fp8_block", "block"),
    "ct-fp8-tensor-a16": compressed_eight_bits("fp8.a16", "tensor"),
    "ct-fp8-channel-a16": compressed_eight_bits("fp8.a16", "channel"),
    "fp8": fp8("fp8.fp8"),
    "fp8-static": fp8("fp8.fp8_static"),
    "fp8-block": fp8("fp8_block.fp8_block"),
    "ct-mxfp8": mxfp8(),
    "ct-mxfp4": fp4("mxfp4.mxfp4"),
    "ct-mxfp4-a16": fp4("mxfp4.a16"),
    "ct-nvfp4": fp4("nvfp4.nvfp4"),
    "ct-nvfp4-a16": fp4("nvfp4.a16"),
    "modelopt-nvfp4": fp4("nvfp4.nvfp4", "modelopt"),
}
