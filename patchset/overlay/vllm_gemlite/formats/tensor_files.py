"""A checkpoint's tensors by name. Files are mapped, so a tensor takes memory only while in use."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.files: dict[str, Path] = {}
        self.blanks: dict[str, torch.Tensor] = {}
        """Each tensor, with matrices on the meta device. Models compute with the smaller ones."""
        for path in paths:
            for name, tensor in _open(path).items():
                self.files[name] = path
                self.blanks[name] = tensor.to("meta") if tensor.dim() > 1 else tensor.clone()

    def read(self, name: str) -> torch.Tensor:
        return _open(self.files[name], name)[name]


def _open(path: Path, only: str | None = None) -> dict[str, torch.Tensor]:
    try:
        if path.suffix != ".safetensors":
            return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in ([only] if only else file.keys())}
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"Cannot read {path}, which may be damaged: {error}") from error
