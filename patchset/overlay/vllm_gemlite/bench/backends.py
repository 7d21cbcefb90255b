"""vLLM's own linear layer as a contender, with the kernel that a server's flags would give it."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm import distributed
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_gemlite.bench.race import Contender, Layer, Matrix
from vllm_gemlite.bench.report import GEMLITES_KERNELS, OURS
from vllm_gemlite.bench.shapes import Scheme
from vllm_gemlite.formats import packing
from vllm_gemlite.linear import inspection
from vllm_gemlite.linear.base import tensor


def contenders() -> dict[str, Contender]:
    """Each is named by what follows `--linear-backend`."""
    kernels = {
        OURS: KernelConfig(linear_backend="gemlite"),
        "marlin": KernelConfig(linear_backend="marlin"),
        "machete": KernelConfig(linear_backend="machete"),
        "humming": KernelConfig(linear_backend="humming"),
        GEMLITES_KERNELS: KernelConfig(linear_backend="gemlite", gemlite_kernels="gemlite"),
    }
    configs = {name: VllmConfig(kernel_config=each) for name, each in kernels.items()}
    return {name: functools.partial(_build, config) for name, config in configs.items()}


@contextmanager
def one_worker(where: torch.device) -> Iterator[None]:
    """What vLLM's layers expect of a worker. With no workspace, Marlin has an extra launch."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    init_workspace_manager(where)
    if distributed.model_parallel_is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with set_current_vllm_config(VllmConfig()):
                distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _build(config: VllmConfig, matrix: Matrix) -> Layer:
    """The layer is from compressed-tensors, whose scheme lets every backend choose its kernel."""
    scheme, (n, k) = matrix.scheme, matrix.codes.shape
    with set_current_vllm_config(config):
        with matrix.codes.device:
            layer = ReplicatedLinear(
                k,
                n,
                bias=False,
                params_dtype=scheme.dtype,
                quant_config=_quantization(scheme),
                prefix="layer",
            )
        # vLLM falls back on another kernel where the backend's declines.
        chosen = type(inspection.chosen_kernel(layer)).__name__
        if config.kernel_config.linear_backend not in chosen.lower():
            raise RuntimeError(f"it declines the layer, and vLLM chose {chosen}")
        tensor(layer, "weight_packed").data.copy_(packing.pack(matrix.codes, scheme.bits))
        tensor(layer, "weight_scale").data.copy_(matrix.scales)
        tensor(layer, "weight_shape").data.copy_(torch.tensor([n, k]))
        if not scheme.symmetric:
            words = packing.pack(matrix.zeros.T, scheme.bits).T
            tensor(layer, "weight_zero_point").data.copy_(words)
        layer.quant_method.process_weights_after_loading(layer)
    return functools.partial(layer.quant_method.apply, layer)


def _quantization(scheme: Scheme) -> CompressedTensorsConfig:
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
    if scheme.group == -1:
        weights |= {"strategy": "channel"}
    else:
        weights |= {"strategy": "group", "group_size": scheme.group}
    rules = {"all": {"targets": ["Linear"], "weights": weights}}
    stated = {"format": "pack-quantized", "config_groups": rules, "ignore": []}
    return CompressedTensorsConfig.from_config(stated)
