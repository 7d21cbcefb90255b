"""vLLM's real configuration and model loader, in this process and with no engine."""

import contextlib
import gc
import tempfile

import torch
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from layers import without_warm_up
from low_bit import DEVICE, reference
from vllm_gemlite.layers.decisions import kernel_of

gc.freeze()  # vLLM collects garbage as it loads, which takes seconds with all its modules to visit.

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def configure(folder, **options):
    options = {"skip_tokenizer_init": True, "max_model_len": 128} | options
    return EngineArgs(str(folder), **options).create_engine_config()


def join_one_rank():
    """Which groups there are depends on the model."""
    distributed.destroy_model_parallel()
    if not torch.distributed.is_initialized():
        distributed.init_distributed_environment(
            1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo"
        )
    distributed.ensure_model_parallel_initialized(1, 1)


@contextlib.contextmanager
def loaded(folder, **options):
    config = configure(folder, **options)
    with set_current_vllm_config(config), without_warm_up():
        join_one_rank()
        yield get_model(vllm_config=config)


def gemlite_layers(model):
    return {name: layer for name, layer in model.named_modules() if kernel_of(layer)}


def fused(weights, name):
    """vLLM's matrix of that name, from the checkpoint's."""
    parent, _, leaf = name.rpartition(".")
    return torch.cat([weights[f"{parent}.{part}"] for part in FUSED.get(leaf, [leaf])])


def weight_of(layer):
    kernel = kernel_of(layer)
    return reference.dequantize(kernel.format, kernel.operands(layer))


def multiplies_right(layer, rows=5, **card):
    x = torch.randn(rows, layer.input_size).to(layer.params_dtype)
    actual = layer.quant_method.apply(layer, x.to(DEVICE))
    kind = kernel_of(layer).format.activations
    return reference.error(actual, x, weight_of(layer), kind, **card) < reference.TOLERANCE
