"""Whole checkpoints through vLLM's real loader: presets, options, and damage."""

import pickle
import re
import weakref
from typing import get_args

import pytest
import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import quantization
from vllm.model_executor.model_loader import get_model_loader

from checkpoints import projections, write_llama
from loading import configure, fused, gemlite_layers, loaded, multiplies_right, weight_of
from low_bit import require
from matrix import long
from real_checkpoints import copy_with, folder_of
from vllm_gemlite.backend import registry, summary
from vllm_gemlite.formats import grids, quantizers
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.methods import load_time, names

DOWN = "model.layers.0.mlp.down_proj"
KEYS = "model.layers.0.self_attn.k_proj"
AWQ = "autoawq-w4"
# What each format loses of normally distributed weights. Much less would mean it was not applied.
LOSS = {"uint2": 0.38, "uint4": 0.088, "int8": 0.007, "fp8": 0.026, "fp8_block": 0.026}
LOSS |= {"mxfp8": 0.026, "mxfp4": 0.115, "nvfp4": 0.095}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "model"
    model = write_llama(folder, None, torch.bfloat16)
    return folder, {name: module.weight for name, module in projections(model).items()}


@pytest.mark.parametrize("dtype", [long("float16"), "bfloat16"])
@pytest.mark.parametrize("preset", names.PRESETS)
def test_a_preset_quantizes_each_layer_and_never_holds_two_in_16_bits(
    plain, preset, dtype, monkeypatch
):
    folder, weights = plain
    format = names.PRESETS[preset].setting.format
    require(format)
    quantizer = grids if preset == names.INT4 else quantizers
    quantize, create = quantizer.quantize, load_time.GemLiteLoadTimeLinearMethod.create_weights
    storages, built = [], []

    def noted(method, layer, *args, **kwargs):
        built.append(layer)
        return create(method, layer, *args, **kwargs)

    def watched(weight, *args):
        assert not any(storage() for storage in storages), "An earlier layer is still in 16 bits."
        held = [layer.get_parameter("weight") for layer in built]
        others = [other for other in held if other.dtype == weight.dtype]
        assert sum(not each.is_meta for each in others) == 1
        storages.append(weakref.ref(weight.untyped_storage()))
        return quantize(weight, *args)

    monkeypatch.setattr(quantizer, "quantize", watched)
    monkeypatch.setattr(load_time.GemLiteLoadTimeLinearMethod, "create_weights", noted)
    with loaded(folder, quantization=preset.upper(), dtype=dtype) as model:
        assert summary.line(list(model.modules())) == (
            f"gemlite took 8 of 8 layers (8 {format}). "
            f"Kernels: 8 {'int4' if format == 'uint4.a16' else 'gemlite'}."
        )
        assert len(storages) == 8
        for name, layer in gemlite_layers(model).items():
            original = fused(weights, name)
            loss = (weight_of(layer) - original).norm() / original.norm()
            assert loss == pytest.approx(LOSS[format.partition(".")[0]], rel=0.15)
        assert multiplies_right(gemlite_layers(model)[DOWN])


def test_modules_can_be_skipped_by_pattern(plain):
    skip = {"ignore": ["*.down_proj", r"re:.*\.0\.self_attn\.[qkv]_proj"]}
    with loaded(plain[0], quantization="A16W8_INT8", quantization_config=skip) as model:
        assert summary.line(list(model.modules())).startswith("gemlite took 5 of 8 layers")
        assert torch.equal(model.get_submodule(DOWN).weight.cpu().float(), plain[1][DOWN])


def test_a_preset_survives_the_way_to_a_worker_and_takes_no_name_of_upstreams(plain):
    config = configure(plain[0], quantization="nvfp4_dynamic").quant_config
    assert pickle.loads(pickle.dumps(config)).get_name() == "nvfp4_dynamic"
    assert not set(registry.GEMLITE_METHODS) & set(get_args(quantization.QuantizationMethods))


@pytest.mark.parametrize(
    "options", [{"quantization": "A16W4_INT4_HQQ"}, {}], ids=["preset", "gptq"]
)
def test_dummy_weights_are_not_taken_for_damage(plain, options):
    folder = plain[0] if options else folder_of("gptqmodel-w2-asym")
    with loaded(folder, load_format="dummy", **options) as model:
        assert len(gemlite_layers(model)) == (8 if options else 4)


def test_the_plugins_variables_become_settings_and_change_the_compile_cache_key(plain, monkeypatch):
    from vllm import envs

    def settings(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"VLLM_GEMLITE_{name}", value)
            config = configure(plain[0])
            kernels = config.kernel_config
            chosen = (
                kernels.linear_backend,
                kernels.gemlite_formats,
                config.model_config.quantization,
            )
            return chosen, repr([kernels.compile_factors(), envs.compile_factors()])

    results = [
        settings(ENABLE_LIST="A16W8_FP8"),
        settings(ENABLE="0"),
        settings(ENABLE="1", ENABLE_LIST="A16W4_INT, A16W8_FP8"),
        settings(ONTHEFLY_QUANT="MXFP4_DYNAMIC"),
        settings(ONTHEFLY_QUANT="MXFP4_DYNAMIC", SKIP_MODULES="mlp"),
    ]
    assert [chosen for chosen, _ in results] == [
        *[("auto", None, None)] * 2,
        ("gemlite", ["A16W4_INT", "A16W8_FP8"], None),
        *[("auto", None, "mxfp4_dynamic")] * 2,
    ]
    assert len({key for _, key in results}) == len(results)
    with pytest.raises(ValueError, match=r"VLLM_GEMLITE_ENABLE_LIST has A16W3\. It takes A16W2"):
        settings(ENABLE="1", ENABLE_LIST="A16W3")
    with pytest.raises(ValueError, match=r"ONTHEFLY_QUANT is 'int3'\. It takes one of A16W4"):
        settings(ONTHEFLY_QUANT="int3")


def test_the_preset_variable_leaves_a_quantized_checkpoint_as_it_is(monkeypatch):
    monkeypatch.setenv("VLLM_GEMLITE_ONTHEFLY_QUANT", "A16W8_INT8")
    assert configure(folder_of("gptqmodel-w4-lm-head")).model_config.quantization == "auto_gptq"


def test_the_autotune_option_is_checked_and_leaves_the_compile_cache_key_alone(plain):
    default, most = configure(plain[0]), configure(plain[0], gemlite_autotune="max")
    assert [each.kernel_config.gemlite_autotune for each in (default, most)] == ["fast", "max"]
    assert default.kernel_config.compile_factors() == most.kernel_config.compile_factors()
    with pytest.raises(ValueError, match="off, fast or max, not 'slow'"):
        configure(plain[0], gemlite_autotune="slow")


def test_the_choice_of_kernels_is_checked_and_is_in_the_compile_cache_key_but_pdl_is_not(plain):
    def key(**options):
        return configure(plain[0], **options).kernel_config.compile_factors()

    assert not configure(plain[0]).kernel_config.gemlite_pdl
    assert configure(plain[0], gemlite_pdl=True).kernel_config.gemlite_pdl
    assert key() == key(gemlite_pdl=True) != key(gemlite_kernels="gemlite")
    with pytest.raises(ValueError, match="auto or gemlite, not 'marlin'"):
        configure(plain[0], gemlite_kernels="marlin")


def without(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name].clone())})


def poisoned(value):
    def poison(tensor):
        bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        bits[(0,) * tensor.dim()] = value
        return tensor

    return poison


NAN = poisoned(torch.nan)
DAMAGE = {
    "no scales": (AWQ, without(f"{DOWN}.scales"), "down_proj: the checkpoint has no scales"),
    "no zeros": (
        "auto-round-w2-asym",
        without(f"{DOWN}.qzeros"),
        "down_proj: the checkpoint has no qzeros",
    ),
    "no microscales": (
        "auto-round-mxfp8",
        without(f"{DOWN}.weight_scale"),
        "down_proj: the checkpoint has no weight_scale",
    ),
    "no layer": (
        "llmcompressor-w4a16",
        without(f"{DOWN}.weight_packed", f"{DOWN}.weight_scale", f"{DOWN}.weight_shape"),
        "down_proj: the checkpoint has no weight_packed, weight_scale",
    ),
    "no shard": (AWQ, without(f"{KEYS}.qweight"), "qkv_proj: the checkpoint has no qweight.k"),
    "NaN scale": (AWQ, changed(f"{KEYS}.scales", NAN), "qkv_proj: NaN or infinity in its scales"),
    "too few groups": (
        AWQ,
        changed(f"{KEYS}.scales", lambda scales: scales[1:]),
        "qkv_proj: the checkpoint's scales is torch.float16 [1, 64], which does not fit",
    ),
    "too many groups": (
        AWQ,
        changed(f"{DOWN}.scales", lambda scales: scales.repeat(2, 1)),
        "down_proj: the checkpoint's scales is torch.float16 [8, 128], which does not fit",
    ),
    "floats for bits": (
        AWQ,
        changed(f"{DOWN}.qweight", torch.Tensor.float),
        "down_proj: the checkpoint's qweight is torch.float32 [256, 16], where its config implies",
    ),
    "NaN in FP8": (
        "llmcompressor-fp8-lm-head",
        changed(f"{DOWN}.weight", poisoned(0x7F)),
        "down_proj: NaN or infinity in its weight",
    ),
    "NaN microscale": (
        "llmcompressor-mxfp8",
        changed(f"{DOWN}.weight_scale", poisoned(0xFF)),
        "down_proj: NaN or infinity in its scales",
    ),
    "16-bit: no layer": (
        None,
        without(f"{DOWN}.weight"),
        "down_proj: the checkpoint has no weight",
    ),
    "16-bit: no shard": (
        None,
        without(f"{KEYS}.weight"),
        "qkv_proj: the checkpoint has no weight.k",
    ),
    "16-bit: NaN": (
        None,
        changed(f"{DOWN}.weight", NAN),
        "down_proj: NaN or infinity in its weight",
    ),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_checkpoint_is_refused_with_the_layer_and_the_cause(tmp_path, case):
    name, damage, message = DAMAGE[case]
    if name is None:
        write_llama(tmp_path / "model", None, torch.float16, damage)
    else:
        require("fp8.fp8" if "fp8" in name else "uint4.a16")
        copy_with(name, tmp_path / "model", damage)
    options = {"linear_backend": "gemlite"} if name else {"quantization": "A16W8_INT8"}
    with (
        pytest.raises(
            ValueError, match=rf"Cannot load model\.layers\.0\.\w+\.{re.escape(message)}"
        ),
        loaded(tmp_path / "model", **options),
    ):
        pass


def test_vllms_own_switch_turns_the_check_for_missing_tensors_off(tmp_path):
    copy_with(AWQ, tmp_path / "model", without(f"{KEYS}.qweight"))
    unchecked = {"model_loader_extra_config": {"enable_weights_track": False}}
    with loaded(tmp_path / "model", linear_backend="gemlite", **unchecked) as model:
        assert len(gemlite_layers(model)) == 4


@pytest.mark.parametrize(
    "name",
    [
        *("gptqmodel-w4-lm-head", "llmcompressor-mxfp4", None),
        *map(long, [AWQ, "auto-round-w2-mixed-lm-head", "llmcompressor-int8"]),
        long("llmcompressor-w4a16-asym-lm-head"),
    ],
)
def test_reloading_weights_fills_the_tensors_that_graphs_have_captured(plain, name):
    """As after a deep sleep, or in reinforcement learning."""
    options = {"linear_backend": "gemlite", "quantization": None if name else "A16W4_INT4_HQQ"}
    with loaded(folder_of(name) if name else plain[0], dtype="bfloat16", **options) as model:
        *_, layer = gemlite_layers(model).values()
        expected, captured = weight_of(layer), tensors_that_the_op_takes(layer)
        before = [each.clone() for each in captured]
        for parameter in layer.parameters():
            parameter.data.zero_()
        config = get_current_vllm_config()
        get_model_loader(config.load_config).reload_model(config, config.model_config, model)
        assert torch.equal(weight_of(layer), expected)
        assert all(map(torch.equal, captured, before))
        assert addresses(tensors_that_the_op_takes(layer)) == addresses(captured)


def tensors_that_the_op_takes(layer):
    operands = kernel_of(layer).int4_weights(layer) or kernel_of(layer).operands(layer)
    return [each.data for each in operands if isinstance(each, torch.Tensor)]


def addresses(tensors):
    return [each.data_ptr() for each in tensors]
