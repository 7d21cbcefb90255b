"""`--quantization A16W4_INT4`: each layer is searched with the importance of its own inputs."""

import re
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.linear import RowParallelLinear

import tiny_models
from loading import configure, gemlite_layers, loaded, multiplies_right, weight_of
from low_bit import reference
from matrix import sample
from vllm_gemlite.backend import startup
from vllm_gemlite.calibration.importance import Importance
from vllm_gemlite.formats import feedback, grids, integer_zeros
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods import calibrating, search

INT4, HQQ = "A16W4_INT4", "A16W4_INT4_HQQ"
QKV = "model.layers.0.self_attn.qkv_proj"


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(search.logger, "warning_once", lambda text, *args: said.append(text % args))
    return said


def write(folder, kind):
    if kind in tiny_models.MULTIMODAL:
        model = tiny_models.write_multimodal(folder, kind)
    else:
        model = tiny_models.write(folder, kind)
    tiny_models.register([type(model).__name__])
    tiny_models.make_lifelike(folder)
    return folder


@pytest.mark.parametrize(
    "kind",
    sample(
        [
            *("qwen3", "gpt2", "gpt_neox", "phi3", "mixtral", "granitemoe", "qwen2_moe", "gpt_oss"),
            *("deepseek_v3", "nemotron_h", "gemma3", "llava", "qwen2_5_vl", "qwen3_vl_moe"),
        ],
        *("gpt2", "mixtral", "qwen2_5_vl"),
    ),
)
def test_every_layer_learns_of_its_inputs(tmp_path, warnings, kind):
    with loaded(write(tmp_path, kind), quantization=INT4) as model:
        methods = [vars(layer).get("quant_method") for layer in model.modules()]
        searches = [method.search for method in methods if isinstance(method, search.Searching)]
    assert len(searches) >= 3
    assert not warnings
    # Q, K and V come after a norm with large channels, and the layer after them does not.
    after_norm = "qkv_proj|query_key_value|c_attn|q_b_proj"
    for name, is_large in (after_norm, True), ("o_proj|dense|c_proj", False):
        named = (it for it in searches if re.search(rf"\.({name}) ", " ".join(it.modules)))
        sizes = next(named).importance()
        assert (sizes[5::16].mean() > 5 * sizes.median()) == is_large


def test_the_large_inputs_get_less_error_than_hqq_leaves_them(tmp_path, warnings):
    tensors = load_file(write(tmp_path, "qwen3") / "model.safetensors")
    weight = torch.cat([tensors[f"{QKV.replace('qkv', part)}.weight"] for part in "qkv"])
    errors = {}
    for preset in INT4, HQQ:
        with loaded(tmp_path, quantization=preset) as model:
            layer = gemlite_layers(model)[QKV]
            assert multiplies_right(layer)
            errors[preset] = (weight_of(layer).cpu() - weight)[:, 5::16].square().mean()
    assert errors[INT4] < 0.5 * errors[HQQ]


def test_a_model_that_cannot_be_run_is_searched_alone_and_says_so(tmp_path, warnings):
    ignored = shutil.ignore_patterns("tokenizer*")
    shutil.copytree(write(tmp_path / "whole", "qwen3"), tmp_path / "model", ignore=ignored)
    with loaded(tmp_path / "model", quantization=INT4) as model:
        assert len(gemlite_layers(model)) == len(warnings) == 4
    assert "searches layers of this model alone" in warnings[0]
    assert "Transformers cannot run it" in warnings[0]


def test_a_rank_takes_the_importance_of_its_own_inputs(tmp_path):
    with loaded(write(tmp_path, "qwen3"), quantization=HQQ):
        layer = RowParallelLinear(256, 8, disable_tp=True)
    vars(layer).update(tp_rank=1, input_size_per_partition=128)
    measured = Importance({"down.weight": torch.arange(256), "other.weight": torch.ones(128)}, {})
    assert calibrating._of_linear(layer, ["other", "down"], measured).tolist() == [*range(128, 256)]


def test_a_server_warns_of_two_bits(tmp_path):
    write(tmp_path, "qwen3")
    for preset, count in ("A16W2_INT2_HQQ", 1), (HQQ, 0):
        patched = mock.patch.object(startup.logger, "warning")
        with loaded(tmp_path, quantization=preset) as model, patched as warning:
            startup.start_gemlite(configure(tmp_path, quantization=preset), None, [model])
        assert str(warning.call_args_list).count("ruins most models") == count


QUANTIZERS = {
    "zeros": lambda weight, inputs: reference.dequantize(
        FORMATS["uint4.a16"], grids.quantize(weight, 64, inputs.square().sum(0))
    ),
    "alone": lambda weight, _: feedback.quantize_alone(weight, 32).values(),
    "feedback": lambda weight, inputs: feedback.quantize(
        weight.float(), feedback.Hessian(inputs, 32), weight.dtype
    ).values(),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_odd_weights_and_dead_inputs_give_a_sound_result(quantizer, dtype):
    torch.manual_seed(0)
    weight = torch.randn(8, 128) / 50
    weight[0], weight[1], weight[2], weight[3, 7] = 0, 0.25, -3, 200
    weight[4], weight[5] = weight[4].abs() + 1, weight[5] * 1e-7
    weight, usual = weight.to(dtype), torch.randn(200, 128)
    for inputs in usual, usual[:1], usual * 0, usual * (torch.arange(128) % 3 == 0), usual * 1e15:
        errors = QUANTIZERS[quantizer](weight, inputs) - weight
        assert (errors.norm(dim=1) <= 0.2 * weight.float().norm(dim=1) + 1e-5).all()


def test_feedback_uses_what_inputs_have_in_common():
    torch.manual_seed(0)
    weight = (torch.randn(64, 128) / 50).bfloat16()
    inputs, unseen = (torch.randn(4000, 16) @ torch.randn(16, 128) + torch.randn(4000, 128)).chunk(
        2
    )
    alone, fitted = (QUANTIZERS[name](weight, inputs) - weight for name in ("alone", "feedback"))
    assert (unseen @ fitted.T).square().mean() < 0.3 * (unseen @ alone.T).square().mean()


def test_an_input_that_dwarfs_the_others_is_hit_as_nearly_as_the_type_allows():
    torch.manual_seed(0)
    weight, inputs = (torch.randn(64, 128) / 50).bfloat16(), torch.ones(1, 128)
    inputs[0, 5] = 1000
    errors = (QUANTIZERS["zeros"](weight, inputs) - weight).abs().mean(0)
    assert errors[5] < 0.1 * errors.median()


def test_experts_spare_their_important_inputs():
    torch.manual_seed(0)
    weight, importance = (torch.randn(2, 64, 128) / 50).bfloat16(), torch.ones(128)
    importance[5::32] = 200
    errors = []
    for known in None, importance:
        packed = integer_zeros.quantize(weight, 4, 64, 0, known)
        errors.append((tiny_models.values_of(packed, 64) - weight)[..., 5::32].square().mean())
    assert errors[1] < 0.5 * errors[0]
