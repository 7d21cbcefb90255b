"""Give a layer of a quantized checkpoint the kernel that it would have had without gemlite."""

import copy

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import resolve_quant_method

from vllm_gemlite.layers import shape
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear import inspection
from vllm_gemlite.quantization import names


def choose_again(layer: Layer, config: VllmConfig) -> None:
    """Replace the layer's method. It keeps its parameters, which the model may have marked."""
    stated = config.quant_config
    if stated is None or isinstance(stated, names.NeedsGemLite):
        raise ValueError("only gemlite can run it. Quantize the model again.")
    twin = copy.copy(layer)
    twin._parameters, twin._buffers = {}, {}
    with set_current_vllm_config(_without_gemlite(config)):
        method = resolve_quant_method(stated, twin, layer.prefix)
        assert method is not None
        twin.quant_method = method
        k, _ = shape.k_and_n(layer)
        sizes = k, shape.widths(layer), layer.input_size, layer.output_size
        method.create_weights(twin, *sizes, layer.params_dtype, weight_loader=layer.weight_loader)
    scheme = inspection.scheme_of(twin)
    vars(layer).update({name: each for name, each in vars(twin).items() if each is scheme})
    layer.quant_method = method


def _without_gemlite(config: VllmConfig) -> VllmConfig:
    config = copy.copy(config)
    config.kernel_config = kernels = copy.copy(config.kernel_config)
    if kernels.linear_backend == "gemlite":
        kernels.linear_backend = "auto"
    overrides = kernels.linear_backend_per_quant or {}
    kernels.linear_backend_per_quant = {k: v for k, v in overrides.items() if v != "gemlite"}
    return config
