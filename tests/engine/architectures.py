"""Build vLLM's architectures on the meta device under the presets, and account for their layers.

    HF_HUB_OFFLINE=1 python -m architectures [ARCHITECTURE ...]

With no names it takes the whole registry. No Hub is needed: each gets the defaults of the first
config class that builds it without quantization. One that none builds is listed and passed over.
"""

import copy
import itertools
import json
import multiprocessing
import re
import sys
import tempfile
from collections import Counter

import torch
import transformers
from vllm import ModelRegistry
from vllm.config import ParallelConfig, SpeculativeConfig, set_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype

import tiny_models
from loading import configure, join_one_rank
from vllm_gemlite.export.tracing import MatricesOnMeta
from vllm_gemlite.layers import decisions
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.methods.presets import CONFIGS

FAMILIES = ["a16w4_int4_hqq", "a8w8_int8_dynamic", "a8w8_fp8_dynamic_block", "mxfp4_weightonly"]
FAMILIES += ["nvfp4_dynamic"]
STAND_INS = ["llama", "qwen3_moe", "deepseek_v3", "bert", "llava"]
LAYERS = 4
OPTIONS = {"dtype": "bfloat16", "max_model_len": 16, "enforce_eager": True}
OPTIONS |= {"enable_prefix_caching": False}
FIELDS = {
    **dict.fromkeys(
        ["num_experts", "n_routed_experts", "num_local_experts", "mova_num_experts"], 8
    ),
    **dict.fromkeys(
        ["num_experts_per_tok", "type_vocab_size", "moe_top_k", "mova_num_experts_per_tok"], 2
    ),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "n_group", "topk_group"], 1),
    **dict.fromkeys(["first_k_dense_replace", "decoder_sparse_step", "layernorm_num_groups"], 1),
    **dict.fromkeys(["score_func", "scoring_func"], "sigmoid"),
    "activation_function": "swiglu",
    "position_embedding_type": "absolute",
    "rope_theta": 1e4,
    "dim_model_base": 256,
    "need_fp32_gate": True,
    "deepstack_visual_indexes": [],
    "use_moe_router_bias": True,
    "mlp_only_layers": [],
    "block_dim": lambda text: text.hidden_size,
    "layer_types": lambda text: ["full_attention"] * text.num_hidden_layers,
    "hybrid_layer_pattern": lambda text: [0] * text.num_hidden_layers,
    "moe_layer_freq": lambda text: [1] * text.num_hidden_layers,
}
# The product goes by what a module is. Names are a second opinion.
ROUTER = re.compile(r"(^|\.)(router|\w*_router|shared_expert_gate|(mlp|moe|\w+_moe)\.gate)(\.|$)")
TOWER = re.compile(r"vision|visual|audio|tower|image|speech|projector|(^|\.)(vpm|apm|vit|mlp1)\.")


def config_classes(name, model_class):
    """The likeliest first."""
    own = getattr(getattr(transformers, name, None), "config_class", None)
    if own:
        kind = own.model_type
        yield _CONFIG_REGISTRY[kind] if kind in _CONFIG_REGISTRY else own  # noqa: SIM401
    imported = vars(sys.modules[model_class.__module__]).values()
    known = [_CONFIG_REGISTRY[kind] for kind in _CONFIG_REGISTRY] + [
        each
        for each in imported
        if isinstance(each, type) and issubclass(each, transformers.PreTrainedConfig)
    ]
    stem = re.sub("For[A-Z].*|Model$|LMHead.*", "", name)
    known += filter(None, [getattr(transformers, f"{stem}Config", None)])

    known = [kind for kind in known if kind.model_type not in ("eagle", "speculators")]

    def likeness(kind):
        pairs = zip(kind.__name__.lower(), f"{stem}config".lower(), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    ranked = sorted(dict.fromkeys(known), key=likeness, reverse=True)
    yield from (kind for kind in ranked[:3] if likeness(kind) > 3)
    yield from (transformers.CONFIG_MAPPING[kind] for kind in STAND_INS)


def shortened(config):
    text = config.get_text_config()
    if vars(text).get("layer_types", ()) is None:
        text.layer_types = guess("layer_types", text)
    if vars(text).get("num_key_value_heads", 1) is None:
        text.num_key_value_heads = text.num_attention_heads
    vars(text).update(num_nextn_predict_layers=1)
    if isinstance(depth := vars(text).get("num_hidden_layers"), int) and depth > LAYERS:
        per_layer = {k: v for k, v in vars(text).items() if isinstance(v, list) and len(v) == depth}
        if "per_layer_config" in text.to_dict():
            return config
        vars(text).update({k: v[:LAYERS] for k, v in per_layer.items()}, num_hidden_layers=LAYERS)
    return config


def build(config, preset=None):
    config = copy.copy(config)
    config.compilation_config.static_forward_context.clear()
    if preset:
        config.quant_config = CONFIGS[preset](QuantizationConfigArgs(targets={"lm_head": preset}))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        join_one_rank()
        with MatricesOnMeta():
            return initialize_model(config)


def buildable_config(name, scratch):
    """vLLM's config for the architecture. Raises the first candidate's error if none builds."""
    errors = []
    for kind in dict.fromkeys(config_classes(name, ModelRegistry.models[name].load_model_cls())):
        for shorten in shortened, lambda config: config:
            try:
                return completed(shorten(kind(architectures=[name])), scratch)
            except Exception as error:
                errors.append(error)
            if kind.model_type in STAND_INS:
                break
    raise errors[0]


def completed(hf_config, scratch):
    """Add each field that the model asks for and the config class lacks."""
    text, added = hf_config.get_text_config(), set()
    if hf_config.model_type not in {*transformers.CONFIG_MAPPING.keys(), *_CONFIG_REGISTRY}:
        transformers.AutoConfig.register(hf_config.model_type, type(hf_config))
    while True:
        folder = tempfile.mkdtemp(dir=scratch)
        hf_config.save_pretrained(folder)
        try:
            config = configure(folder, **OPTIONS)
            assert config.quant_config is None
            if hf_config.architectures[0] in _SPECULATIVE_DECODING_MODELS:
                config.speculative_config = as_its_own_draft(config.model_config)
            build(config)
        except AttributeError as error:
            if not isinstance(error.obj, transformers.PreTrainedConfig) or error.name in added:
                raise
            added.add(error.name)
            value = guess(error.name, text)
            for each in nested(hf_config):
                vars(each).setdefault(error.name, value)
        else:
            return config


def nested(config):
    yield config
    for each in list(vars(config).values()):
        if isinstance(each, transformers.PreTrainedConfig):
            yield from nested(each)


def as_its_own_draft(model_config):
    """The real class would resolve the draft's architecture anew, from a target that we lack."""
    config = SpeculativeConfig.__new__(SpeculativeConfig)
    vars(config).update(draft_model_config=model_config, target_model_config=model_config)
    vars(config).update(method="mtp", num_speculative_tokens=1)
    vars(config).update(draft_parallel_config=ParallelConfig())
    return config


def guess(field, text):
    if field in FIELDS:
        return FIELDS[field](text) if callable(FIELDS[field]) else FIELDS[field]
    if field.endswith("_config"):
        raise LookupError(f"there is no default for {field}")
    if field.endswith(("size", "_dim", "_rank")):
        return 128
    return 1.0 if re.search("scal|eps|multiplier", field) else False


def account(model, multimodal):
    """What became of each linear layer and each set of experts, and what is wrong with that."""
    outcomes, faults = {}, []
    for name, layer in model.named_modules():
        is_layer = isinstance(layer, LinearBase | torch.nn.Linear | RoutedExperts)
        if not (is_layer or kernel_of(layer)) or isinstance(layer, PPMissingLayer):
            continue
        own = decisions.find(layer)
        taken = kernel_of(layer) or (own and own.experts)
        outcomes[name] = "taken" if taken else own and own.reason
        weights = [each for each in layer.parameters(recurse=False) if each.dim() > 1]
        loaders = {
            getattr(getattr(each, "weight_loader", None), "__name__", "") for each in weights
        }
        buffered = get_layerwise_info(layer).can_load() and loaders == {"online_process_loader"}
        if not outcomes[name]:
            faults.append(f"{name} is left with no reason")
        elif bool(taken) != buffered:
            faults.append(f"{name} would not get its weight")
        elif taken and (ROUTER.search(name) or (multimodal and TOWER.search(name))):
            faults.append(f"{name} is taken")
    return outcomes, faults


def described(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def survey(name, scratch):
    try:
        config = buildable_config(name, scratch)
    except Exception as error:
        return {"unbuilt": described(error)}
    result = {"layers": {}, "faults": []}
    for preset in FAMILIES:
        try:
            layers, faults = account(build(config, preset), config.model_config.is_multimodal_model)
        except Exception as error:
            layers, faults = {}, [described(error)]
        if not (layers or faults):
            return {"unbuilt": "with this config it has no linear layers"}
        result["layers"][preset] = layers
        result["faults"] += [f"{preset}: {fault}" for fault in faults]
    return result


def send_survey(pipe, *args):
    pipe.send(survey(*args))


def surveys(names):
    """Each in a child process, since models change global state and some end the process."""
    for name in names:
        try:
            tiny_models.register([name])
        except Exception as error:
            yield name, {"unbuilt": described(error)}
            continue
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as scratch:
            child = context.Process(target=send_survey, args=[sender, name, scratch])
            child.start()
            sender.close()
            yield name, receiver.recv()
            child.join()


def main(names):
    counts, outcomes = Counter(), Counter()
    for name, result in surveys(names or list(ModelRegistry.get_supported_archs())):
        kind = "unbuilt" if "unbuilt" in result else "faulty" if result["faults"] else "right"
        counts[kind] += 1
        outcomes.update(result.get("layers", {}).get(FAMILIES[0], {}).values())
        print(f"\nSURVEY {kind} {name} {json.dumps(result)}", flush=True)
    print(dict(counts), *(f"{count:6} {outcome}" for outcome, count in outcomes.items()), sep="\n")
    return bool(counts["faulty"]) or not counts["right"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
