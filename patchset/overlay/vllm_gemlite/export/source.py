"""The 16-bit checkpoint: its folder, its tensors, and the files that go with them."""

import fnmatch
import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vllm_gemlite.formats.tensor_files import TensorFiles

_OTHER_FORMATS = ["consolidated*", "params.json", "*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.ot"]
_OTHER_FORMATS += ["*.tflite", "model*.pth", "original/*", "onnx/*", "openvino/*", "coreml/*"]
_OTHER_FORMATS += ["metal/*", "optimizer*", "checkpoint-*/*"]
"""The same weights again, and the state of their training."""
_SHARDS = ["model.safetensors*", "model-*.safetensors", "pytorch_model*.bin*"]
_SETTINGS_KEYS = ("quantization_config", "compression_config", "quantization")
_SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "qmodel.pt")
_QUANTIZED_TENSORS = (".weight", ".weight_packed", ".qweight", ".W_q")


def download(model: str, revision: str | None) -> Path:
    """The model's folder. Of a Hub model, only one format of the weights is fetched."""
    if Path(model).is_dir():
        return Path(model)
    import huggingface_hub

    try:
        ignored = [*_OTHER_FORMATS, "pytorch_model*.bin"]
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, ignore_patterns=ignored
        )
        if not _safetensors_files(Path(folder)):
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns="*.bin")
    except Exception as error:  # The Hub's client and its HTTP library have many kinds.
        raise ValueError(f"{model} is no folder, and the Hub did not give it: {error}") from error
    return Path(folder)


def read_headers(model: str, revision: str | None) -> tuple[Path, dict[str, torch.Tensor]]:
    """The model's folder and its `Source.blanks`. Of a Hub model, no weights are fetched."""
    if Path(model).is_dir():
        read_config(Path(model))
        return Path(model), Source(Path(model)).blanks
    import huggingface_hub

    try:
        wanted = ["*.json", "*.py", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_FORMATS
        )
        headers = huggingface_hub.get_safetensors_metadata(model, revision=revision)
    except Exception as error:  # The Hub's client and its HTTP library have many kinds.
        raise ValueError(
            f"{model} is no folder, and the Hub did not give its safetensors' headers: {error}"
        ) from error
    read_config(Path(folder))
    blanks = {}
    for header in headers.files_metadata.values():
        for name, stated in header.tensors.items():
            dtype = safetensors.torch._getdtype(stated.dtype)
            blanks[name] = torch.empty(stated.shape, dtype=dtype, device="meta")
            if len(stated.shape) < 2:
                blanks[name] = torch.ones(stated.shape, dtype=dtype)
    return Path(folder), blanks


def read_config(folder: Path) -> dict[str, Any]:
    """Its config.json. Raises if that, or a file beside it, says that the model is quantized."""
    try:
        document = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {folder / 'config.json'}: {error}") from error
    sections = [document, *(value for value in document.values() if isinstance(value, dict))]
    signs = [key for key in _SETTINGS_KEYS for section in sections if section.get(key)]
    signs += [name for name in _SETTINGS_FILES if (folder / name).exists()]
    if signs:
        raise _quantized_already(folder, f"it has {signs[0]}")
    return document


def check_unquantized(folder: Path, blanks: dict[str, torch.Tensor]) -> None:
    """Raise if the tensors are quantized, though no file says so."""
    for name, blank in blanks.items():
        is_wide_float = blank.is_floating_point() and blank.itemsize > 1
        if name.endswith(_QUANTIZED_TENSORS) and blank.dim() > 1 and not is_wide_float:
            raise _quantized_already(folder, f"{name} is {blank.dtype}")


def _quantized_already(folder: Path, sign: str) -> ValueError:
    return ValueError(f"{folder} is quantized already: {sign}. Start from its 16-bit original.")


class Source(TensorFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(_weight_files(folder))
        self.folder = folder

    def copy_other_files(self, out: Path) -> None:
        """The tokenizer, the model's own code, side files, adapters, and whatever else is there."""
        skipped = [*_OTHER_FORMATS, *_SHARDS, "config.json"]
        shards = set(self.files.values())
        for parent, folders, files in os.walk(self.folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in files if not name.startswith(".")):
                relative = path.relative_to(self.folder)
                if path not in shards and not _matches(relative.as_posix(), skipped):
                    (out / relative).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, out / relative)


def _weight_files(folder: Path) -> list[Path]:
    for whole, unindexed in (
        ("model.safetensors", _safetensors_files(folder)),
        ("pytorch_model.bin", sorted(folder.glob("pytorch_model*.bin"))),
    ):
        index = folder / f"{whole}.index.json"
        if index.exists():
            try:
                return sorted(
                    {folder / n for n in json.loads(index.read_bytes())["weight_map"].values()}
                )
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"Cannot read {index}: {error!r}") from error
        if unindexed:
            return unindexed
    raise ValueError(f"{folder} has no weights: no *.safetensors and no pytorch_model*.bin.")


def _safetensors_files(folder: Path) -> list[Path]:
    """Beside files with the usual names, the others are side files."""
    skipped = [*_OTHER_FORMATS, ".*", "adapter_*"]
    paths = sorted(
        path for path in folder.glob("*.safetensors") if not _matches(path.name, skipped)
    )
    return [path for path in paths if _matches(path.name, _SHARDS)] or paths


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
