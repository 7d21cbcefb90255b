"""Once a worker's models are loaded: get the kernels ready, and say which took what."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger

from vllm_gemlite.layers import state

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's log settings apply to loggers under its own name only.
logger = init_logger(f"vllm.{__name__}")


def start_gemlite(
    config: VllmConfig, device: torch.device | None, models: Iterable[torch.nn.Module | None]
) -> None:
    """Prepare the models' layers. This precedes torch.compile and the capture of CUDA graphs."""
    modules = (module for model in models if model is not None for module in model.modules())
    layers = [module for module in dict.fromkeys(modules) if state.find(module)]
    if not layers and config.kernel_config.linear_backend != "gemlite":
        return
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_gemlite.backend import summary, warm_up

    speaks = get_tensor_model_parallel_rank() == 0
    ready = warm_up.prepare(layers, config, device or torch.device("cpu"), speaks)
    config.kernel_config.gemlite_layers_digest = summary.digest(layers)
    if speaks:
        logger.info("%s", summary.line(layers))
        if ready:
            logger.info("%s", ready)
