"""Refuse a damaged checkpoint. For quantized models vLLM leaves what is missing uninitialized."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none

from vllm_gemlite.engine import ledger

_E8M0_NAN = 255


def watch(layer: torch.nn.Module, entry: ledger.Entry) -> None:
    """Note each tensor that arrives for the layer, and name the one that does not fit."""
    for name, parameter in layer.named_parameters(recurse=False):
        # vLLM fills a parameter on the meta device later, through a loader that it must know.
        loader = None if parameter.is_meta else getattr(parameter, "weight_loader", None)
        if loader and parameter.numel():
            watcher = _watching(loader, name, entry)
            entry.arrived[name], entry.loaders[name] = False, weakref.ref(watcher)
            setattr(parameter, "weight_loader", watcher)  # noqa: B010


def _watching(loader: Callable[..., Any], name: str, entry: ledger.Entry) -> Callable[..., Any]:
    @functools.wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        entry.arrived[name] = True
        found = f"the checkpoint's {name} is {loaded_weight.dtype} {list(loaded_weight.shape)}"
        # Copying would convert packed bits as if they were numbers.
        other_bits = loaded_weight.is_floating_point() or loaded_weight.itemsize != param.itemsize
        if other_bits and not param.is_floating_point() and name != "weight_shape":
            raise entry.failure(f"{found}, where its config implies {param.dtype}.")
        try:
            # vLLM takes this rank's share of the inputs, and would not notice any left over.
            if (axis := getattr(param, "input_dim", None)) is not None:
                assert loaded_weight.shape[axis] <= param.shape[axis] * getattr(param, "tp_size", 1)
            return loader(param, loaded_weight, *args, **kwargs)
        except (AssertionError, IndexError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise entry.failure(
                f"{found}, which does not fit the {list(param.shape)} that its config implies "
                f"for this layer. {error}"
            ) from error

    return load


def check_complete(layer: torch.nn.Module, entry: ledger.Entry, unused: tuple[str, ...]) -> None:
    """Some loaders, such as `dummy` and `sharded_state`, fill parameters behind our back."""
    if not _tracking() or not any(any(each.arrived.values()) for each in ledger.entries.values()):
        return
    missing = [
        name
        for name, arrived in entry.arrived.items()
        if not arrived and name not in unused and not _has_other_loader(layer, name, entry)
    ]
    if entry.arrived and hasattr(layer, "pop_missing_shards"):
        shards = layer.pop_missing_shards()  # type: ignore[operator]
        missing += [each for each in shards if each.partition(".")[0] not in unused]
    if missing:
        raise entry.failure(f"the checkpoint has no {', '.join(missing)} for it.")


def check_finite(tensors: dict[str, torch.Tensor | None], entry: ledger.Entry) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not _is_finite(name, tensor) and _load_format() != "dummy":
            label = name.replace("_", " ")
            raise entry.failure(f"NaN or infinity in its {label}, read as {tensor.dtype}.")


def _is_finite(name: str, tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return not (tensor.view(torch.uint8) & 0x7F == 0x7F).any()
    if tensor.is_floating_point():
        return bool(tensor.isfinite().all())
    return name != "scales" or not (tensor == _E8M0_NAN).any()


def _has_other_loader(layer: torch.nn.Module, name: str, entry: ledger.Entry) -> bool:
    """A model may replace our loader with one of its own."""
    loader = getattr(getattr(layer, name, None), "weight_loader", None)
    return name in entry.loaders and loader is not entry.loaders[name]()


def _tracking() -> bool:
    config = get_current_vllm_config_or_none()
    extra = config.load_config.model_loader_extra_config if config else None
    return not isinstance(extra, dict) or extra.get("enable_weights_track") is not False


def _load_format() -> str | None:
    config = get_current_vllm_config_or_none()
    return config.load_config.load_format if config else None
