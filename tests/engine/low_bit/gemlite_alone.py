"""gemlite as its own users call it, with its pruners: our copy, or the one that was released."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from vllm_gemlite.gemm.gemlite import activations, api, launch
from vllm_gemlite.gemm.gemlite.problem import Problem

KERNELS = ["GEMM", "GEMM_SPLITK", "GEMV", "GEMV_SPLITK", "GEMV_REVSPLITK"]
_MODULES = ["gemm", "gemm_splitK", "gemv", "gemv_splitK", "gemv_revsplitK"]
_scratch = []


def unpatch(folder):
    """Write gemlite as released into the folder: our copy, with the series taken off again."""
    series = Path(__file__).parents[3] / "patchset" / "gemlite"
    shutil.copytree(api.FOLDER, folder / "gemlite", ignore=shutil.ignore_patterns("*.pyc"))
    for name in reversed((series / "series").read_text().split()):
        command = ["git", "apply", "--reverse", "--whitespace=nowarn", series / name]
        subprocess.run(command, cwd=folder, env=os.environ | {"GIT_DIR": os.devnull}, check=True)


@cache
def released():
    api.load()
    if not importlib.util.find_spec("gemlite"):
        _scratch.append(tempfile.TemporaryDirectory())
        unpatch(Path(_scratch[0].name))
        with mock.patch("sys.path", [_scratch[0].name, *sys.path]):
            importlib.import_module("gemlite")
    gemlite = sys.modules.get("gemlite") or importlib.import_module("gemlite")
    if not torch.cuda.is_available():  # Its tables are by the GPU's index.
        gemlite.triton_kernels.gemv_kernels.fp4_mapping = {
            None: api.load().triton_kernels.gemv_kernels.fp4_mapping[None]
        }
    return gemlite


def module(gemlite, kernel):
    return getattr(gemlite.triton_kernels, f"{_MODULES[KERNELS.index(kernel)]}_kernels")


def entry(gemlite, kernel):
    return getattr(module(gemlite, kernel), _MODULES[KERNELS.index(kernel)])


def tuner(gemlite, kernel, format):
    return entry(gemlite, kernel).kernel[bool(format.microscaled_group)]


def kernels_for(format):
    if format.microscaled_group:
        return ["GEMM", "GEMM_SPLITK", *["GEMV"] * (format.name == "mxfp4.a16")]
    return KERNELS


@contextlib.contextmanager
def offering(gemlite, kernel, format, config):
    """One configuration, twice, since Triton does not prune a list of one."""
    with mock.patch.multiple(tuner(gemlite, kernel, format), configs=[config] * 2, cache={}):
        yield


def multiply(gemlite, kernel, x, format, operands):
    quantized = activations.quantize(x, format.activations, operands.input_scale)
    settings = launch.settings(Problem.of(format, x.dtype, operands), x.dtype)
    if format.weights == "nvfp4":
        tensor_scale = 1 if quantized.tensor_scale is None else quantized.tensor_scale
        settings["meta_scale"] = operands.weight_scale * tensor_scale
    zeros = operands.weight if operands.zeros is None else operands.zeros
    tensors = quantized.values, operands.weight, operands.scales, zeros, quantized.scales
    output = entry(gemlite, kernel).forward(*tensors, **settings)
    return output if quantized.row_scales is None else output * quantized.row_scales
