"""vLLM's choice of kernel as on CUDA, with gemlite asked for and not."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import resolve_quant_method
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.platforms import PlatformEnum

import layers
from schemes import SCHEMES, awq, compressed_integers, gptq
from vllm_gemlite.backend import summary
from vllm_gemlite.layers import decisions
from vllm_gemlite.linear.selection import GemLiteLinearKernel
from vllm_gemlite.methods.gptq import GemLiteGPTQConfig


def outcome(scheme, build=layers.down, **options):
    """The format that gemlite runs the layer in or else the other kernel, and the start-up line."""
    with layers.worker(**options):
        layer = build(layers.quantization(scheme.config))
        line = summary.line([layer])
        return layers.taken_as(layer) or layers.kernel_of(layer), line


@pytest.fixture(autouse=True)
def cuda_ops(monkeypatch):
    """What the stock kernels ask of their compiled library, which needs a GPU to load."""
    if not torch.cuda.is_available():
        for question in "fp8", "block_fp8", "fp4":
            name = f"cutlass_scaled_mm_supports_{question}"
            monkeypatch.setattr(torch.ops._C, name, lambda _capability: False, raising=False)
        monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MacheteLinearKernel")


@pytest.mark.parametrize("name", SCHEMES)
def test_without_the_flag_stocks_choice_stands(name):
    """Stock is this wheel without its one extra entry, and without the decorator."""
    scheme, options = SCHEMES[name], {"linear_backend": "auto", "capability": 80}
    if GemLiteGPTQConfig.override_quantization_method(scheme.config, None):
        with (
            layers.worker(**options),
            pytest.raises(ValueError, match=r"Unsupported quantization config|group_size = 16"),
        ):
            layers.down(layers.CONFIGS["gptq"].from_config(scheme.config))
        assert outcome(scheme, **options)[0] == scheme.format
        return
    ours = outcome(scheme, **options)[0]
    kernels = [
        each
        for each in linear._POSSIBLE_KERNELS[PlatformEnum.CUDA]
        if each is not GemLiteLinearKernel
    ]
    with (
        mock.patch.dict(linear._POSSIBLE_KERNELS, {PlatformEnum.CUDA: kernels}),
        mock.patch(
            "vllm.model_executor.layers.linear.resolve_quant_method",
            resolve_quant_method.__wrapped__,
        ),
    ):
        assert ours == outcome(scheme, **options)[0]
    assert "gemlite" not in ours.lower()
    assert ours != scheme.format


def test_an_awq_layer_that_marlin_cannot_take_reaches_gemlite():
    assert outcome(awq(16), linear_backend="auto")[0] == "AutoAWQLinearMethod"
    assert outcome(awq(16))[0] == "uint4.a16"


def test_gemlite_can_be_asked_for_one_kind_of_layer():
    options = {"linear_backend": "auto", "linear_backend_per_quant": {"int8_w8a8": "gemlite"}}
    assert outcome(SCHEMES["ct-int8-channel"], **options)[0] == "int8.int8"
    assert outcome(SCHEMES["awq"], capability=80, **options)[0] == "MarlinLinearKernel"


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("awq", {"capability": 75}, "compute capability 8.0 for uint4.a16, and the .* has 7.5"),
        ("ct-4", {"capability": 75}, "compute capability 8.0"),
        ("fp8", {"capability": 86}, "compute capability 8.9 for fp8.fp8"),
        ("ct-nvfp4-a16", {"capability": 80}, "compute capability 8.9 for nvfp4.a16"),
        ("ct-mxfp4-a16", {"capability": 80}, "compute capability 8.9 for mxfp4.a16 in float16"),
        ("awq", {"capability": 80, "gemlite_formats": ["A16W8_FP8"]}, "not among the formats"),
    ],
)
def test_a_declined_layer_falls_back_and_the_line_says_why(name, options, reason):
    kernel, line = outcome(SCHEMES[name], **options)
    assert "Marlin" in kernel
    assert line.startswith(f"gemlite took 0 of 1 layers. Left to vLLM: {layers.DOWN}: ")
    assert re.search(reason, line)


def test_fp8_blocks_that_fusing_would_misalign_fall_back():
    build = lambda config: layers.qkv(config, head=32)  # noqa: E731
    kernel, line = outcome(SCHEMES["fp8-block"], build, capability=89)
    assert "Marlin" in kernel
    assert "cannot fuse FP8 blocks of matrices [128, 64, 64] high" in line


@pytest.mark.parametrize(
    ("name", "enabled", "format"),
    [
        ("awq", "A16W4_INT", "uint4.a16"),
        ("ct-8-row", "A16W8_INT8", "uint8.a16"),
        ("ct-8-asym", "A16W8_INT8", None),
        ("ct-8-asym", "A16W8_HQQ_INT", "uint8.a16"),
        ("ct-fp8-channel", "A8W8_FP8_DYNAMIC A16W8_FP8", "fp8.fp8"),
        ("ct-fp8-channel", "A16W8_FP8", "fp8.a16"),
        ("fp8-block", "A16W8_FP8", None),
        ("fp8-static", "A8W8_FP8_DYNAMIC A16W8_FP8", None),
        ("ct-mxfp4", "A4W4_MXFP_DYNAMIC A16W4_MXFP", "mxfp4.mxfp4"),
        ("ct-mxfp4", "A16W4_MXFP", "mxfp4.a16"),
        ("ct-nvfp4-a16", "A16W4_MXFP", "nvfp4.a16"),
        ("ct-nvfp4", "A4W4_NVFP_DYNAMIC", "nvfp4.nvfp4"),
    ],
)
def test_the_plugins_names_choose_formats_as_they_do_there(name, enabled, format):
    taken, line = outcome(SCHEMES[name], capability=89, gemlite_formats=enabled.split())
    assert taken == format if format else "took 0 of 1" in line


@pytest.mark.parametrize(
    ("scheme", "options", "reason"),
    [
        (gptq(3, 128, True), {}, "weights of 1, 2, 4 or 8 bits, not 3"),
        (gptq(2, 96, True), {}, "a group size that divides the 512 input features, not 96"),
        (gptq(4, 128, False), {"ranks": 8}, "divides the 64 input features, not 128"),
        (gptq(4, 128, False), {"capability": 75}, "compute capability 8.0"),
        (gptq(4, 128, False), {"dtype": torch.float32}, "float16 or bfloat16 activations"),
    ],
)
def test_a_layer_that_nothing_can_run_is_named_with_the_cause(scheme, options, reason):
    with pytest.raises(ValueError, match=f"Cannot load {layers.DOWN}: gemlite needs .*{reason}"):
        outcome(scheme, **options)


def test_vllms_own_refusal_gains_the_layers_name_and_lists_gemlites_reason(monkeypatch):
    with pytest.raises(ValueError, match=f"Cannot load {layers.DOWN}: .*512.*group_size=96"):
        outcome(compressed_integers(4, 96, True))
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MacheteLinearKernel,HummingLinearKernel")
    with pytest.raises(ValueError, match=f"(?s)Cannot load {layers.DOWN}: .*8 bits, not uint3b4"):
        outcome(compressed_integers(3, 128, True))


def test_a_preset_names_the_layer_on_too_old_a_card_and_leaves_an_odd_shape_in_16_bits():
    with (
        layers.worker(capability=86),
        pytest.raises(ValueError, match=f"{layers.DOWN}: gemlite needs compute capability 8.9"),
    ):
        layers.down(layers.CONFIGS["a8w8_fp8_dynamic"]())
    with layers.worker():
        layer = layers.down(layers.CONFIGS["a16w4_int4_hqq"](), inputs=96)
        assert layers.kernel_of(layer) == "UnquantizedLinearMethod"
        assert decisions.find(layer).reason.endswith(
            "96 input features, not 64, so left in 16 bits"
        )


def test_a_layer_that_vllm_quantizes_anew_gets_the_kernel_for_its_new_format():
    config = layers.quantization(SCHEMES["ct-fp8-channel"].config)
    wanted = QuantizationConfigArgs(linear="fp8_per_tensor")
    config.online_quantization_config = OnlineQuantizationConfig(wanted)
    with layers.worker(capability=89):
        assert layers.taken_as(layers.down(config)) == "fp8.fp8"


def test_experts_are_refused_where_only_gemlite_reads_the_format():
    config = layers.quantization(gptq(2, 64, True).config)
    with layers.worker(), pytest.raises(ValueError, match=r"mlp\.experts: gemlite has no kernels"):
        resolve_quant_method(config, mock.Mock(RoutedExperts), "model.layers.0.mlp.experts")


def test_batch_invariance_rules_gemlite_out(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert "VLLM_BATCH_INVARIANT is set" in outcome(gptq(4, 128, True))[1]


def test_the_overlay_can_be_imported_first_and_leaves_gemlite_unloaded():
    modules = "linear.mixed_precision", "methods.presets", "backend.startup"
    code = f"import sys, {', '.join(f'vllm_gemlite.{m}' for m in modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "vllm.model_executor.kernels.linear" in loaded.split()
    assert "_vendor.gemlite" not in loaded
    assert "int4.kernel" not in loaded
