"""Checkpoints written by the hqq package, or by Transformers 4 with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_gemlite.formats.catalog import MIN_CAPABILITY
from vllm_gemlite.layers.decisions import NO_EXPERTS, Declined
from vllm_gemlite.methods import hqq_metadata, names, packed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.model_executor.layers.quantization import QuantizationMethods
    from vllm.model_executor.models.utils import WeightsMapper


class HQQConfig(names.NeedsGemLite, QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: dict[str, hqq_metadata.Layer] = {}

    @classmethod
    def get_name(cls) -> QuantizationMethods:
        return cast("QuantizationMethods", names.HQQ)

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> HQQConfig:
        return cls()

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: PreTrainedConfig | None = None,
        revision: str | None = None,
    ) -> None:
        self.layers = hqq_metadata.read_layers(model_name, revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.layers = hf_to_vllm_mapper.apply_dict(self.layers)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            if any(f"{prefix}." in f"{name}." for name in self.layers):
                raise Declined(NO_EXPERTS)
            return None
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        if (stored := self._stored(prefix)) is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        group = -1 if stored.group == layer.input_size else stored.group
        return packed.method_for(layer, "hqq", stored.bits, group, symmetric=False, optional=False)

    def _stored(self, prefix: str) -> hqq_metadata.Layer | None:
        if whole := self._find(prefix):
            return whole
        parent, dot, leaf = prefix.rpartition(".")
        parts = self.packed_modules_mapping.get(leaf, [leaf])
        found = {part: self._find(parent + dot + part) for part in parts}
        if len(set(found.values())) > 1:
            each = (
                f"{part} has {f'{it.bits} bits in groups of {it.group}' if it else 'no W_q'}"
                for part, it in found.items()
            )
            raise ValueError(f"vLLM fuses these, so they must be alike, but {', '.join(each)}.")
        return found[parts[0]]

    def _find(self, prefix: str) -> hqq_metadata.Layer | None:
        """vLLM may nest a model one level deeper than the checkpoint does."""
        return self.layers.get(prefix) or self.layers.get(prefix.partition(".")[2])
