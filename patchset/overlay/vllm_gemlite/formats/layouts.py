"""A quantized matrix as a checkpoint's tensors, in the layout of hqq or of compressed-tensors."""

import torch

from vllm_gemlite.formats import integer_zeros, packing, quantizers
from vllm_gemlite.formats.catalog import BLOCK, Format, Operands
from vllm_gemlite.formats.integer_zeros import PackedIntegers

Tensors = dict[str, torch.Tensor]


def can_hold(format: Format, group: int, first: int, rows: int, k: int) -> bool:
    """Whether `rows` outputs of a layer, from `first`, can be stored as a matrix of their own."""
    if format.packed_integers:  # hqq fills a byte from several groups.
        return rows * k // group % (8 // format.bits) == 0
    return format.weights != "fp8_block" or first % BLOCK == rows % BLOCK == 0


def write(operands: Operands, format: Format, rows: slice) -> Tensors:
    """The tensors for some outputs of a layer."""
    weight, scales = operands.weight.T[rows], operands.scales
    if format.packed_integers:
        assert operands.zeros is not None
        codes = packing.unpack(weight, format.bits)
        return _hqq(codes, scales.T[rows], operands.zeros.T[rows], format.bits)
    if format.weights == "fp8_block":
        return {
            "weight": weight,
            "weight_scale": scales.T[rows.start // BLOCK : rows.stop // BLOCK],
        }
    if format.name == "int8.a16":  # Offset by 128, four to a word.
        return _packed((weight.view(torch.uint8) ^ 0x80).view(torch.int32), scales.T[rows], 8)
    if not format.microscaled_group:
        return {"weight": weight, "weight_scale": scales.T[rows]}
    tensors = {weight_name(format): weight, "weight_scale": scales[rows]}
    if operands.weight_scale is not None:
        tensors["weight_global_scale"] = 1 / operands.weight_scale.view(1)
    return tensors


def write_integers(packed: PackedIntegers, bits: int) -> Tensors:
    if packed.zeros is None:
        return _packed(packed.words, packed.scales, bits)
    zeros = integer_zeros.unpack_zeros(packed.zeros).to(packed.scales.dtype)
    return _hqq(packing.unpack(packed.words, 4), packed.scales, zeros, 4)


def read(tensors: Tensors, format: Format) -> Operands:
    """The inverse of `write`, for compressed-tensors."""
    weight, scales = tensors[weight_name(format)], tensors["weight_scale"]
    if format.packed_integers:
        zero = torch.tensor(2 ** (format.bits - 1), dtype=torch.int32, device=weight.device)
        return Operands(weight.T.contiguous(), scales.T.contiguous(), zero)
    if format.name == "int8.a16":
        weight = (weight.view(torch.uint8) ^ 0x80).view(torch.int8)
    if not format.microscaled_group:
        return Operands(weight.T, scales.T if format.weights == "fp8_block" else scales.view(1, -1))
    overall = 1 / tensors["weight_global_scale"].max() if format.weights == "nvfp4" else None
    return Operands(weight.T, quantizers.columns_adjacent(scales), weight_scale=overall)


def weight_name(format: Format) -> str:
    return "weight_packed" if format.bits == 4 or format.name == "int8.a16" else "weight"


def _packed(words: torch.Tensor, scales: torch.Tensor, bits: int) -> Tensors:
    size = torch.tensor([len(words), words.shape[1] * 32 // bits], device="cpu")
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": size}


def _hqq(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, bits: int) -> Tensors:
    """hqq has a row for each group. It cuts those in equal parts, and a byte has one of each."""
    group = codes.shape[1] // scales.shape[1]
    first, *others = codes.reshape(8 // bits, -1, group)
    for part in others:
        first = first << bits | part
    tensors = {"W_q": first, "scale": scales.reshape(-1, 1), "zero": zeros.reshape(-1, 1)}
    numbers = {"nbits": bits, "group_size": group, "axis": 1}
    texts = {"packing": f"{bits}bit_u8", "unpack_view_dtype": torch.uint8}
    texts["compute_dtype"] = scales.dtype
    flags = dict.fromkeys(["view_as_float", "quant_scale", "quant_zero", "offload_meta"], False)
    flags |= dict.fromkeys(["encoded_state_dict", "stores_quant_config", "channel_wise"], True)
    flags |= {"optimize": True, "round_zero": bits == 4}
    with torch.device("cpu"):
        tensors["shape"] = torch.tensor(codes.shape)
        tensors |= {key: torch.tensor(each, dtype=torch.int32) for key, each in numbers.items()}
        tensors |= {key: torch.tensor(each, dtype=torch.uint8) for key, each in flags.items()}
        for key, text in texts.items():
            tensors[key] = torch.tensor(list(str(text).encode()), dtype=torch.uint8)
    return tensors
