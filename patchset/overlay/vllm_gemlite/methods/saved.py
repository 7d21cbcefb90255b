"""Checkpoints that `python -m vllm_gemlite quantize` wrote."""

from collections.abc import Generator, Iterable
from typing import Any, cast

import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from vllm_gemlite.formats import packing
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.layers import shape
from vllm_gemlite.methods import experts, hqq_metadata, hqq_weights, names, saved_record
from vllm_gemlite.methods.integer_experts import SUFFIXES
from vllm_gemlite.methods.packed import GemLitePackedLinearMethod
from vllm_gemlite.methods.presets import PresetConfig
from vllm_gemlite.methods.saved_linear import GemLiteSavedLinearMethod
from vllm_gemlite.methods.saved_record import Record

_Weights = Generator[tuple[str, torch.Tensor], None, None]


class SavedConfig(PresetConfig):
    """The stored layers load as they are. The preset decides for the rest, as it did then."""

    preset = names.SAVED

    def __init__(self, record: Record) -> None:
        super().__init__(QuantizationConfigArgs(**record.options), record.preset)
        self.record, self.skipped = record, record.skipped

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.record,), vars(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SavedConfig":
        return cls(saved_record.read(config))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> QuantizationMethods | None:
        """Naming the checkpoint's own format gets the method that any other one would."""
        if saved_record.KEY not in hf_quant_cfg:
            return None
        preset = saved_record.read(hf_quant_cfg).preset
        if user_quant is None or user_quant.lower() in (preset.partition(":")[0], names.SAVED):
            return cast(QuantizationMethods, names.SAVED)
        return None

    def check_patterns(self, layers: Iterable[torch.nn.Module]) -> None:
        """`quantize` has done that."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        # vLLM puts a draft model one level deeper.
        stored = self.record.layers.get(prefix) or self.record.layers.get(prefix.partition(".")[2])
        if stored and isinstance(layer, RoutedExperts):
            return experts.stored_method(layer, stored.setting)
        if not (stored and isinstance(layer, shape.Layer)):
            return super().get_quant_method(layer, prefix)
        self.check_fit(layer, stored.setting)
        format = FORMATS[stored.format]
        if stored.setting.in_hqq_layout:
            return GemLitePackedLinearMethod("hqq", format.bits, stored.group)
        return GemLiteSavedLinearMethod(format, stored.group)


def convert(weights: Iterable[tuple[str, torch.Tensor]], record: Record) -> _Weights:
    """The checkpoint's tensors, with those in hqq's layout as the layers' methods take them."""
    layers = _HqqLayers(record)
    for name, tensor in hqq_weights.convert(weights, layers):
        module, _, key = name.rpartition(".")
        if key not in hqq_weights.NAMES or not layers.is_expert(module):
            yield name, tensor
        else:
            words = packing.pack(tensor, 4) if key == "qzeros" else tensor
            yield f"{module}.{SUFFIXES[hqq_weights.NAMES.index(key)]}", words.T


class _HqqLayers(dict[str, hqq_metadata.Layer]):
    """The modules in hqq's layout. An expert's, `PARENT.7.up_proj`, is listed by its parent."""

    def __init__(self, record: Record) -> None:
        self.parents: dict[str, hqq_metadata.Layer] = {}
        for stored in record.layers.values():
            if stored.setting.in_hqq_layout:
                layer = hqq_metadata.Layer(FORMATS[stored.format].bits, stored.group)
                table = self.parents if stored.experts else self
                table.update(dict.fromkeys(stored.modules, layer))

    def is_expert(self, module: str) -> bool:
        parent, *rest = module.rsplit(".", 2)
        return parent in self.parents and rest[0].isdecimal()

    def __contains__(self, module: object) -> bool:
        return super().__contains__(module) or self.is_expert(str(module))

    def __missing__(self, module: str) -> hqq_metadata.Layer:
        return self.parents[module.rsplit(".", 2)[0]]
