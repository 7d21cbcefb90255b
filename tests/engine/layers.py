"""vLLM's real linear layers, built and loaded as a model does it, but with no engine."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

from low_bit import DEVICE
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import tuning
from vllm_gemlite.gemm.int4 import self_check
from vllm_gemlite.layers import decisions
from vllm_gemlite.linear import inspection
from vllm_gemlite.methods.gptq import GemLiteGPTQConfig

# Finding these imports much that would fail while we pretend to be CUDA.
CONFIGS = {name: get_quantization_config(name) for name in QUANTIZATION_METHODS}
QKV = "model.layers.0.self_attn.qkv_proj"
DOWN = "model.layers.0.mlp.down_proj"


@contextlib.contextmanager
def worker(dtype=torch.float16, rank=0, ranks=1, capability=None, **kernel_config):
    """Select kernels as on CUDA. The testbed's platform has other lists and other branches."""
    config = VllmConfig(kernel_config=KernelConfig(**{"linear_backend": "gemlite"} | kernel_config))
    config.model_config = SimpleNamespace(
        dtype=dtype, quantization_config=None, hf_text_config=SimpleNamespace(model_type="llama")
    )
    gpu = device.current()
    gpu = device.Gpu(gpu.name, capability or gpu.capability, gpu.sm_count, gpu.l2_bytes)
    reported = DeviceCapability(*divmod(gpu.capability, 10))
    platform = type(current_platform)
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(dtype),
        mock.patch.object(platform, "_enum", PlatformEnum.CUDA),
        mock.patch.object(platform, "get_device_capability", return_value=reported),
        mock.patch.object(device, "current", return_value=gpu),
        mock.patch(
            "vllm.distributed.parallel_state._TP", mock.Mock(rank_in_group=rank, world_size=ranks)
        ),
        without_warm_up(),
        contextlib.ExitStack() as stack,
    ):
        if DEVICE == "cpu":
            cutlass = "vllm.model_executor.layers.quantization.fp8.cutlass_fp8_supported"
            stack.enter_context(mock.patch(cutlass, return_value=gpu.capability >= 89))
        yield config


@contextlib.contextmanager
def without_warm_up():
    """The interpreter has nothing to compile, and a warm-up takes it seconds for each layer."""
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.object(tuning._Trial, "try_launch", return_value=True))
            stack.enter_context(mock.patch.object(self_check.Sample, "check"))
        yield


def quantization(stated):
    """The config object that vLLM makes of a checkpoint's `quantization_config`."""
    name = GemLiteGPTQConfig.override_quantization_method(stated, None) or stated["quant_method"]
    return CONFIGS[name].from_config(copy.deepcopy(stated))


def qkv(config, inputs=256, head=32, bias=True):
    """Four query heads, and two each of keys and values."""
    with torch.device(DEVICE):
        return QKVParallelLinear(inputs, head, 4, 2, bias, quant_config=config, prefix=QKV)


def down(config, inputs=512, outputs=128):
    with torch.device(DEVICE):
        return RowParallelLinear(
            inputs, outputs, False, reduce_results=False, quant_config=config, prefix=DOWN
        )


def load(layer, tensors, *shard):
    for name, tensor in tensors.items():
        if name != "g_idx":
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *shard)


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def taken_as(layer):
    kernel = decisions.kernel_of(layer)
    return kernel and kernel.format.name


def runs_int4(layer):
    return decisions.kernel_of(layer).int4_weights(layer) is not None


def kernel_of(layer):
    return type(inspection.chosen_kernel(layer)).__name__
