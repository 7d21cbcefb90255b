"""Choose the format and the method for a mixture's experts. The kernels are vLLM's."""

from collections.abc import Callable

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.model_loader.utils import get_model_cls

from vllm_gemlite.layers import decisions, direct_reads
from vllm_gemlite.layers.decisions import Declined, QuantizedExperts
from vllm_gemlite.methods import expert_kernels, integer_experts, online_experts
from vllm_gemlite.methods.names import Setting

logger = init_logger(f"vllm.{__name__}")

_UINT4, _UINT8, _ANY_WIDTH = "uint4.a16", "uint8.a16", "int8.a16"
FORMATS = {
    "uint2.a16": (_UINT4, _ANY_WIDTH),
    "uint4.a16": (_UINT4, _ANY_WIDTH),
    "int8.a16": (_UINT8, _ANY_WIDTH),
    "fp8.a16": (_UINT8, _ANY_WIDTH),
    "int8.int8": ("int8.int8", _UINT8),
    "fp8.fp8": ("fp8.fp8", _UINT8),
    "fp8_block.fp8_block": ("fp8_block.fp8_block", _UINT8),
    "mxfp8.mxfp8": (_UINT8, _ANY_WIDTH),
    "mxfp4.a16": ("mxfp4.a16", _UINT4, _ANY_WIDTH),
    "mxfp4.fp8": ("mxfp4.a16", _UINT4, _ANY_WIDTH),
    "mxfp4.mxfp4": ("mxfp4.a16", _UINT4, _ANY_WIDTH),
    "nvfp4.a16": (_UINT4, _ANY_WIDTH),
    "nvfp4.nvfp4": (_UINT4, _ANY_WIDTH),
}
"""For a preset's format: those for its experts. They get the first that a known kernel serves."""


def load_time_method(layer: RoutedExperts, asked: Setting) -> FusedMoEMethodBase:
    """Raises `Declined` if no format will do, having warned: 16 bits may not fit in memory."""
    causes: list[str] = []
    for format in FORMATS[asked.format]:
        try:
            _check_replaceable(layer, format)
            if format not in (_UINT4, _UINT8):
                return _select(layer, Setting(format, -1), online_experts.make, causes)
            setting = integer_experts.setting_for(layer.moe_config, format, asked)
            return _select(layer, setting, integer_experts.LoadTimeIntegerExpertsMethod, causes)
        except Declined as cause:
            causes.append(str(cause))
    logger.warning_once("The experts will load in 16 bits, and need that memory: %s.", causes[0])
    raise Declined(causes[0])


def stored_method(layer: RoutedExperts, stored: Setting) -> FusedMoEMethodBase:
    """For experts that `quantize` wrote as integers. Raises `Declined`."""
    return _select(layer, stored, integer_experts.IntegerExpertsMethod, [])


def _check_replaceable(layer: RoutedExperts, format: str) -> None:
    model_class = get_model_cls(get_current_vllm_config().model_config)
    chooses_method = type(layer)._get_quant_method is not RoutedExperts._get_quant_method
    if chooses_method or direct_reads.reads_experts(model_class, format):
        raise Declined("the model has kernels of its own for its experts")


def _select(
    layer: RoutedExperts,
    setting: Setting,
    make: Callable[[FusedMoEConfig, Setting], FusedMoEMethodBase],
    earlier_causes: list[str],
) -> FusedMoEMethodBase:
    """Have vLLM choose among the known kernels, and record its choice. Raises `Declined`."""
    moe = layer.moe_config
    with expert_kernels.selecting(setting.format, moe) as selection:
        try:
            method = make(moe, setting)
            kernel = vars(method)["experts_cls"]
        except (ValueError, NotImplementedError):
            kernel = None
    if kernel is None:
        where = "here" if moe.moe_backend == "auto" else f"with --moe-backend {moe.moe_backend}"
        unknown = f"no kernel is known to serve {setting.format} experts rightly {where}"
        raise Declined(next(iter(selection.refusals), unknown))
    if moe.moe_parallel_config.enable_eplb and not method.supports_eplb:
        raise Declined(f"vLLM cannot move {setting.format} experts between ranks on this GPU")
    if decision := decisions.find(layer):
        decision.outcome = QuantizedExperts(setting.format, kernel.__name__, *earlier_causes[:1])
    return method
