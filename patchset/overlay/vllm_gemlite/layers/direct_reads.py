"""The layers whose `weight` vLLM's models are known to read themselves. These stay vLLM's.

A read that is missing here is refused by `sealing.py`. A row turns that refusal into a layer in
16 bits, and one that names nothing does no harm.
"""

from collections.abc import Iterator

from torch.nn import Module
from vllm.config import get_current_vllm_config
from vllm.config.kernel import NATIVE_MEGA_MOE_BACKENDS
from vllm.model_executor.layers import linear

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


def layers(model: Module) -> Iterator[Module]:
    """The modules whose weight is read by a module above them, or by a `forward` of their own."""
    read: dict[type, set[str]] = {}
    for parent in model.modules():
        kind = type(parent)
        if isinstance(parent, linear.LinearBase) and kind.forward.__module__ != linear.__name__:
            yield parent
        if kind not in read:
            read[kind] = _names_read_by(kind)
        if read[kind]:
            for path, module in parent.named_modules(remove_duplicate=False):
                if path.rpartition(".")[2] in read[kind]:
                    yield from module.modules()


def _names_read_by(kind: type) -> set[str]:
    # That kernel copies the shared experts' weights beside the others.
    mega = get_current_vllm_config().kernel_config.moe_backend in NATIVE_MEGA_MOE_BACKENDS
    listed = {
        name
        for package, names in READERS.items()
        if any(_within(base.__module__, package) for base in kind.__mro__)
        for name in names.split()
    }
    return listed | {"shared_experts"} if mega else listed
