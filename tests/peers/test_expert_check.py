"""The GPU's check of experts: its models lose nothing to any preset, and it sees known faults."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpoints import projections
from low_bit import reference
from matrix import sample
from tiny_models import as_expert
from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods.names import PRESETS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "gpu"
MODELS = ["wide", "biased", "narrow", "float16"]
ROUNDINGS = ["a16", "int8", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def error_of(name, folder, change):
    """What the check makes of an engine that computes as the model does after `change`."""
    import exact_models
    import expert_check

    model = exact_models.MODELS[name]
    right, served = (exact_models.write(model, folder) for _ in range(2))
    change(served.to(model.dtype))
    replies = []
    for prompt in expert_check.prompts():
        tokens = [*prompt, 3, 1, 4, 1, 5]
        logprobs = served(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(1)
        replies.append({"tokens": tokens, "logprobs": logprobs.tolist()})
    return max(expert_check.worst_errors(right, replies))


def round_activations(network, kind, attention):
    def rounded(x):
        return reference.quantize_activations(x, kind).to(x.dtype)

    experts = network.model.layers[0].mlp.experts
    gate = experts._apply_gate
    experts._apply_gate = lambda x: rounded(gate(x))
    for layer in [experts, *(projections(network).values() if attention else [])]:
        layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))


def misplace_scales(experts):
    """Gate and up take their neighbours' scales, as when Marlin gets them in the wrong order."""
    groups = experts.gate_up_proj.unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True)
    groups.mul_(scales.roll(1, 1) / scales)


def drop_biases(experts):
    experts.gate_up_proj_bias.zero_()
    experts.down_proj_bias.zero_()


def shuffle_inputs(experts):
    pairs = experts.gate_up_proj.unflatten(1, (-1, 8, 2))
    pairs.copy_(pairs[:, :, [0, 4, 1, 5, 2, 6, 3, 7]])


def zero_rows_taken_for_padding(experts):
    """Gate and up are interleaved, and are padded to 384 each as if they were not."""
    experts.gate_up_proj[..., 320:384] = 0
    experts.gate_up_proj_bias[..., 320:384] = 0


def test_each_preset_has_the_tolerance_of_its_activations():
    from expert_check import tolerance_for

    tolerances = {preset: tolerance_for(preset) for preset in PRESETS}
    assert tolerances["mxfp4_weightonly"] < tolerances["a8w4_mxfp_dynamic"]
    assert tolerances["a8w4_mxfp_dynamic"] < tolerances["mxfp4_dynamic"]


@pytest.mark.parametrize("inputs", [64, 320, 512])
def test_every_format_holds_the_weights(inputs):
    from exact_models import exact_matrix

    torch.manual_seed(0)
    weight = exact_matrix(32, inputs).bfloat16()
    weight[0] = 0
    held = {f"experts in groups of {group}": as_expert(weight, group) for group in (32, 64)}
    for format in {format.weights: format for format in FORMATS.values()}.values():
        if format.bits > 1:
            operands = quantizers.quantize(weight, format, 32 if format.bits == 2 else 64)
            held[format.weights] = reference.dequantize(format, operands)
    for name, values in held.items():
        assert (values - weight).norm() < 0.008 * weight.float().norm(), name


@pytest.mark.parametrize(
    ("name", "kind"),
    sample([(name, kind) for name in MODELS for kind in ROUNDINGS], ("biased", "nvfp4")),
)
def test_rounded_activations_stay_well_within_the_tolerance(tmp_path, name, kind):
    from expert_check import TOLERANCES

    error = error_of(name, tmp_path, lambda net: round_activations(net, kind, name == "wide"))
    assert 0 < error < 0.8 * TOLERANCES[kind]


@pytest.mark.parametrize(
    ("name", "fault", "activations"),
    [
        ("narrow", misplace_scales, "mxfp4"),
        ("biased", drop_biases, "mxfp4"),
        ("biased", shuffle_inputs, "mxfp4"),
        ("biased", zero_rows_taken_for_padding, "fp8_block"),
    ],
)
def test_the_known_faults_of_expert_kernels_are_well_beyond_it(tmp_path, name, fault, activations):
    from expert_check import TOLERANCES

    error = error_of(name, tmp_path, lambda network: fault(network.model.layers[0].mlp.experts))
    assert error > 1.25 * TOLERANCES[activations]


@pytest.mark.long
def test_the_command_passes_a_real_engine_and_fails_one_that_does_not_start(tmp_path):
    command = [sys.executable, BENCHMARKS / "expert_check.py", "--out", tmp_path]
    command += ["--models", "narrow", "--presets", "a16w4_int4_hqq"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (outcome,) = json.loads((tmp_path / "experts.json").read_text())
    assert outcome["passed"]
    assert "experts: Unquantized" not in outcome["detail"]

    done = subprocess.run([*command, "--options", '{"no_such": 1}'], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search("WRONG: the engine failed.*no_such", done.stdout, re.DOTALL)


@pytest.mark.long
def test_a_real_engine_that_lacks_the_biases_fails(tmp_path):
    import exact_models
    import expert_check

    model, folder = exact_models.MODELS["biased"], tmp_path / "biased"
    right, served = (exact_models.write(model, folder) for _ in range(2))
    drop_biases(served.model.layers[0].mlp.experts)
    served.to(model.dtype).save_pretrained(folder)
    outcome = expert_check.check(folder, right, "A16W8_INT8", {})
    assert not outcome.passed
    assert "in prefill" in outcome.detail
