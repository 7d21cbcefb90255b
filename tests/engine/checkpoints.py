"""Small quantized Llamas in three real checkpoint formats, and their dequantized twins."""

import json
from dataclasses import dataclass

import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file

VOCABULARY = 256
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Quantized:
    """Integers from 0 to 15, and a scale and a zero point for each group: all outputs by inputs."""

    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor

    @classmethod
    def random(cls, outputs, inputs, group, dtype, symmetric):
        groups = 1 if group == -1 else inputs // group
        zeros = (
            torch.randint(8, 9, (outputs, groups))
            if symmetric
            else torch.randint(4, 12, (outputs, groups))
        )
        scales = (0.5 + torch.rand(outputs, groups)) / (5 * inputs**0.5)
        return cls(torch.randint(16, (outputs, inputs)), scales.to(dtype), zeros)

    def dequantize(self):
        grouped = self.values.view(*self.scales.shape, -1)
        return ((grouped - self.zeros[..., None]) * self.scales[..., None].float()).flatten(1)


def pack(values, order=range(8)):
    """Eight neighbours in the last dimension to a word."""
    nibbles = values.reshape(*values.shape[:-1], -1, 8)[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def gptq_tensors(weight, group, symmetric):
    inputs = weight.values.shape[1]
    return {
        "qweight": pack(weight.values).T,
        "scales": weight.scales.T,
        "qzeros": pack(weight.zeros.T - 1),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // (inputs if group == -1 else group),
    }


def awq_tensors(weight, group, symmetric):
    return {
        "qweight": pack(weight.values.T, AWQ_ORDER),
        "scales": weight.scales.T,
        "qzeros": pack(weight.zeros.T, AWQ_ORDER),
    }


def compressed_tensors(weight, group, symmetric):
    tensors = {
        "weight_packed": pack_to_int32((weight.values - 8).to(torch.int8), 4),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.values.shape),
    }
    if not symmetric:
        zeros = (weight.zeros - 8).to(torch.int8)
        tensors["weight_zero_point"] = pack_to_int32(zeros, 4, packed_dim=0)
    return tensors


TENSORS = {"gptq": gptq_tensors, "awq": awq_tensors, "compressed-tensors": compressed_tensors}


def quantization_config(method, group, symmetric):
    config = {"quant_method": method, "bits": 4, "group_size": group}
    if method == "gptq":
        return config | {"sym": symmetric, "desc_act": False}
    if method == "awq":
        return config | {"zero_point": not symmetric, "version": "gemm"}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric}
    weights |= (
        {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    )
    return {
        "quant_method": method,
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def write_llama(folder, method, group, dtype, symmetric):
    """Save a checkpoint, and return Transformers' float32 model with the dequantized weights.

    Its widths, 192 and 320, are ones that gemlite's tiles do not divide.
    """
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=192,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=3,
        num_key_value_heads=1,
        max_position_embeddings=256,
        initializer_range=0.1,
        architectures=["LlamaForCausalLM"],
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    tensors = {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight = Quantized.random(*parameter.shape, group, dtype, symmetric)
            parameter.copy_(weight.dequantize())
            for suffix, tensor in TENSORS[method](weight, group, symmetric).items():
                tensors[name.removesuffix("weight") + suffix] = tensor.contiguous()
        else:
            tensors[name] = parameter.to(dtype)
            parameter.copy_(tensors[name])
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    document = config.to_dict() | {
        "dtype": str(dtype).removeprefix("torch."),
        "quantization_config": quantization_config(method, group, symmetric),
    }
    (folder / "config.json").write_text(json.dumps(document))
    return model
