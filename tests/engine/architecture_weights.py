"""Load a tiny checkpoint of each text architecture with a preset, and as `quantize` writes it.

    python -m architecture_weights [MODEL_TYPE ...]

Transformers writes the checkpoints. Each quantized layer must hold what vLLM loads into it in 16
bits. A type whose tiny checkpoint vLLM cannot load at all is listed and passed over.
"""

import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.model_executor.layers.fused_moe import RoutedExperts

import tiny_models
from loading import gemlite_layers, loaded, weight_of
from low_bit import DEVICE
from vllm_gemlite.export import pipeline
from vllm_gemlite.export.options import Options

PRESET = "a16w8_int8"
SIZES = {
    128: "moe_intermediate_size intermediate_size_mlp shared_expert_intermediate_size n_embd "
    "shared_intermediate_size d_model ffn_dim word_embed_proj_dim",
    256: "mamba_d_ssm vocab_size_per_layer_input",
    32: "mamba_d_head",
    16: "mamba_d_state rotary_dim",
    8: "mamba_n_heads num_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts n_head n_heads",
    2: "num_hidden_layers n_layer n_layers moe_k num_experts_per_tok linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups "
    "linear_num_key_heads",
}
FIELDS = tiny_models.BASE | {name: size for size, names in SIZES.items() for name in names.split()}


def write(kind, folder):
    defaults = vars(transformers.CONFIG_MAPPING[kind]())
    changes = {name: size for name, size in FIELDS.items() if name in defaults}
    if "kv_lora_rank" in defaults:
        changes["num_key_value_heads"] = 4
    elif kind != "falcon":
        changes["head_dim"] = 32
    if "linear_num_key_heads" in defaults:
        changes["layer_types"] = ["linear_attention", "full_attention"]
    if kind.startswith("lfm2"):
        changes["layer_types"] = ["conv", "full_attention"]
    config = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 2e7
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.half).save_pretrained(folder)


def contents(folder, **options):
    """Each matrix, and for experts, whose layout is their kernel's, the size of each."""
    found = {}
    with loaded(folder, enable_prefix_caching=False, **options) as model:
        ours = gemlite_layers(model)
        for name, layer in model.named_modules():
            tensors = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
            if isinstance(layer, RoutedExperts):
                found[name] = sum(expert_sizes(tensors, stem) for stem in ("w13", "w2")).cpu()
            elif name in ours or "weight" in tensors:
                found[name] = (weight_of(layer) if name in ours else layer.weight).cpu().float()
    return found, len(ours)


def expert_sizes(tensors, stem):
    weight, scales = tensors[f"{stem}_weight"], tensors.get(f"{stem}_weight_scale")
    if scales is not None:
        weight = (weight.float() - 128).unflatten(2, (scales.shape[2], -1)) * scales[..., None]
    return weight.float().abs().flatten(1).sum(1)


def check(kind, scratch):
    try:
        write(kind, scratch / "original")
        expected, _ = contents(scratch / "original")
    except Exception as error:
        return f"unloaded {type(error).__name__}"
    cases = [(scratch / "original", {"quantization": PRESET})]
    try:
        pipeline.run(Options(str(scratch / "original"), PRESET, scratch / "saved"))
        cases.append((scratch / "saved", {}))
    except ValueError as error:
        if "no layer can be stored" not in str(error):
            raise
    for folder, options in cases:
        found, taken = contents(folder, **options)
        assert taken, f"no layer of {folder.name} is quantized"
        for name, weight in expected.items():
            assert (found[name] - weight).norm() <= 0.02 * weight.norm(), f"{folder.name} {name}"
    return "right"


def outcome(kind):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return check(kind, Path(scratch))
        except Exception as error:
            return f"faulty {error!r}"


def main(kinds):
    if DEVICE != "cpu":
        print("This reads experts in the Triton kernel's layout, so it needs the CPU testbed.")
        return 0
    counts = Counter()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
        try:
            tiny_models.register([name])
        except Exception:
            continue
        if not ModelRegistry.models[name].inspect_model_cls().supports_multimodal:
            # Models change global state.
            with multiprocessing.get_context("fork").Pool(1) as child:
                result = child.apply(outcome, [kind])
            counts[result.split()[0]] += 1
            print(f"\nWEIGHTS {kind} {result}", flush=True)
    print(dict(counts))
    return bool(counts["faulty"]) or not counts["right"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
