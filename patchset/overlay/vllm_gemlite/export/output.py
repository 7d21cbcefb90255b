"""Write a checkpoint's folder. It gets its name only once it is whole."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file


def check_new(out: Path) -> None:
    if os.path.lexists(out):
        raise ValueError(f"{out} exists. Name a new folder.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which becomes it if all goes well, and else is removed."""
    draft = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        check_new(out)
        draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path, most: int) -> int:
    """Write safetensors files of up to `most` bytes, and their index. Returns the bytes in all."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    total = size = 0
    # Without an index, vLLM would take a side file for a shard.
    has_side_files = any(folder.glob("*.safetensors"))

    def flush() -> None:
        try:
            save_file(held, folder / f".{len(shards)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Cannot write to {folder.parent}: {error}") from error
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > most:
            flush()
            size = 0
        held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
        total += tensor.nbytes
    flush()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        file = file if len(shards) > 1 else "model.safetensors"
        (folder / f".{number}").rename(folder / file)
        # safetensors makes its files private.
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1 or has_side_files:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index)
    return total


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
