"""The layers whose `weight` vLLM's models are known to read themselves. These stay vLLM's.

A read that is missing here is refused by `sealing.py`. A row turns that refusal into a layer in
16 bits, and one that names nothing does no harm.
"""

import inspect
from collections.abc import Iterator

from torch.nn import Module
from vllm.config import get_current_vllm_config
from vllm.config.kernel import NATIVE_MEGA_MOE_BACKENDS
from vllm.model_executor.layers import linear

CAUSE = "the model reads its weight directly"

_MODELS = "vllm.model_executor.models"
_FAMILIES = "vllm.models"

READERS = {
    # MLA folds it into the query and the output, and casts its input to the weight's type.
    "vllm": "kv_b_proj",
    f"{_MODELS}.alice_ai": "attn_res_proj mlp_res_proj res_proj",
    f"{_MODELS}.cohere_dspark": "qkv_proj",
    f"{_MODELS}.diffusion_gemma": "lm_head",
    f"{_MODELS}.gemma3n": "modality_router",
    f"{_MODELS}.k2_horizon": "v_experts",
    f"{_MODELS}.laguna_dflash": "qkv_proj",
    f"{_MODELS}.lilicorr": "factor_input_proj in_head out_head",
    f"{_MODELS}.qwen3_dspine": "injection",
    f"{_MODELS}.qwen3_xpress": "in_proj mlp_down mlp_gate mlp_up w1 w2",
    f"{_FAMILIES}.beam": "qkv_gate_proj qkv_proj",
    f"{_FAMILIES}.deepseek_v32": "eh_proj",
    f"{_FAMILIES}.deepseek_v4": "wo_a",
    f"{_FAMILIES}.deepseek_v41": "wo_a wq_b",
    f"{_FAMILIES}.flint": "gate gate_up_proj qkv_proj shared_expert",
    f"{_FAMILIES}.hy_v4": "hc_fn hc_head_fn linear_gate",
    f"{_FAMILIES}.hy_v4_flash": "linear_gate",
    f"{_FAMILIES}.inkling": "lm_head",
    f"{_FAMILIES}.inkling2": (
        "down_proj gate_up_proj hidden_out kv_proj_ctx lm_head o_proj qkv_proj qkvr rnn_proj wo_ud"
    ),
    f"{_FAMILIES}.kimi_k3": (
        "f_b_proj fused_qkv_a_g_proj in_proj_qkvgfab mlp_res_proj output_attn_res_proj "
        "routed_expert_up_proj self_attention_res_proj up_proj"
    ),
    f"{_FAMILIES}.minimax_m3": "qkv_proj",
    f"{_FAMILIES}.muse_spark": "fc lm_head o_proj pooler qkv_proj router unpooler",
    f"{_FAMILIES}.qwen4_exp": (
        "block_inject_weight input_mix_weight_down input_mix_weight_down_block_inject "
        "input_mix_weight_up"
    ),
    f"{_FAMILIES}.zaya": "o_proj proj",
}
"""For a module or package of vLLM: the names, beneath its classes, of the layers that they read."""

EXPERT_READERS = {
    f"{_FAMILIES}.ergo": None,
    f"{_FAMILIES}.flint": None,
    f"{_FAMILIES}.inkling": None,
    f"{_FAMILIES}.inkling2": None,
    f"{_FAMILIES}.zaya": "fp8_block.fp8_block",
}
"""The packages whose models fill or read their experts' weights: in one format, or in any."""


def reads_experts(model_class: type, format: str) -> bool:
    return any(
        _within(model_class.__module__, package) and only in (None, format)
        for package, only in EXPERT_READERS.items()
    )


def _within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def is_read(layer: Module, prefix: str) -> bool:
    """Whether the weight of a layer that is being built will be read by other code than ours."""
    kernels = get_current_vllm_config().kernel_config
    has_own_forward = type(layer).forward.__module__ != linear.__name__
    if kernels.monokernel or (isinstance(layer, linear.LinearBase) and has_own_forward):
        return True
    modules = {base.__module__ for parent in _parents() for base in parent.__mro__}
    read = {
        name
        for package, names in READERS.items()
        if any(_within(module, package) for module in modules)
        for name in names.split()
    }
    if kernels.moe_backend in NATIVE_MEGA_MOE_BACKENDS:
        read.add("shared_experts")  # That kernel copies their weights beside the others.
    return not read.isdisjoint(prefix.split("."))


def _parents() -> Iterator[type]:
    """The classes whose constructors are running. A layer has no other link to those above it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "__init__":
            yield type(frame.f_locals.get("self"))
        frame = frame.f_back
