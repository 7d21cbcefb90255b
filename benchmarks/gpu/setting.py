"""What the programs that time layers share: their options, and the device."""

import argparse
import importlib

import torch

from vllm_gemlite.bench.shapes import LLAMA_8B, Shape


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options.add_argument("--shapes", nargs="+", type=_shape, default=LLAMA_8B, metavar="KxN")
    options.add_argument("--check", action="store_true", help="check each kernel, and time none")
    return options


def choose_device(options: argparse.ArgumentParser, check_only: bool) -> torch.device:
    """The GPU. With none, results can still be checked in the CPU testbed's interpreter."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not check_only:
        options.error("timing needs a GPU. On the CPU testbed, --check runs the rest.")
    importlib.import_module("vllm_cpu_testbed.gemlite_support").install()
    importlib.reload(importlib.import_module("vllm_gemlite.gemm.device"))
    return torch.device("cpu")


def _shape(text: str) -> Shape:
    k, _, n = text.partition("x")
    if not (k.isdigit() and n.isdigit() and int(k) and int(n)):
        raise argparse.ArgumentTypeError(f"{text!r} is not inputs by outputs, such as 4096x6144")
    return Shape(text, int(k), int(n))
