"""`A16W4_INT4` at load time: run the model on a little text, to learn which inputs matter."""

import time
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch.nn import Module
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_gemlite.calibration import importance, texts
from vllm_gemlite.calibration.importance import Importance
from vllm_gemlite.calibration.streaming import StreamedModel, first_line
from vllm_gemlite.formats.tensor_files import TensorFiles
from vllm_gemlite.layers import decisions, shape
from vllm_gemlite.methods.search import Searching

logger = init_logger(f"vllm.{__name__}")


def calibrate(model: Module, loader: DefaultModelLoader, config: ModelConfig) -> None:
    """Only the first load counts. A layer that learns nothing is searched alone, and says so."""
    waiting = [
        (layer, decision.name, search)
        for layer, decision in decisions.among(model.modules())
        if isinstance(method := vars(layer).get("quant_method"), Searching)
        and (search := method.search)
        and not search.is_settled
    ]
    if not waiting:
        return
    start = time.monotonic()
    cause = "the text does not reach them under their names"
    try:
        measured = _measure(loader, config, get_layerwise_info(waiting[0][0]).restore_device)
    except Exception as error:  # This is the model's own code, which may also run out of memory.
        measured, cause = Importance({}, {}), f"Transformers cannot run it ({first_line(error)})"
    else:
        logger.info("A16W4_INT4 measured the inputs in %.1f s.", time.monotonic() - start)
    torch.cuda.empty_cache()
    for layer, name, search in waiting:
        if isinstance(layer, RoutedExperts):
            search.settle(_of_experts(layer, name, measured), cause)
        else:
            search.settle(_of_linear(layer, search.modules, measured), cause)


def _measure(loader: DefaultModelLoader, config: ModelConfig, device: torch.device) -> Importance:
    _, files, *_ = loader._prepare_weights(config.model, None, config.revision, True, None)
    tensors, trust = TensorFiles(map(Path, files)), config.trust_remote_code
    with torch.device("cpu"), set_default_torch_dtype(torch.float32):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            config.tokenizer, revision=config.tokenizer_revision, trust_remote_code=trust
        )
        streamed = StreamedModel(config.model, tensors.files, device, trust, config.revision)
        length = streamed.longest_row(importance.LENGTH)
        rows = texts.rows(texts.read(texts.CALIBRATION), tokenizer, importance.ROWS, length)
        return importance.measure(streamed, tensors.read, rows)


def _of_linear(layer: Module, names: Iterable[str], measured: Importance) -> torch.Tensor | None:
    assert isinstance(layer, shape.Layer)
    k, _ = shape.k_and_n(layer)
    first, whole = 0, k
    if isinstance(layer, RowParallelLinear):
        first, whole = layer.tp_rank * k, layer.input_size
    for name in names:
        sums = measured.matrices.get(f"{name}.weight")
        if sums is not None and len(sums) == whole:
            return sums[first : first + k]
    return None


def _of_experts(layer: RoutedExperts, name: str, measured: Importance) -> torch.Tensor | None:
    sums = measured.experts.get(importance.block_of(name))
    if sums is None or len(sums) != layer.moe_config.hidden_dim:
        return None
    return sums
