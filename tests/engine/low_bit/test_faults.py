"""Each fault that the gemlite series fixes: present in gemlite as released, and gone from ours.

When a fault's first half fails after an upgrade of gemlite, drop the patch that it names.
"""

import contextlib
import copy
import importlib.util
import inspect
from unittest import mock

import pytest
import torch
import triton

from low_bit import DEVICE, gemlite_alone, gpu_present, reference, require
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm.gemlite import activations, api, launch
from vllm_gemlite.gemm.gemlite.problem import Problem

OUT_OF_BOUNDS = "OutOfBounds.*create_masked_load"
WRONG = "wrong by"
# The symptom, then the kernel, format, rows, inputs, outputs and group.
FAULTS = {
    "scale-bounds": [
        (OUT_OF_BOUNDS, "GEMM_SPLITK", "uint4.a16", 16, 576, 128, 64),
        (OUT_OF_BOUNDS, "GEMM_SPLITK", "uint4.a16", 16, 256, 64, -1),
        (OUT_OF_BOUNDS, "GEMM_SPLITK", "fp8_block.fp8_block", 16, 384, 64, -1),
        (OUT_OF_BOUNDS, "GEMM", "uint4.a16", 65, 128, 40, 64),
        (OUT_OF_BOUNDS, "GEMV", "uint4.a16", 1, 128, 40, 64),
        (OUT_OF_BOUNDS, "GEMV_SPLITK", "uint4.a16", 1, 128, 10, 64),
        (OUT_OF_BOUNDS, "GEMV_REVSPLITK", "uint4.a16", 1, 128, 40, 64),
    ],
    "mx-bounds": [
        (OUT_OF_BOUNDS, "GEMM", "mxfp4.a16", 65, 256, 40, -1),
        (OUT_OF_BOUNDS, "GEMM", "mxfp4.a16", 65, 96, 64, -1),
        (OUT_OF_BOUNDS, "GEMM_SPLITK", "mxfp4.a16", 16, 512, 40, -1),
        (OUT_OF_BOUNDS, "GEMV", "mxfp4.a16", 1, 64, 40, -1),
    ],
    "group-tiles": [
        (WRONG, "GEMM_SPLITK", "uint4.a16", 16, 512, 32, 16),
        (WRONG, "GEMM_SPLITK", "uint4.a16", 16, 1536, 32, 96),
        (WRONG, "GEMM", "uint4.a16", 64, 128, 64, 16),
        (WRONG, "GEMM", "uint4.a16", 64, 384, 64, 96),
        ("No valid autotuner configs", "GEMV_REVSPLITK", "uint1.a16", 1, 128, 64, 32),
        ("No valid autotuner configs", "GEMV_REVSPLITK", "uint2.a16", 1, 128, 64, 16),
        ("power of 2", "GEMM", "uint4.a16", 64, 160, 64, -1),
    ],
}
EACH_FAULT = [
    pytest.param(*fault, id="-".join(map(str, [patch, *fault[1:]])))
    for patch, faults in FAULTS.items()
    for fault in faults
]

on_the_testbed = pytest.mark.skipif(DEVICE == "cuda", reason="a real GPU may not survive the fault")


def check(gemlite, kernel, name, rows, inputs, outputs, group):
    torch.manual_seed(0)
    format = FORMATS[name]
    layer = reference.random_layer(format, torch.float16, inputs, outputs, group)
    x = torch.randn(rows, inputs).half()
    actual = gemlite_alone.multiply(
        gemlite, kernel, x.to(DEVICE), format, reference.to(DEVICE, layer)
    )
    error = reference.error(actual, x, reference.dequantize(format, layer), format.activations)
    assert error < reference.TOLERANCE, f"wrong by {error}"


def check_several_tiles(gemlite, kernel, name, *shape):
    configs = gemlite_alone.tuner(gemlite, kernel, FORMATS[name]).configs
    for config in configs[:: 5 if DEVICE == "cpu" else len(configs)]:
        with gemlite_alone.offering(gemlite, kernel, FORMATS[name], config):
            check(gemlite, kernel, name, *shape)


@pytest.mark.parametrize("fault", [pytest.param(p.values[1:], id=p.id) for p in EACH_FAULT])
def test_our_copy_is_right(fault):
    require(fault[1])
    check_several_tiles(api.load(), *fault)


@on_the_testbed
@pytest.mark.parametrize("fault", [pytest.param(p.values, id=p.id) for p in EACH_FAULT])
def test_released_gemlite_is_not(fault):
    with pytest.raises(Exception, match=fault[0]):
        check_several_tiles(gemlite_alone.released(), *fault[1:])


@contextlib.contextmanager
def without_autotuning(gemlite):
    """`set_autotune` reloads the kernels' modules, so put everything back afterwards."""
    with contextlib.ExitStack() as stack, gpu_present():
        config = gemlite.triton_kernels.config
        stack.enter_context(mock.patch.object(config, "AUTOTUNE", copy.copy(config.AUTOTUNE())))
        for kernel in gemlite_alone.KERNELS:
            stack.enter_context(mock.patch.dict(vars(gemlite_alone.module(gemlite, kernel))))
        gemlite.set_autotune(False)
        yield


@on_the_testbed
@pytest.mark.parametrize(
    "case",
    [
        ("GEMV_REVSPLITK", "uint1.a16", 1, 128, 64, 64),
        ("GEMV_SPLITK", "uint8.a16", 1, 256, 16, 64),
        ("GEMV_REVSPLITK", "uint4.a16", 1, 128, 64, 16),
    ],
    ids=["1-bit", "8-bit", "group-16"],
)
def test_default_configs(case):
    with without_autotuning(gemlite_alone.released()), pytest.raises(AssertionError, match=WRONG):
        check(gemlite_alone.released(), *case)
    with without_autotuning(api.load()):
        check(api.load(), *case)


@on_the_testbed
def test_group_tiles_when_a_table_has_the_tile_of_another_scaling():
    case = "GEMV_SPLITK", "fp8_block.fp8_block", 1, 512, 8, -1
    tile = {"BLOCK_SIZE_M": 1, "BLOCK_SIZE_N": 8, "BLOCK_SIZE_K": 512, "GROUP_SIZE_M": 8}
    tile |= {"SPLIT_K": 1, "A_load_order": 0, "dot_prod_mode": 0, "num_warps": 4, "num_stages": 1}
    table = {"GEMV_SPLITK": {"(1, 8, 512, 512, 1, 308)": tile}}
    released, ours = gemlite_alone.released(), api.load()
    with (
        mock.patch.dict(released.core.GEMLITE_TRITON_CONFIG_CACHE, table),
        pytest.raises(AssertionError, match=WRONG),
    ):
        check(released, *case)
    with mock.patch.dict(ours.core.GEMLITE_TRITON_CONFIG_CACHE, table):
        check(ours, *case)


@on_the_testbed
def test_gemv_mx_formats():
    case = "GEMV", "nvfp4.a16", 1, 64, 64, -1
    with pytest.raises(AssertionError, match=WRONG):
        check(gemlite_alone.released(), *case)
    with pytest.raises(NotImplementedError, match="only MXFP4 weights with 16-bit activations"):
        check(api.load(), *case)


@on_the_testbed
def test_fp4_saturation():
    x = torch.tensor([[9, -9, *[1] * 14]]).half()
    ours = activations.quantize(x, "nvfp4", torch.tensor(1 / 448)).values
    assert ours[0, 0] == 0b1111_0111, "6 and -6"

    released = gemlite_alone.released().quant_utils
    thresholds = api.load().quant_utils.thr_pos[None].nan_to_num(posinf=7)
    assert "5.0, 7.0]" in inspect.getsource(released)
    with mock.patch.multiple(
        released, thr_pos={None: thresholds}, GEMLITE_ENABLE_PTX_FP4_PACK=False
    ):
        assert released.scale_activations_nvfp4(x, torch.tensor(448.0))[0][0, 0] == 0b1000, "-0, 0"


@on_the_testbed
def test_fp4_packing():
    """The testbed's GPU is an sm_90."""
    with mock.patch.object(type(triton.knobs.nvidia), "ptxas_blackwell", mock.Mock(version="13.1")):
        assert gemlite_alone.released().auto_detect_ptx_fp4_pack()
        assert not api.load().auto_detect_ptx_fp4_pack()


@on_the_testbed
def test_partial_blocks():
    with pytest.raises(AssertionError, match="K must be divisible"):
        gemlite_alone.released().core.scale_activations_per_block(torch.ones(1, 576), reference.FP8)
    check(api.load(), "GEMM_SPLITK", "fp8_block.fp8_block", 3, 576, 40, -1)


@on_the_testbed
def test_quiet_import():
    def effects(gemlite):
        """Run the modules that had any once more, as if on the third of eight GPUs."""
        devices = set()
        make = lambda *_, device, **__: devices.add(device)  # noqa: E731
        kernels = gemlite.triton_kernels
        with (
            gpu_present(),
            mock.patch.multiple(torch, tensor=make, zeros=make),
            mock.patch.multiple(
                torch.cuda,
                device_count=lambda: 8,
                current_device=lambda: 2,
                is_available=lambda: True,
            ),
            mock.patch("triton.set_allocator") as set_allocator,
        ):
            for module in kernels.utils, kernels.gemv_kernels, gemlite.quant_utils:
                module.__spec__.loader.exec_module(importlib.util.module_from_spec(module.__spec__))
        return len(devices), set_allocator.called

    assert effects(gemlite_alone.released()) == (8, True)
    assert effects(api.load()) == (1, False)


def test_our_copy_and_an_installed_gemlite_keep_apart():
    ours, released = api.load(), gemlite_alone.released()
    format = FORMATS["uint4.a16"]
    layer = reference.random_layer(format, torch.float16, 128, 128, 64)
    x, operands = torch.randn(64, 128).half(), reference.to(DEVICE, layer)
    settings = launch.settings(Problem.of(format, x.dtype, layer), x.dtype)
    for gemlite, namespace in (ours, "vllm_gemlite__vendor_gemlite"), (released, "gemlite"):
        assert gemlite.forward_functional._namespace == namespace
        assert gemlite.helper.GemLiteLinearTriton is gemlite.GemLiteLinearTriton
        config = gemlite_alone.tuner(gemlite, "GEMM", format).configs[0]
        with gemlite_alone.offering(gemlite, "GEMM", format, config):
            tensors = [*operands[:3], torch.ones(())]
            actual = gemlite.forward_functional(
                x.to(DEVICE), None, tensors, [0, *settings.values()][:-1]
            )
        assert reference.error(actual, x, reference.dequantize(format, layer)) < reference.TOLERANCE
