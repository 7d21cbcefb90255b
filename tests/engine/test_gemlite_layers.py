"""vLLM's own quantized layers with gemlite selected, and the selection itself."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import PlatformEnum, current_platform
from vllm.scalar_type import scalar_types

from checkpoints import TENSORS, Quantized, quantization_config
from vllm_gemlite.linear.mixed_precision import GemLiteLinearKernel

DEVICE = current_platform.device_type
FORMATS = [
    ("gptq", 128, True),
    ("gptq", -1, True),
    ("awq", 64, False),
    ("awq", -1, False),
    ("compressed-tensors", 32, True),
    ("compressed-tensors", 128, False),
    ("compressed-tensors", -1, True),
    ("compressed-tensors", -1, False),
]


def backend(name):
    return set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(linear_backend=name)))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with backend("gemlite"):
        store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("method", "group", "symmetric"), FORMATS)
def test_a_layer_equals_dequantize_then_multiply(one_rank, method, group, symmetric, dtype):
    torch.manual_seed(0)
    inputs, outputs = 384, 72
    weight = Quantized.random(outputs, inputs, group, dtype, symmetric)
    tensors = TENSORS[method](weight, group, symmetric) | {"bias": torch.randn(outputs).to(dtype)}
    config = get_quantization_config(method).from_config(
        quantization_config(method, group, symmetric)
    )
    config.modules_in_block_to_quantize = ["proj"]  # GPTQ reads these from the checkpoint.
    with torch.device(DEVICE):
        layer = ReplicatedLinear(
            inputs, outputs, params_dtype=dtype, quant_config=config, prefix="proj"
        )
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(tensors[name])
    layer.quant_method.process_weights_after_loading(layer)
    assert type(getattr(layer, "scheme", layer.quant_method).kernel) is GemLiteLinearKernel

    for shape in (1,), (2, 2), (5,), (63,), (65,):
        x = torch.randn(*shape, inputs).to(dtype)
        expected = x.float() @ weight.dequantize().T + tensors["bias"]
        actual = layer(x.to(DEVICE))[0].cpu()
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert (actual - expected).norm() / expected.norm() < 2 * torch.finfo(dtype).eps


def layer_config(inputs=4096, **changes):
    shape = (inputs, 4096)
    usual = {"weight_type": scalar_types.uint4b8, "act_type": torch.float16, "group_size": 128}
    return linear.MPLinearLayerConfig(shape, shape, **(usual | {"zero_points": False} | changes))


@pytest.fixture
def cuda():
    """The testbed's platform has its own list of kernels, so borrow CUDA's."""
    with mock.patch.object(type(current_platform), "_enum", PlatformEnum.CUDA):
        yield


def choose(name, config, capability=80):
    settings = mock.Mock(kernel_config=KernelConfig(linear_backend=name))
    with mock.patch("vllm.config.get_current_vllm_config_or_none", return_value=settings):
        return linear.choose_mp_linear_kernel(config, capability)


def test_on_cuda_the_flag_selects_gemlite_and_without_it_gemlite_comes_last(cuda):
    assert choose("gemlite", layer_config()) is GemLiteLinearKernel
    assert linear._POSSIBLE_KERNELS[PlatformEnum.CUDA][-1] is GemLiteLinearKernel
    with pytest.raises(ValueError, match="requires capability 80"):
        choose("gemlite", layer_config(), capability=75)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"group_size": 16}, "a power of two, at least 32"),
        ({"group_size": 96, "inputs": 384}, "a power of two, at least 32"),
        ({"inputs": 576}, "divides the 576 input features, not 128"),
        ({"group_size": -1, "inputs": 72}, "a multiple of 32 input features"),
        ({"weight_type": scalar_types.uint8b128}, "4-bit integer weights"),
        ({"weight_type": scalar_types.float4_e2m1f}, "4-bit integer weights"),
        ({"act_type": torch.float32}, "float16 or bfloat16 activations"),
    ],
)
def test_what_gemlite_would_get_wrong_is_refused_with_the_reason(cuda, changes, reason):
    with pytest.raises(ValueError, match=reason):
        choose("gemlite", layer_config(**changes))


def test_the_overlay_can_be_imported_first_and_leaves_gemlite_unloaded():
    code = "import sys, vllm_gemlite.linear.mixed_precision; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "vllm.model_executor.kernels.linear" in loaded.split()
    assert "_vendor.gemlite" not in loaded
