"""Build vLLM's own model on the meta device, and watch where its loader puts each tensor.

So the checkpoint gets just the layers that the preset would take, fused in the same way.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import EngineArgs, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_gemlite.backend import loading
from vllm_gemlite.export.options import Options
from vllm_gemlite.layers import completeness
from vllm_gemlite.methods.presets import PresetConfig

_FACTORIES: set[object] = {torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.randn}


class View(NamedTuple):
    """Part of a tensor's storage."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        """This part of a tensor that is laid out as the one from which the view was taken."""
        return whole.as_strided(self.size, self.stride, whole.storage_offset() + self.offset)


class Copy(NamedTuple):
    name: str | None
    """The checkpoint's tensor. None if the loader computed a new one from it."""
    source: View
    target: View


Copies = Mapping[torch.UntypedStorage, list[Copy]]
"""By the storage of the parameter that they fill."""


class MatricesOnMeta(TorchFunctionMode):
    """Put new matrices on the meta device. Models compute with their scalars and vectors."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _FACTORIES:
            blank = func(*args, **(kwargs or {}) | {"device": "meta", "pin_memory": False})
            if isinstance(blank, torch.Tensor) and blank.dim() > 1:
                return blank
        return func(*args, **kwargs or {})


def configure(folder: Path, options: Options, preset: str | None = None) -> VllmConfig:
    """vLLM's config for serving the folder on one rank, which this process joins."""
    arguments = EngineArgs(
        str(folder),
        quantization=preset,
        quantization_config=(preset and options.quantization_config) or None,
        dtype=options.dtype,  # type: ignore[arg-type]
        trust_remote_code=options.trust_remote_code,
        config_format="hf",
        enforce_eager=True,
        skip_tokenizer_init=not any(folder.glob("tokenizer*")),
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()  # type: ignore[attr-defined]
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        distributed.init_distributed_environment(1, 0, "env://", 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1)
    return config


def build(config: VllmConfig, method: QuantizationConfig) -> Module:
    config = copy.copy(config)
    config.compilation_config.static_forward_context.clear()
    config.quant_config = method
    if isinstance(method, PresetConfig):
        method.for_any_gpu = True
    assert isinstance(config.model_config.dtype, torch.dtype)
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        skip_checkpoint_backend_selection(),
        MatricesOnMeta(),
    ):
        model: Module = initialize_model(config)
    return model


def load(
    model: Module,
    config: VllmConfig,
    tensors: Iterable[tuple[str, torch.Tensor]],
    with_side_files: bool = True,
) -> Copies:
    """Run the model's `load_weights`, quantizing nothing. Raises if anything is left unloaded."""
    for layer in model.modules():
        get_layerwise_info(layer).defer_processing = True
    watcher = _Watcher()
    load_weights: Callable[..., set[str] | None] = model.load_weights  # type: ignore[assignment]
    weights: Iterable[tuple[str, torch.Tensor]] = itertools.starmap(watcher.note, tensors)
    sources = vars(model).get("secondary_weights", ())
    if with_side_files:
        weights = itertools.chain(weights, _side_tensors(sources, config))

    def run() -> set[str] | None:
        with watcher:
            return load_weights(weights)

    with set_current_vllm_config(config), torch.no_grad():
        if sources and not with_side_files:
            run()
        else:
            completeness.load(model, config.model_config, run, watcher.copies)
            loading.check_loaded(model)
    return watcher.copies


def _side_tensors(
    sources: Iterable[DefaultModelLoader.Source], config: VllmConfig
) -> Iterator[tuple[str, torch.Tensor]]:
    """What the model reads from other files than its checkpoint's."""
    loader = DefaultModelLoader(config.load_config)
    for source in sources:
        for name, tensor in loader._get_weights_iterator(source):
            if tensor.dim() > 1:
                tensor = tensor.to("meta")
            yield name, tensor


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: dict[torch.UntypedStorage, str] = {}
        self.copies: dict[torch.UntypedStorage, list[Copy]] = defaultdict(list)

    def note(self, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        self.names[tensor.untyped_storage()] = name
        return name, tensor

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.ops.aten.copy_.default:
            target, source = args[:2]
            name = self.names.get(source.untyped_storage())
            self.copies[target.untyped_storage()].append(
                Copy(name, View.of(source), View.of(target))
            )
            if source.is_meta and source.shape == target.shape:
                return target
        return func(*args, **kwargs or {})
