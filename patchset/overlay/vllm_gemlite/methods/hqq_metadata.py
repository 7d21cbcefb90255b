"""Which layers of a checkpoint hqq quantized, and how.

The tensors are the authority: hqq's own `save_quantized` and `save_to_safetensors` put nothing
about it in config.json.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

PICKLE = "qmodel.pt"
REQUIRED = ("W_q", "scale", "zero", "shape")

_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}
_DTYPES = {"uint8": "U8", "float16": "F16", "bfloat16": "BF16", "float32": "F32"}


class Layer(NamedTuple):
    bits: int
    """Of a place in a packed byte. hqq keeps 1.58 bits in 2, and 5 or 6 in 8."""
    group: int


def is_undeclared_hqq(model: str, revision: str | None) -> bool:
    """Whether hqq wrote the checkpoint. It downloads nothing and never fails."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    try:
        if Path(model).is_dir():
            names = get_safetensors_params_metadata(model)
            if names:
                return any(name.endswith(".W_q") for name in names)
        return file_or_path_exists(model, PICKLE, revision)
    except Exception:
        return False  # Whatever is wrong, loading the model will say.


def read_layers(model: str, revision: str | None) -> dict[str, Layer]:
    """The quantized layers, by name. Raises if there are none, or one cannot be run."""
    tensors = _describe(model, revision)
    marked = (name.rpartition(".") for name in tensors)
    modules = sorted({module for module, _, key in marked if key in ("W_q", "nbits")})
    if not modules:
        raise ValueError(f"{model} has no HQQ weights. To make some, see --quantization.")
    layers = {}
    for module in modules:
        try:
            layers[module] = _layer({key: tensors.get(f"{module}.{key}") for key in REQUIRED})
        except ValueError as error:
            raise ValueError(f"Cannot load {module}: {error}") from None
    return layers


def flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The leaves of a stored value, with dotted names.

    qmodel.pt holds a dictionary for each module. Older ones have another within, `meta`.
    """
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, item in value.items():
        yield from flatten(name if key == "meta" else f"{name}.{key}", item)


def _layer(tensors: dict[str, Any]) -> Layer:
    if missing := [key for key, tensor in tensors.items() if tensor is None]:
        hint = " Quantized scales and zeros are not supported." if "W_q" not in missing else ""
        raise ValueError(f"the checkpoint has no {', '.join(missing)} for it.{hint}")
    packed, scale, zero = (list(tensors[key]["shape"]) for key in ("W_q", "scale", "zero"))
    if tensors["W_q"]["dtype"] not in _BYTES:
        raise ValueError("gemlite needs weights of 1, 2, 4 or 8 bits, not 3.")
    if len(scale) != 2 or scale[1] != 1:
        raise ValueError(f"gemlite needs HQQ's groups along axis 1, and its scale is {scale}.")
    per_byte = scale[0] / packed[0] if len(packed) == 2 and math.prod(packed) else 0
    if per_byte not in (1, 2, 4, 8) or zero != scale:
        raise ValueError(f"its W_q {packed}, scale {scale} and zero {zero} do not agree.")
    # With `view_as_float`, several bytes are stored as one number.
    return Layer(8 // int(per_byte), packed[1] * _BYTES[tensors["W_q"]["dtype"]])


def _header(value: object) -> dict[str, object]:
    import torch

    if not isinstance(value, torch.Tensor):
        return {"dtype": None, "shape": ()}
    return {"dtype": _DTYPES.get(str(value.dtype).removeprefix("torch.")), "shape": value.shape}


def _describe(model: str, revision: str | None) -> dict[str, Any]:
    """The type and shape of each tensor, as a safetensors header gives them."""
    import torch
    from vllm.transformers_utils.config import get_safetensors_params_metadata
    from vllm.transformers_utils.repo_utils import file_or_path_exists, hf_api

    if not file_or_path_exists(model, PICKLE, revision):
        return get_safetensors_params_metadata(model, revision=revision)
    path = Path(model, PICKLE)
    if not path.exists():
        path = Path(str(hf_api().hf_hub_download(model, PICKLE, revision=revision)))
    try:
        modules = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:
        raise ValueError(f"Cannot read {path}, which may be damaged: {error}") from error
    return {
        name: _header(value)
        for module, state in modules.items()
        for name, value in flatten(module, state)
    }
