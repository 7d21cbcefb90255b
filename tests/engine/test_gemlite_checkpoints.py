"""Checkpoints from real quantizers on the real engine, against each quantizer's own runtime."""

import json
import os
import subprocess
import sys

import pytest
import torch

import layers
import real_checkpoints
import tiny_models
from loading import configure, gemlite_layers, loaded
from low_bit import can_run, require
from matrix import sample, selected
from real_checkpoints import copy_with, folder_of, recorded
from vllm_gemlite.backend import summary
from vllm_gemlite.methods.auto_round import GemLiteAutoRoundConfig

INT4 = ["uint4.a16"] * 4
# The formats of qkv_proj, o_proj, gate_up_proj, down_proj and lm_head, where gemlite has them.
FORMATS = {
    "auto-round-mxfp8": ["mxfp8.mxfp8"] * 4,
    "auto-round-w2-asym": ["uint2.a16"] * 4,
    "auto-round-w2-mixed-lm-head": ["uint2.a16", "uint2.a16", "uint8.a16", "uint4.a16"],
    "auto-round-w4-asym": INT4,
    "auto-round-w4-g16": INT4,
    "autoawq-w4": INT4,
    "gptqmodel-w2-asym": ["uint2.a16"] * 4,
    "gptqmodel-w4-lm-head": [*INT4, "uint8.a16"],
    "gptqmodel-w8-asym-v2": ["uint8.a16"] * 4,
    "llmcompressor-fp8-block": ["fp8_block.fp8_block"] * 4,
    "llmcompressor-fp8-lm-head": ["fp8.fp8"] * 5,
    "llmcompressor-int8": ["int8.int8"] * 4,
    "llmcompressor-mxfp4": ["mxfp4.mxfp4"] * 4,
    "llmcompressor-mxfp8": ["mxfp8.mxfp8"] * 4,
    "llmcompressor-nvfp4": ["nvfp4.nvfp4"] * 4,
    "llmcompressor-nvfp4a16": ["nvfp4.a16"] * 4,
    "llmcompressor-w4a16": INT4,
    "llmcompressor-w4a16-asym-lm-head": [*INT4, "uint4.a16"],
    "llmcompressor-w4a16-moe": ["uint4.a16"] * 2,
}
ONE_OF_A_KIND = [
    *("auto-round-w2-mixed-lm-head", "autoawq-w4", "gptqmodel-w2-asym", "gptqmodel-w8-asym-v2"),
    *("llmcompressor-fp8-block", "llmcompressor-int8", "llmcompressor-mxfp4"),
    *("llmcompressor-mxfp8", "llmcompressor-nvfp4", "llmcompressor-w4a16-asym-lm-head"),
]
ON_AN_ENGINE = ["gptqmodel-w4-lm-head", "llmcompressor-fp8-lm-head", "llmcompressor-w4a16-moe"]
LAYER_TOLERANCE = 0.006
"""Of an output's norm. Some of the runtimes compute in bfloat16, which costs them 0.005."""
# These scale activations by another rule: INT8 to 127.5, and MX to a power of two that may clip.
OTHER_SCALES = {"llmcompressor-int8": 0.015, "auto-round-mxfp8": 0.04, "llmcompressor-mxfp4": 0.2}


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """What an engine gives for each checkpoint that a selected test names."""
    folder = tmp_path_factory.mktemp("served")
    names = [name for name in sorted(selected(request, "name")) if can_run(FORMATS[name][0])]
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / "cache")}
    command = [sys.executable, real_checkpoints.__file__, folder, *names]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]

    def result(name):
        require(FORMATS[name][0])
        outcome = torch.load(folder / name)
        assert isinstance(outcome, dict), outcome
        return outcome

    return result


def test_every_checkpoint_has_its_formats_here():
    assert list(FORMATS) == real_checkpoints.NAMES


@pytest.mark.parametrize("name", sample(FORMATS, *ONE_OF_A_KIND))
def test_each_layer_computes_what_the_quantizers_own_does(name):
    require(FORMATS[name][0])
    tiny_models.register({"Qwen3ForCausalLM", "Qwen3MoeForCausalLM"})
    with loaded(folder_of(name), linear_backend="gemlite") as model:
        results = real_checkpoints.run_layers(model, recorded(name))
    formats, actual, expected = zip(*results.values(), strict=True)
    assert list(formats) == FORMATS[name]
    for ours, theirs in zip(actual, expected, strict=True):
        *tokens, signs = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        assert signs < LAYER_TOLERANCE
        assert max(tokens) < OTHER_SCALES.get(name, LAYER_TOLERANCE)


@pytest.mark.parametrize("name", sample(FORMATS, *ON_AN_ENGINE))
def test_the_logprobs_are_the_quantizers_own(served, name):
    """With quantized activations, the last bit of one layer's output flips the next's codes."""
    activations = FORMATS[name][0].partition(".")[2]
    tolerance = 0.06 if activations == "a16" else 0.8 if "fp4" in activations else 0.3
    expected = recorded(name)["logprobs"]
    assert expected.max() - expected.min() > 2 * tolerance
    torch.testing.assert_close(served(name)["logprobs"], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["llmcompressor-w4a16-moe"])
def test_a_checkpoints_experts_stay_with_vllm(served, name):
    left = served(name)["line"].partition("Left to vLLM: ")[2]
    assert "model.layers.0.mlp.experts: " in left


@pytest.mark.parametrize("name", sample(FORMATS, *ON_AN_ENGINE))
def test_a_sharded_state_is_refused_before_anything_is_written(served, name):
    """The engine gave its logprobs afterwards."""
    refusal = served(name)["refusal"]
    assert refusal.startswith("Cannot save model.layers.0.self_attn.qkv_proj: ")
    assert "python -m vllm_gemlite quantize" in refusal
    assert not served(name)["saved"]


def test_an_unquantized_lm_head_that_the_config_does_not_mention_still_loads(tmp_path):
    folder = copy_with("llmcompressor-w4a16", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"] = []
    (folder / "config.json").write_text(json.dumps(config))
    with loaded(folder, linear_backend="gemlite") as model:
        assert model.lm_head.weight.dtype == torch.float16


@pytest.mark.parametrize("name", ["auto-round-w4-g16", "auto-round-w2-asym", "gptqmodel-w2-asym"])
def test_a_checkpoint_that_stock_refuses_needs_no_flag(name):
    method = "inc" if name.startswith("auto-round") else "gptq"
    with (
        layers.worker(linear_backend="auto"),
        pytest.raises((ValueError, NotImplementedError), match=r"Unsupported|is not supported"),
    ):
        layers.down(layers.CONFIGS[method].from_config(settings(name)))
    with loaded(folder_of(name)) as model:
        assert len(gemlite_layers(model)) == 4


@pytest.mark.parametrize("name", ["auto-round-w4-asym", "auto-round-w2-mixed-lm-head"])
def test_auto_rounds_other_checkpoints_keep_vllms_method(name):
    assert configure(folder_of(name)).model_config.quantization == "inc"


def settings(name, **changes):
    stated = json.loads((folder_of(name) / "config.json").read_text())
    return stated["quantization_config"] | changes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"bits": 3}, "1, 2, 4 or 8 bits, not 3"), ({"group_size": 96}, "512 input features, not 96")],
)
def test_an_auto_round_layer_that_nothing_can_run_is_named_with_the_cause(changes, cause):
    config = GemLiteAutoRoundConfig.from_config(settings("auto-round-w2-asym", **changes))
    with layers.worker(), pytest.raises(ValueError, match=f"{layers.DOWN}: gemlite .*{cause}"):
        layers.down(config)


def test_mxfp8_weights_whose_activations_are_not_quantized_are_left_to_vllm():
    stated = settings("llmcompressor-mxfp8")
    stated["config_groups"]["group_0"]["input_activations"] = None
    with layers.worker(capability=89):
        layer = layers.down(layers.quantization(stated))
        assert "Marlin" in layers.kernel_of(layer)
        assert "only with MXFP8 activations" in summary.line([layer])
