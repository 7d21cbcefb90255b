"""Transformers' names for a checkpoint's modules, and its loader on the meta device.

Transformers only warns of a tensor that it cannot place, and makes up the weight. So a folder that
it would misread gets an entry in config.json that makes it raise.
"""

import functools
import io
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers.auto import get_hf_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.loading_report import LoadStateDictInfo

from vllm_gemlite.calibration import streaming
from vllm_gemlite.export.plan import Job
from vllm_gemlite.export.source import Source
from vllm_gemlite.export.tracing import View
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.methods import names
from vllm_gemlite.methods.saved_record import Record


class Naming(NamedTuple):
    modules: dict[str, str]
    """By the checkpoint's names."""
    base_prefix: str


class TransformersLoader:
    """For the checkpoints that are made from one original."""

    def __init__(self, original: Source, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self.original, self.dtype, self.trust_remote_code = original, dtype, trust_remote_code

    def naming(self, modules: Iterable[str]) -> Naming:
        """Empty if Transformers cannot build the model. `problem_with` then says why."""
        try:
            model = self._original_model
        except Exception:  # This is the model's own code.
            return Naming({}, "")
        mapping = get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        state, renamed = model.state_dict(), {}
        for module in modules:
            key, converter = core_model_loading.rename_source_key(
                f"{module}.weight", renamings, converters, model.base_model_prefix, state
            )
            if key in state and converter is None:
                renamed[module] = key.removesuffix(".weight")
        return Naming(renamed, model.base_model_prefix)

    def problem_with(
        self, folder: Path, record: Record, blanks: Mapping[str, torch.Tensor]
    ) -> str | None:
        """What it would load worse from `folder` than from the original, or None. May raise."""
        experts = [layer for layer in record.layers.values() if layer.experts]
        if len({FORMATS[layer.format].bits for layer in experts}) > 1:
            return "it takes all experts to have one format"
        before = self._load(self._original_model, None, self.original.blanks)
        after = self._load(*self._build(folder), blanks)
        for verb, keys in (
            ("cannot convert", after.conversion_errors.keys()),
            ("expects another shape of", {key for key, *_ in after.mismatched_keys}),
            ("has no place for", after.unexpected_keys - before.unexpected_keys),
            ("would make up", after.missing_keys - before.missing_keys),
        ):
            if keys:
                return f"it {verb} {min(keys)}"
        return None

    @functools.cached_property
    def _original_model(self) -> PreTrainedModel:
        return self._build(self.original.folder)[0]

    def _build(self, folder: Path) -> tuple[PreTrainedModel, HfQuantizer | None]:
        """The steps of `from_pretrained`, which would put the model in memory."""
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=self.trust_remote_code
        )
        model_class = streaming.model_class(config, str(folder), self.trust_remote_code)
        quantizer, config, _ = get_hf_quantizer(config, None, None, True, {})
        config.dtype = self.dtype
        with ExitStack() as stack, redirect_stderr(io.StringIO()):
            is_quantized = quantizer is not None
            for context in model_class.get_init_context(self.dtype, is_quantized, False, None):
                stack.enter_context(context)
            model = model_class(config)
            if quantizer is not None:
                quantizer.preprocess_model(model=model, dtype=self.dtype, device_map=None)
        return model, quantizer

    def _load(
        self,
        model: PreTrainedModel,
        quantizer: HfQuantizer | None,
        blanks: Mapping[str, torch.Tensor],
    ) -> LoadStateDictInfo:
        mapping: list[Any] = get_model_conversion_mapping(model, None, quantizer)
        config = LoadStateDictConfig(
            dtype=self.dtype, hf_quantizer=quantizer, weight_mapping=mapping
        )
        state = {name: _Slice(blank) for name, blank in blanks.items()}
        info: LoadStateDictInfo
        with redirect_stderr(io.StringIO()):  # Its progress bar.
            info, _ = core_model_loading.convert_and_load_state_dict_in_model(model, state, config)
        return info


class _Slice:
    """Like a slice of a safetensors file, but it stays on its device when it is read."""

    def __init__(self, blank: torch.Tensor) -> None:
        self.blank = blank

    def __getitem__(self, index: object) -> "_Slice":
        return self

    def is_floating_point(self) -> bool:
        return self.blank.is_floating_point()

    def to(self, device: object, dtype: torch.dtype | None) -> torch.Tensor:
        return self.blank.to(dtype=dtype or self.blank.dtype)


def refusal(problem: str, quant_method: str, jobs: list[Job], original: Source) -> dict[str, Any]:
    """The entry for config.json that makes `from_pretrained` raise, quoting the problem."""
    if quant_method == names.HQQ and _are_linear_modules(jobs, original):
        # Only Transformers 5 knows this key.
        advice = "Transformers 5 cannot read hqq's layout. Use Transformers 4, or vllm-gemlite"
        return {"fusion_config": {advice: True}}
    return {"transformers_weights": f"none, since Transformers cannot read this model: {problem}."}


def _are_linear_modules(jobs: list[Job], original: Source) -> bool:
    """Whether each matrix is a whole `nn.Linear` of the original, as Transformers 4 needs."""
    return all(
        matrix.source == f"{matrix.module}.weight"
        and matrix.view == View.of(original.blanks[matrix.source])
        for job in jobs
        for matrix in job.matrices
    )
