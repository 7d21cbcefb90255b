"""Refuse to save a running model's tensors where they could not be loaded again.

vLLM saves them as the kernels have rearranged them, and loads them as if they were a checkpoint's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm_gemlite.layers import decisions

if TYPE_CHECKING:
    from vllm.v1.executor import Executor
    from vllm.v1.worker.worker_base import WorkerBase


def check_engine_can_save(executor: Executor) -> None:
    """Raise unless every worker can save.

    They are asked first, since one stage of a pipeline would write while another refuses, and
    since errors from several workers stay queued and spoil the next call.
    """
    _refuse(executor.collective_rpc(_first_converted_layer))


def check_worker_can_save(worker: WorkerBase) -> None:
    """Raise unless this worker can save. For callers that go to the workers directly."""
    _refuse([_first_converted_layer(worker)])


def _first_converted_layer(worker: WorkerBase) -> str | None:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from vllm_gemlite.layers.shape import Layer

    for layer, decision in decisions.among(worker.get_model().modules()):
        at_load = isinstance(layer, Layer | RoutedExperts) and layer.quant_method.uses_meta_device
        if decision.kernel or decision.experts or at_load:
            return decision.name
    return None


def _refuse(layers: Iterable[str | None]) -> None:
    if name := next(filter(None, layers), None):
        raise ValueError(
            f"Cannot save {name}: its weights were converted as they loaded, and vLLM could not "
            "load them again. Nothing was written. A quantized checkpoint can be served as it is. "
            "To save what a preset makes, use `python -m vllm_gemlite quantize`."
        )
