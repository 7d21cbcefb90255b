"""Tiny mixtures of experts whose weights every preset can hold, and how far an engine is from them.

A model's dequantized weights are thus its own, whichever format its experts get on a GPU. What is
left is the rounding of activations, and Transformers in float32 is the reference.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

VOCABULARY = 128
LOUD_TOKEN = VOCABULARY - 1
"""Its activations dwarf all others, as those of a row that pads a CUDA graph may."""
_EXPERTS = 4
_LOUD_CHANNEL = _EXPERTS
"""The hidden channels before this one choose a token's experts. Attention writes to none."""
_LEVELS = torch.tensor([-1.0, -1.0, -1.0, 0.0, 1.0, 2.0])
"""On the grid of every format, from 2 bits with a zero point up. INT8 is within 0.8% of them."""
_CONFIG = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}


@dataclass(frozen=True)
class Model:
    hidden: int
    width: int
    """Of an expert."""
    dtype: torch.dtype = torch.bfloat16
    biased: bool = False
    """As gpt-oss, whose gate and up are also interleaved. The others are Qwen3-MoE."""
    quantizes_attention: bool = False
    """Only one does, since the kernels of those layers take most of the time to start."""


MODELS = {
    "wide": Model(512, 512, quantizes_attention=True),
    # Like gpt-oss's 2,880, this is an odd multiple of 64, which kernels must pad.
    "biased": Model(320, 320, biased=True),
    # A single group, as each of eight ranks has of Qwen3-Next's experts.
    "narrow": Model(512, 64),
    "float16": Model(256, 256, torch.float16),
}


def write(model: Model, folder: Path) -> Any:
    """Save a checkpoint, and return the same model in float32."""
    torch.manual_seed(0)
    network: Any = transformers.AutoModelForCausalLM.from_config(
        _config(model), dtype=model.dtype, attn_implementation="eager"
    )
    network.eval().requires_grad_(False)
    _fill(network, model)
    transformers.logging.disable_progress_bar()
    network.save_pretrained(folder)
    return network.float()


def error(network: Any, tokens: list[int], logprobs: torch.Tensor) -> torch.Tensor:
    """For each token but the first, the relative error of the logits that predicted it."""
    expected = network(torch.tensor([tokens[:-1]])).logits[0]
    expected = expected - expected.mean(1, keepdim=True)
    actual = logprobs - logprobs.mean(1, keepdim=True)
    errors: torch.Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(torch.inf)


def exact_matrix(outputs: int, inputs: int) -> torch.Tensor:
    """Scales differ between rows and between groups, so that using a neighbour's shows."""
    group = 64 if inputs % 128 else 128
    levels = _LEVELS[torch.randint(len(_LEVELS), (outputs, inputs))]
    # Each format's group then spans the whole range.
    levels[:, 0::16], levels[:, 1::16] = -1, 2
    shape = outputs, inputs // group
    scales = torch.randint(3, shape).exp2() * (2 * torch.randint(2, shape) - 1)
    matrix = levels * scales.repeat_interleave(group, 1)
    normalized: torch.Tensor = matrix / matrix.norm(dim=1).mean().log2().round().exp2()
    return normalized


def _config(model: Model) -> transformers.PreTrainedConfig:
    settings = _CONFIG | {"hidden_size": model.hidden, "intermediate_size": model.width}
    if model.biased:
        return transformers.AutoConfig.for_model("gpt_oss", **settings, num_local_experts=_EXPERTS)
    settings |= {"moe_intermediate_size": model.width, "norm_topk_prob": True}
    return transformers.AutoConfig.for_model("qwen3_moe", **settings, num_experts=_EXPERTS)


def _fill(network: Any, model: Model) -> None:
    """The experts give most of the output, and attention a good part."""
    block, embeddings = network.model.layers[0], network.model.embed_tokens.weight
    embeddings.normal_(std=0.25)
    network.lm_head.weight.normal_(std=model.hidden**-0.5)
    for name, parameter in block.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.copy_(exact_matrix(*parameter.shape) / 2)
        elif name.endswith("_proj"):
            for matrix in parameter.mT if model.biased else parameter:
                matrix.copy_(exact_matrix(*matrix.shape))
        elif name.endswith("_proj_bias"):
            parameter.normal_(std=0.7)
        elif name.endswith((".bias", "sinks")):
            parameter.zero_()
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.fill_(0.5)  # Sharp attention would magnify every rounding.

    # Routing depends on the token alone, so that no rounding can choose another expert.
    block.self_attn.o_proj.weight[: _LOUD_CHANNEL + 1] = 0
    router = block.mlp.router if model.biased else block.mlp.gate
    router.weight.copy_(torch.eye(_EXPERTS, model.hidden))
    embeddings[:, :_EXPERTS] = torch.rand(VOCABULARY, _EXPERTS).argsort(1) / 8

    gain = 2.0**20 if model.dtype == torch.bfloat16 else 4.0
    embeddings[:, _LOUD_CHANNEL] = 0
    embeddings[LOUD_TOKEN, _LOUD_CHANNEL] = gain
    block.input_layernorm.weight[_LOUD_CHANNEL] = gain
    block.post_attention_layernorm.weight[_LOUD_CHANNEL] = gain
