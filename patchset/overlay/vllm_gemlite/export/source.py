"""The 16-bit checkpoint: its folder, its tensors, and the files that go with them."""

import fnmatch
import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

_OTHER_FORMATS = ["consolidated*", "params.json", "*.gguf", "*.onnx*", "*.h5", "*.msgpack"]
_OTHER_FORMATS += ["*.ot", "*.tflite", "*.pth", "optimizer*", "original/*", "onnx/*", "openvino/*"]
_WEIGHTS = {"model.safetensors": "*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_FOLDERS = ["[0-9]*_*", "additional_chat_templates"]
"""The first are the modules of a Sentence Transformers model."""


def download(model: str, revision: str | None) -> Path:
    """The model's folder. Of a Hub model, only one format of the weights is fetched."""
    if Path(model).is_dir():
        return Path(model)
    import huggingface_hub

    try:
        ignored = [*_OTHER_FORMATS, "*.bin"]
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, ignore_patterns=ignored
        )
        if not any(Path(folder).glob("*.safetensors")):
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns="*.bin")
    except Exception as error:  # The Hub's client and its HTTP library have many kinds.
        raise ValueError(f"{model} is no folder, and the Hub did not give it: {error}") from error
    return Path(folder)


class Source:
    """Files are mapped, not read, so a tensor takes memory only while it is in use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        self.blanks: dict[str, torch.Tensor] = {}
        """Each tensor, with matrices on the meta device. Models compute with the smaller ones."""
        for path in _weight_files(folder):
            for name, tensor in _open(path).items():
                self.files[name] = path
                self.blanks[name] = tensor.to("meta") if tensor.dim() > 1 else tensor.clone()

    def read(self, name: str) -> torch.Tensor:
        return _open(self.files[name], name)[name]

    def copy_other_files(self, out: Path) -> None:
        """The tokenizer, templates, processors' settings, the model's own code, and the like."""
        skipped = [*_OTHER_FORMATS, *_WEIGHTS.values(), "*.index.json", "config.json", ".*"]
        for path in self.folder.iterdir():
            if path.is_dir() and _matches(path, _FOLDERS):
                shutil.copytree(path, out / path.name, copy_function=shutil.copyfile)
            elif path.is_file() and not _matches(path, skipped):
                shutil.copyfile(path, out / path.name)


def _weight_files(folder: Path) -> list[Path]:
    for whole, pattern in _WEIGHTS.items():
        index = folder / f"{whole}.index.json"
        if index.exists():
            try:
                return sorted(
                    {folder / n for n in json.loads(index.read_bytes())["weight_map"].values()}
                )
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"Cannot read {index}: {error!r}") from error
        if found := [each for each in folder.glob(pattern) if not _matches(each, _OTHER_FORMATS)]:
            return sorted(each for each in found if not each.name.startswith("."))
    raise ValueError(f"{folder} has no weights: no {' and no '.join(_WEIGHTS.values())}.")


def _open(path: Path, only: str | None = None) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in ([only] if only else file.keys())}
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"Cannot read {path}, which may be damaged: {error}") from error


def _matches(path: Path, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
