"""Tiny random models of several architectures, made and saved by Transformers."""

import copy

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from low_bit import reference
from vllm_gemlite.formats import integer_zeros, packing, quantizers
from vllm_gemlite.formats.catalog import FORMATS

BASE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 2,
}
HEADS = {"head_dim": 32}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "num_attention_heads": 2}
LATENT |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}

SETTINGS = {
    "qwen3": {"head_dim": 64},
    "phi3": {},
    "gpt_neox": {},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 128, "n_layer": 1, "n_head": 4, "tie_word_embeddings": True},
    "mixtral": HEADS | {"num_local_experts": 4},
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"max_position_embeddings": 131072},
    "nemotron_h": HEADS
    | EXPERTS
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 128}
    | {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
}


def write(folder, kind, dtype=torch.bfloat16, shard_size="1GB", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **BASE | SETTINGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "bias" in name and "correction" not in name:
            parameter.normal_(std=0.3)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def make_lifelike(folder):
    """Add a tokenizer of bytes. As in a trained model, some inputs become far larger than most."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    splitter = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, [])
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight", "0.norm.weight")):
            tensor.fill_(0.2)[5::16] = 4
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 128}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
QWEN_TEXT = BASE | {"rope_parameters": QWEN_ROPE}
QWEN_TOKENS = {"image_token_id": 255, "video_token_id": 254}
QWEN_TOKENS |= {"vision_start_token_id": 253, "vision_end_token_id": 252}
QWEN3_TOWER = {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}} | QWEN_TOKENS
SIGLIP = {"text_config": BASE | HEADS, "vision_config": TOWER}
SIGLIP |= {"mm_tokens_per_image": 4, "vision_feature_layer": -1}
QWEN_EXPERTS = {"moe_intermediate_size": 192, "norm_topk_prob": True}
MULTIMODAL = {
    "gemma3": SIGLIP,
    "llava": SIGLIP,
    "qwen2_5_vl": QWEN_TOKENS
    | {"text_config": QWEN_TEXT, "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [0]}},
    "qwen3_vl": QWEN3_TOWER | {"text_config": QWEN_TEXT | HEADS},
    "qwen3_vl_moe": QWEN3_TOWER | {"text_config": QWEN_TEXT | SETTINGS["qwen3_moe"] | QWEN_EXPERTS},
}


def write_multimodal(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(MULTIMODAL[kind]))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors").items()
    as_published = {key.replace("tower.", "tower.vision_model."): each for key, each in saved}
    for name, stack in model.named_parameters():
        if ".experts." in name:
            as_published[name] = stack.data.mT.contiguous()
    save_file(as_published, folder / "model.safetensors", {"format": "pt"})
    return model


def register(architectures):
    """Import vLLM's classes here. It would otherwise inspect each in a process of its own."""
    from vllm import ModelRegistry

    for name in architectures:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def as_expert(weight, group=64):
    """Quantized with integer zero points, and dequantized."""
    return values_of(integer_zeros.quantize(weight, 4, group), group)


def values_of(packed, group):
    words, scales, zeros = packed
    codes = packing.unpack(words, 4).unflatten(-1, (-1, group)).float()
    return ((codes - integer_zeros.unpack_zeros(zeros)[..., None]) * scales[..., None]).flatten(-2)


def dequantize(model, left=()):
    """Give the model the weights that the int4 preset makes, and return it in float32."""
    for name, weight in model.named_parameters():
        if any(part in name for part in left) or "bias" in name:
            continue
        if ".experts." in name:
            stack = weight.mT if model.config.model_type == "gpt_oss" else weight
            stack.copy_(as_expert(stack.contiguous()))
        elif name.endswith("_proj.weight"):
            format = FORMATS["uint4.a16"]
            weight.copy_(reference.dequantize(format, quantizers.quantize(weight, format, 64)))
    return model.float()
