"""A model's linear layers, from its config alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")


class Shape(NamedTuple):
    name: str
    k: int
    n: int
    layers: int = 1
    """How many of the model's layers have this shape."""


class Scheme(NamedTuple):
    """Integer weights with 16-bit activations. A group of -1 is a whole row."""

    dtype: torch.dtype = torch.bfloat16
    bits: int = 4
    group: int = 128
    symmetric: bool = True

    def __str__(self) -> str:
        groups = "one scale for each row" if self.group == -1 else f"groups of {self.group}"
        zeros = "symmetric" if self.symmetric else "with zero points"
        return f"{self.bits} bits, {groups}, {zeros}, {str(self.dtype).removeprefix('torch.')}"


LLAMA_8B = [
    Shape("qkv_proj", 4096, 6144, 32),
    Shape("o_proj", 4096, 4096, 32),
    Shape("gate_up_proj", 4096, 28672, 32),
    Shape("down_proj", 14336, 4096, 32),
]


def read_model(model: str, trust_remote_code: bool = False) -> tuple[list[Shape], Scheme]:
    """The shapes and the scheme of a folder or a Hub model. No weights are read or downloaded."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        shapes, scheme = _shapes(config.get_text_config(), trust_remote_code), _scheme(config)
    except Exception as error:  # Transformers has many kinds, and a config can break any model.
        raise ValueError(f"Cannot work out the layers of {model}: {error}") from error
    if not shapes:
        raise ValueError(f"{model} has no linear layers.")
    return shapes, scheme


def _shapes(config: PreTrainedConfig, trust_remote_code: bool) -> list[Shape]:
    """The layers of the blocks, fused as vLLM does it. Experts are not `Linear`, nor ours."""
    from transformers import AutoModel
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        model = AutoModel.from_config(config, trust_remote_code=trust_remote_code)
    outputs: dict[tuple[str, str, int], int] = defaultdict(int)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            n, k = (
                module.weight.shape
                if isinstance(module, torch.nn.Linear)
                else module.weight.T.shape
            )
            parent, _, leaf = name.rpartition(".")
            outputs[parent, _FUSED.get(leaf, leaf), k] += n
    counts = Counter((k, n) for (_, _, k), n in outputs.items())
    names: dict[tuple[int, int], str] = {}
    for (_, leaf, k), n in outputs.items():
        names.setdefault((k, n), leaf)
    return [Shape(names[k, n], k, n, count) for (k, n), count in counts.items()]


def _scheme(config: PreTrainedConfig) -> Scheme:
    """The checkpoint's own if it is GPTQ, AWQ or integers in compressed-tensors. Else the usual."""
    usual = Scheme(torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    stated = config.to_dict().get("quantization_config") or {}
    method = str(stated.get("quant_method")).lower()
    if method in ("gptq", "awq"):
        symmetric = stated.get("sym", True) if method == "gptq" else False
        return Scheme(usual.dtype, stated.get("bits", 4), stated.get("group_size", -1), symmetric)
    for rule in stated.get("config_groups", {}).values():
        weights: Mapping[str, int] = rule["weights"]
        if rule["weights"].get("type") == "int" and not rule.get("input_activations"):
            group, symmetric = weights.get("group_size") or -1, weights.get("symmetric", True)
            return Scheme(usual.dtype, weights["num_bits"], group, bool(symmetric))
    return usual
