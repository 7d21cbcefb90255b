"""`--quantization PRESET`: choose a format for each layer of a 16-bit checkpoint."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, cast

import torch
from vllm.config import get_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_gemlite.formats.catalog import FORMATS, MIN_CAPABILITY
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite import problem
from vllm_gemlite.layers import decisions, shape
from vllm_gemlite.layers.decisions import Declined
from vllm_gemlite.linear.base import ANY_SHAPE, unsupported_reason
from vllm_gemlite.methods import exemptions, experts, layer_names, names, plugin_env
from vllm_gemlite.methods.load_time import GemLiteLoadTimeLinearMethod
from vllm_gemlite.methods.names import Setting

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.model_executor.models.utils import WeightsMapper

_TOWER_NAMES = {"visual", "vision"}
_ANY_GPU = Gpu("GPU", capability=999, sm_count=0, l2_bytes=0)


class PresetConfig(names.NeedsGemLite, OnlineQuantizationConfig):
    """vLLM wants a class for each name, so `CONFIGS` has a subclass for each preset."""

    preset: ClassVar[str]
    for_any_gpu = False
    """Set when the layers are only planned, and will run elsewhere."""

    def __init__(self, args: QuantizationConfigArgs | None = None, preset: str = "") -> None:
        args, preset = args or QuantizationConfigArgs(), preset or self.preset
        targets = args.targets or {}
        if args.linear or not all(map(names.is_preset, targets.values())):
            raise ValueError(
                f"--quantization {preset} sets the format of linear layers, so "
                "--quantization-config can have only `ignore`, `moe`, and presets in `targets`."
            )
        # vLLM's class insists on one of its own settings. No targets is such a one.
        super().__init__(
            QuantizationConfigArgs(
                moe=args.moe, ignore=args.ignore, targets=None if args.moe else {}
            )
        )
        self._target_presets = {pattern: str(text) for pattern, text in targets.items()}
        self.choose(preset)
        self.skipped = plugin_env.listed(plugin_env.SKIP_MODULES)
        self.layer_names = layer_names.LayerNames()
        # Whole names are understood even if the checkpoint's cannot be listed.
        self.layer_names.add([*args.ignore, *targets])

    def choose(self, preset: str, for_checkpoint: bool = False) -> None:
        """Set the preset for the layers that no target names."""
        self.default = Setting.parse(preset, for_checkpoint)
        self.targets = {
            pattern: Setting.parse(text, for_checkpoint)
            for pattern, text in self._target_presets.items()
        }

    def __reduce__(self) -> tuple[object, ...]:
        """A config is pickled on its way to the workers, and pickle cannot find the subclass."""
        return _blank_config, (self.get_name(),), vars(self)

    @classmethod
    def get_name(cls) -> QuantizationMethods:
        return cast(QuantizationMethods, cls.preset)

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: "PreTrainedConfig | None" = None,
        revision: str | None = None,
    ) -> None:
        if self.ignored_layers or self.targets or self.default.fit == "importance":
            self.learn_names(get_safetensors_params_metadata(model_name, revision=revision))

    def learn_names(self, tensors: Iterable[str]) -> None:
        """Let `ignore` and `targets` match the modules of these tensors of the checkpoint."""
        self.layer_names.add(name.rpartition(".")[0] for name in tensors)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        renamed = {}
        for module in self.layer_names.in_checkpoint:
            if weight := hf_to_vllm_mapper.map_name(f"{module}.weight"):
                renamed[module] = weight.removesuffix(".weight")
        self.layer_names.rename(renamed)

    @property
    def leaves_towers(self) -> bool:
        """The plugin's variable replaces the default, in which two names stand for the towers."""
        return self.skipped is None or bool(_TOWER_NAMES & set(self.skipped))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        takes_experts = isinstance(layer, RoutedExperts) and not self.args.moe
        if isinstance(layer, RoutedExperts) and self._is_ignored(prefix):
            takes_experts = True
        if not (takes_experts or isinstance(layer, LinearBase | ParallelLMHead)):
            return super().get_quant_method(layer, prefix)
        try:
            setting = self.setting_for(layer, prefix)
            return setting and self.method_for(layer, prefix, setting)
        except Declined as cause:
            decisions.note_refusal(str(cause))
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def setting_for(self, layer: torch.nn.Module, prefix: str) -> Setting | None:
        """What the user asked for. None for a head that no target names. Raises `Declined`."""
        target = self._target(layer, prefix)
        if decision := decisions.find(layer):
            decision.target = target
        if isinstance(layer, ParallelLMHead):
            if target is None:
                return None
        elif set(self.skipped or ()) & set(prefix.split(".")) or self._is_ignored(prefix):
            raise Declined("skipped")
        if isinstance(layer, shape.Layer) and (cause := exemptions.of_layer(layer, prefix)):
            raise Declined(cause)
        return self.default if target is None else self.targets[target]

    def method_for(
        self, layer: torch.nn.Module, prefix: str, setting: Setting
    ) -> QuantizeMethodBase:
        """The method that quantizes the layer on this GPU. Raises `Declined`."""
        if isinstance(layer, RoutedExperts):
            return experts.load_time_method(layer, setting)
        assert isinstance(layer, shape.Layer)
        self.check_fit(layer, setting)
        method = GemLiteLoadTimeLinearMethod(setting)
        if method.search:
            spellings = self.layer_names.spellings(prefix, self.packed_modules_mapping)
            method.search.modules = tuple(spellings)
        return method

    def check_fit(self, layer: shape.Layer, setting: Setting) -> None:
        """Raises `Declined` if the shape does not suit, and `ValueError` if no shape would."""
        format, dtype = FORMATS[setting.format], _model_dtype()
        cause = problem.unsupported_reason(format, _ANY_GPU, dtype, ANY_SHAPE)
        if not self.for_any_gpu:
            cause = unsupported_reason(format, dtype, optional=False)
        if cause:
            raise ValueError(f"{cause}.")
        k_and_n = shape.k_and_n(layer)
        if cause := problem.unsupported_reason(format, _ANY_GPU, dtype, k_and_n, setting.group):
            raise Declined(cause)

    def check_patterns(self, layers: Iterable[torch.nn.Module]) -> None:
        """Raise if an entry of `ignore` or `targets` is for none of a whole model's layers."""
        records = [decision for _, decision in decisions.among(layers)]
        matched = set()
        for decision in records:
            shards = layer_names.shards(decision.name, self.packed_modules_mapping)
            for name in decision.name, *shards:
                matched |= self.layer_names.matching(name, self.ignored_layers)
        if unmatched := [pattern for pattern in self.ignored_layers if pattern not in matched]:
            raise ValueError(
                f"`ignore` has {', '.join(unmatched)}, which matches no layer. A pattern must "
                "match a whole name, as *.down_proj does."
            )
        used = {decision.target for decision in records}
        if unused := [pattern for pattern in self.targets if pattern not in used]:
            raise ValueError(
                f"`targets` has {', '.join(unused)}, which chose no layer. A pattern must match "
                "a whole name, as *.down_proj does, and the first one that matches counts."
            )

    def _is_ignored(self, prefix: str) -> bool:
        fused = self.packed_modules_mapping
        shards = self.layer_names.matching_by_shard(prefix, self.ignored_layers, fused)
        if any(shards) and not all(shards):
            raise ValueError("vLLM fuses several matrices into it, and `ignore` has only some.")
        return all(shards)

    def _target(self, layer: torch.nn.Module, prefix: str) -> str | None:
        """The first pattern that matches. A broad one does not mean the head."""
        patterns = list(self.targets)
        if isinstance(layer, ParallelLMHead):
            leaf = prefix.rpartition(".")[2]
            exact = self.layer_names.in_checkpoint.get(prefix, ())
            heads = (name for name in patterns if name in exact or _names_head(name, leaf))
            return next(heads, None)
        fused = self.packed_modules_mapping
        shards = self.layer_names.matching_by_shard(prefix, patterns, fused)
        firsts = [min(matches, key=patterns.index, default=None) for matches in shards]
        if len({self.default if each is None else self.targets[each] for each in firsts}) > 1:
            raise ValueError(
                "vLLM fuses several matrices into it, and `targets` gives them different formats."
            )
        return next(filter(None, firsts), None)


def _names_head(pattern: str, leaf: str) -> bool:
    return any(name and name in pattern for name in ("lm_head", leaf))


def _model_dtype() -> torch.dtype:
    return cast(torch.dtype, get_current_vllm_config().model_config.dtype)


CONFIGS: dict[str, type[PresetConfig]] = {
    preset: type(preset.upper(), (PresetConfig,), {"preset": preset, "__module__": __name__})
    for preset in names.PRESETS
}


def _blank_config(preset: str) -> PresetConfig:
    return CONFIGS[preset].__new__(CONFIGS[preset])
