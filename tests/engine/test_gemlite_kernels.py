"""The gemlite series. On the testbed, any access outside a kernel's tensors raises."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernel_cases
from kernel_cases import KERNELS, VENDORED, int4, int8_blocks, only, tuner

SERIES = Path(__file__).parents[2] / "patchset" / "gemlite"
AWKWARD = {
    "K=576": (int4, 576, 128, 64),
    "N=40": (int4, 128, 40, 64),
    "channelwise": (int4, 160, 64, -1),
    "int8 blocks": (int8_blocks, 384, 64),
}


@pytest.fixture(scope="module")
def ours():
    return importlib.import_module(VENDORED)


@pytest.fixture(scope="module")
def stock(ours, tmp_path_factory):
    """gemlite as released and under its own name: our copy, with the series taken off again."""
    folder = tmp_path_factory.mktemp("stock")
    shutil.copytree(ours.__path__[0], folder / "gemlite", ignore=shutil.ignore_patterns("*.pyc"))
    names = [
        line for line in (SERIES / "series").read_text().splitlines() if line.endswith(".patch")
    ]
    for name in reversed(names):
        env = os.environ | {"GIT_DIR": os.devnull}
        subprocess.run(
            ["git", "apply", "--reverse", SERIES / name], cwd=folder, env=env, check=True
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("gemlite")


def check_every_tile(gemlite, kernel, case):
    torch.manual_seed(0)
    launch, *shape = AWKWARD[case]
    for config in tuner(gemlite, kernel).configs:
        with only(gemlite, kernel, config):
            actual, expected = launch(gemlite, kernel, *shape)
        assert (actual - expected).norm() / expected.norm() < 2e-3, config


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("kernel", KERNELS)
def test_shapes_that_the_tiles_do_not_divide(ours, kernel, case):
    check_every_tile(ours, kernel, case)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        *((kernel, "N=40") for kernel in KERNELS),
        ("GEMM_SPLITK", "K=576"),
        ("GEMM_SPLITK", "channelwise"),
        ("GEMM_SPLITK", "int8 blocks"),
    ],
)
def test_unpatched_gemlite_reads_out_of_bounds(testbed, stock, kernel, case):
    """When this fails after an upgrade of gemlite, drop scale-bounds.patch."""
    with pytest.raises(Exception, match=r"OutOfBounds.*create_masked_load"):
        check_every_tile(stock, kernel, case)


def test_unpatched_gemlite_picks_a_tile_that_cannot_compile(testbed, stock):
    """When this fails after an upgrade of gemlite, drop gemm-tile-size.patch."""
    with pytest.raises(Exception, match="power of 2"):
        check_every_tile(stock, "GEMM", "channelwise")


def test_our_copy_and_an_installed_gemlite_keep_apart(ours, stock):
    for gemlite, namespace in (ours, "vllm_gemlite__vendor_gemlite"), (stock, "gemlite"):
        assert gemlite.forward_functional._namespace == namespace
        assert gemlite.helper.GemLiteLinearTriton is gemlite.GemLiteLinearTriton
        actual, expected = int4(gemlite, "GEMM", 128, 128, 64)
        torch.testing.assert_close(actual.float(), expected, atol=5e-3, rtol=0)


def test_the_patched_kernels_compile_for_real_gpus(testbed, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, kernel_cases.__file__], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    compiled = [
        line.split()[1:] for line in done.stdout.splitlines() if line.startswith("compiled ")
    ]
    assert len({(name, arch) for name, arch, size in compiled if int(size)}) == 3 * len(KERNELS)
