"""vLLM's own load-time methods for experts, with what a preset needs added."""

from collections.abc import Callable
from typing import cast

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.int8 import make_int8_moe_quant_config
from vllm.model_executor.layers.quantization.online import fp8, int8, mxfp4
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from vllm_gemlite.layers import weight_checks
from vllm_gemlite.linear.base import tensor
from vllm_gemlite.methods.names import Setting


class Int8DynamicOnlineMoEMethod(int8.Int8OnlineMoEMethod):
    """The base class leaves the activations in 16 bits."""

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> FusedMoEQuantConfig:
        return make_int8_moe_quant_config(
            self.int8_backend,
            tensor(layer, "w13_scale").unsqueeze(2),
            tensor(layer, "w2_scale").unsqueeze(2),
            w1_bias=tensor(layer, "w13_bias") if self.moe.has_bias else None,
            w2_bias=tensor(layer, "w2_bias") if self.moe.has_bias else None,
            per_act_token_quant=True,
            per_out_ch_quant=True,
        )


_METHODS: dict[str, tuple[type[OnlineMoEMethodBase], dict[str, object]]] = {
    "int8.a16": (int8.Int8OnlineMoEMethod, {}),
    "int8.int8": (Int8DynamicOnlineMoEMethod, {}),
    "fp8.fp8": (fp8.Fp8PtpcOnlineMoEMethod, {}),
    "fp8_block.fp8_block": (fp8.Fp8PerBlockOnlineMoEMethod, {}),
    "mxfp4.a16": (mxfp4.Mxfp4OnlineMoEMethod, {"activation_quant_key": None}),
}


def make(moe: FusedMoEConfig, setting: Setting) -> FusedMoEMethodBase:
    """vLLM's method, which would quantize zeros in place of a missing tensor, with our check."""
    base, options = _METHODS[setting.format]

    def process(method: OnlineMoEMethodBase, layer: torch.nn.Module) -> None:
        assert isinstance(layer, RoutedExperts)
        weight_checks.check_experts(layer)
        base.process_weights_after_loading(method, layer)

    # Models tell methods apart by their names.
    checked = type(base.__name__, (base,), {"process_weights_after_loading": process})
    return cast(Callable[..., FusedMoEMethodBase], checked)(moe=moe, **options)
