"""Choose the method that quantizes a mixture's experts as they load. The kernels are vLLM's."""

from collections.abc import Callable
from typing import cast

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.online import fp8, int8, mxfp4, mxfp8, nvfp4
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic
from vllm.model_executor.model_loader.utils import get_model_cls

from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.layers import direct_reads, state, weight_checks
from vllm_gemlite.layers.state import Declined
from vllm_gemlite.quantization import integer_experts
from vllm_gemlite.quantization.names import Setting

_VLLMS_METHODS: dict[str, tuple[type[OnlineMoEMethodBase], dict[str, object]]] = {
    "int8.int8": (int8.Int8OnlineMoEMethod, {}),
    "fp8.fp8": (fp8.Fp8PtpcOnlineMoEMethod, {}),
    "fp8_block.fp8_block": (fp8.Fp8PerBlockOnlineMoEMethod, {}),
    "mxfp8.mxfp8": (mxfp8.Mxfp8OnlineMoEMethod, {}),
    "mxfp4.a16": (mxfp4.Mxfp4OnlineMoEMethod, {"activation_quant_key": None}),
    "mxfp4.fp8": (mxfp4.Mxfp4OnlineMoEMethod, {"activation_quant_key": kMxfp8Dynamic}),
    "mxfp4.mxfp4": (mxfp4.Mxfp4OnlineMoEMethod, {}),
    "nvfp4.nvfp4": (nvfp4.Nvfp4OnlineMoEMethod, {}),
}


def load_time_method(layer: RoutedExperts, asked: Setting) -> FusedMoEMethodBase:
    """Raises `Declined` if vLLM has no such method, or no kernel for it on this GPU."""
    _check_replaceable(layer, asked)
    moe = layer.moe_config
    setting = integer_experts.setting_for(moe, asked) or asked
    try:
        if setting.format in _VLLMS_METHODS:
            method = _vllms_method(layer, setting.format)
        elif setting.format.startswith("uint"):
            method = integer_experts.LoadTimeIntegerExpertsMethod(moe, setting)
        else:
            raise Declined(f"vLLM has no method for experts in {setting.format}")
    except (ValueError, NotImplementedError) as refusal:
        cause = str(refusal).rstrip(".")
        raise Declined(f"vLLM has no kernel here for {setting.format} experts ({cause})") from None
    if moe.moe_parallel_config.enable_eplb and not method.supports_eplb:
        raise Declined(f"vLLM cannot move {setting.format} experts between ranks on this GPU")
    record(layer, setting, method)
    return method


def _check_replaceable(layer: RoutedExperts, asked: Setting) -> None:
    """Raise `Declined` if the model runs its experts in a way of its own."""
    model_class = get_model_cls(get_current_vllm_config().model_config)
    chooses_method = type(layer)._get_quant_method is not RoutedExperts._get_quant_method
    if chooses_method or direct_reads.reads_experts(model_class, asked.format):
        raise Declined("the model has kernels of its own for its experts")


def record(layer: RoutedExperts, setting: Setting, method: FusedMoEMethodBase) -> None:
    """Keep the format and the kernel for the start-up line."""
    own, kernel = state.find(layer), _kernel(method)
    if own and kernel:
        own.experts = setting.format, kernel.__name__


def _vllms_method(layer: RoutedExperts, format: str) -> FusedMoEMethodBase:
    """vLLM's method, which would quantize zeros in place of a missing tensor, with our check."""
    base, options = _VLLMS_METHODS[format]
    moe, group = layer.moe_config, FORMATS[format].microscaled_group
    if base is nvfp4.Nvfp4OnlineMoEMethod and moe.has_bias:
        raise ValueError("it takes no biases")
    if group and (moe.hidden_dim % group or moe.intermediate_size_per_partition % group):
        raise ValueError(f"it needs widths that {group} divides")

    def process(method: OnlineMoEMethodBase, layer: torch.nn.Module) -> None:
        assert isinstance(layer, RoutedExperts)
        weight_checks.check_experts(layer)
        base.process_weights_after_loading(method, layer)

    # Models tell methods apart by their names.
    checked = type(base.__name__, (base,), {"process_weights_after_loading": process})
    method = cast(Callable[..., FusedMoEMethodBase], checked)(moe=moe, **options)
    if _kernel(method) is None:
        raise ValueError("it has none for this kind of device")
    return method


def _kernel(method: FusedMoEMethodBase) -> type | None:
    return cast(type | None, vars(method)["experts_cls"])
