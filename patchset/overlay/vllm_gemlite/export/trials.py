"""Try a checkpoint on each program's own loader, with its matrices on the meta device."""

import copy
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from vllm_gemlite.export import tracing
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.source import Source
from vllm_gemlite.export.transformers_loader import TransformersLoader
from vllm_gemlite.layers import decisions
from vllm_gemlite.methods import saved, saved_record
from vllm_gemlite.methods.saved_record import Record

THIS_WHEEL, STOCK_VLLM, TRANSFORMERS = "this wheel", "stock vLLM", "Transformers 5"

_Blanks = Mapping[str, torch.Tensor]
_CHOOSES_KERNEL = re.compile(r"(init|choose)_\w+_kernel")
_LONGEST_CAUSE = 600


class Reader(NamedTuple):
    program: str
    problem: str | None
    """Why it cannot read the checkpoint. None if it can."""


def try_folder(
    folder: Path, described: dict[str, Any], transformers: TransformersLoader, options: Options
) -> list[Reader]:
    """`described` is its `quantization_config`. Raises `ValueError` if we cannot load it."""
    blanks = Source(folder).blanks
    config = tracing.configure(folder, options)
    record = saved_record.read(described)
    if problem := try_this_wheel(config, record, blanks):
        raise ValueError(f"vLLM would not load the result, so nothing was written. {problem}")
    readers = [Reader(THIS_WHEEL, None)]
    if described["quant_method"] != "compressed-tensors":
        problem = f"no loader for the format {described['quant_method']}"
        return [*readers, Reader(STOCK_VLLM, problem), Reader(TRANSFORMERS, problem)]
    readers.append(Reader(STOCK_VLLM, _try_stock_vllm(config, described, blanks)))
    try:
        problem = transformers.problem_with(folder, record, blanks)
    except Exception as error:  # This is the model's own code.
        problem = cause(error)
    return [*readers, Reader(TRANSFORMERS, problem)]


def try_this_wheel(
    config: VllmConfig, record: Record, blanks: _Blanks, with_side_files: bool = True
) -> str | None:
    """What goes wrong, or None."""
    method = saved.SavedConfig(record)
    method.learn_names(blanks)
    try:
        model = tracing.build(config, method)
        copies = tracing.load(model, config, saved.convert(blanks.items(), record), with_side_files)
    except Exception as error:  # This is the model's own code.
        return cause(error)
    return _partly_filled(model, record, copies)


def cause(error: Exception) -> str:
    text = repr(error)
    if isinstance(error, ValueError):
        text = str(error)
    if len(text) > _LONGEST_CAUSE:
        return f"{text[:_LONGEST_CAUSE]}..."
    return text


def _partly_filled(model: Module, record: Record, copies: tracing.Copies) -> str | None:
    for layer, decision in decisions.among(model.modules()):
        for name, parameter in layer.named_parameters(recurse=False):
            if decision.name in record.layers and parameter.dim() > 1 and "shape" not in name:
                filled = (part.target.size for part in copies.get(parameter.untyped_storage(), []))
                if sum(map(math.prod, filled)) < parameter.numel():
                    return f"The {name} of {decision.name} is not filled."
    return None


def _try_stock_vllm(config: VllmConfig, described: dict[str, Any], blanks: _Blanks) -> str | None:
    """vLLM's own method for compressed-tensors, which this wheel has too."""
    try:
        with _without_kernels():
            method = CompressedTensorsConfig.from_config(copy.deepcopy(described))
            tracing.load(tracing.build(config, method), config, blanks.items())
    except Exception as error:  # This is the model's own code.
        return cause(error)
    return None


@contextmanager
def _without_kernels() -> Iterator[None]:
    """A scheme chooses a kernel for this machine as it makes its weights. It will run elsewhere."""
    kernel = mock.MagicMock(__name__="AnyKernel")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(CompressedTensorsConfig, "_check_scheme_supported"))
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{schemes.__name__}."):
                for function in filter(_CHOOSES_KERNEL.fullmatch, list(vars(module))):
                    stack.enter_context(mock.patch.object(module, function, return_value=kernel))
        yield
