"""In no format does a row's result depend on its batch, beyond the order of a sum."""

import pytest
import torch

from low_bit import DEVICE, int4_sweep, long, reference, require
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import configs, op, tuning
from vllm_gemlite.gemm.int4 import op as int4_op
from vllm_gemlite.gemm.int4.configs import Int4Problem

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, on NaN.

INPUTS, OUTPUTS = 128, 16
EVERY_RANGE = (1, 2, 4, 8, 9, 16, 31, 64, 100, 130, 300)
BATCHES = [
    (torch.bfloat16, (1, 3, 8)),
    *long((torch.bfloat16, EVERY_RANGE), (torch.float16, EVERY_RANGE)),
]
GEMLITE_LAYERS = [*((name, False) for name in FORMATS), ("nvfp4.nvfp4", True)]


@pytest.fixture(autouse=True)
def default_tiles(monkeypatch):
    """Skip the trial launches of every range of batch sizes, which take most of the time."""

    def likeliest(tuner, problem, _operands, rows):
        return configs.default_configs(problem, rows, device.current())[0]

    monkeypatch.setattr(tuning.Tuner, "choose", likeliest)
    monkeypatch.setattr(op, "plans", {})


def rubbish(dtype):
    """Rows such as pad a CUDA graph's batch."""
    huge = torch.randn(INPUTS).to(dtype)
    huge[5] = torch.finfo(dtype).max
    stale_floats = torch.randn(INPUTS // 2).view(dtype)
    stale_codes = torch.randint(256, (2 * INPUTS,), dtype=torch.uint8).view(dtype)
    constants = [torch.full_like(huge, value) for value in (torch.nan, torch.inf, -torch.inf)]
    return torch.stack([huge, *constants, stale_floats, stale_codes])


def results_among_rubbish(layer, row, sizes):
    """The row's result at the start and in the middle of a batch of each size."""
    padding, results = rubbish(row.dtype), []
    for size in sizes:
        for place in {0, size // 2}:
            batch = padding[torch.arange(-place, size - place).sub(1) % len(padding)]
            batch[place] = row
            results.append(layer(batch.to(DEVICE))[place])
    return torch.stack(results)


@pytest.mark.parametrize(("dtype", "sizes"), BATCHES)
@pytest.mark.parametrize(("name", "calibrated"), GEMLITE_LAYERS)
def test_gemlites_kernels_give_a_row_the_same_result_in_any_batch(name, calibrated, dtype, sizes):
    require(name, dtype)
    torch.manual_seed(0)
    format = FORMATS[name]
    layer = reference.random_layer(format, dtype, INPUTS, OUTPUTS, 64, calibrated=calibrated)
    operands, row = reference.to(DEVICE, layer), torch.randn(1, INPUTS).to(dtype)
    results = results_among_rubbish(lambda x: op.linear(x, operands, name), row, sizes)
    weight = reference.dequantize(format, layer)
    for result in results:
        error = reference.error(result[None], row, weight, format.activations, layer.input_scale)
        assert error < reference.TOLERANCE
    # This also tells rounded activations from exact ones in INT8, which the tolerance does not.
    spread = (results.float() - results[0]).norm(dim=1).max() / results[0].float().norm()
    assert spread < torch.finfo(dtype).eps * (0.75 if format.activations == "int8" else 3)


@pytest.mark.parametrize(("dtype", "sizes"), BATCHES)
@pytest.mark.parametrize("zeros", ["symmetric", "integer", "float"])
def test_the_int4_kernel_gives_a_row_the_same_result_in_any_batch(zeros, dtype, sizes):
    torch.manual_seed(0)
    weights, weight = int4_sweep.random_layer(Int4Problem(dtype, OUTPUTS, INPUTS, 64, zeros))
    row = torch.randn(1, INPUTS).to(dtype)
    for result in results_among_rubbish(lambda x: int4_op.linear(x, weights), row, sizes):
        assert int4_sweep.is_right(result[None], row, weight)


@pytest.mark.parametrize("dtype", [torch.float16, *long(torch.bfloat16)])
def test_dynamic_nvfp4_is_as_exact_for_small_rows_as_for_large_ones_beside_them(dtype):
    name = "nvfp4.nvfp4"
    require(name, dtype)
    torch.manual_seed(0)
    layer = reference.random_layer(FORMATS[name], dtype, INPUTS, OUTPUTS, calibrated=False)
    x = torch.randn(INPUTS) * torch.tensor([1, 2**-10, 2**11, 1, 0])[:, None]
    x[3, 0] = 5000
    x = x.to(dtype)
    actual = op.linear(x.to(DEVICE), reference.to(DEVICE, layer), name).cpu()
    weight = reference.dequantize(FORMATS[name], layer)
    assert reference.error(actual, x, weight, "nvfp4") < reference.TOLERANCE
    exact = x.double() @ weight.T
    assert ((actual - exact).norm(dim=1) <= 0.2 * exact.norm(dim=1)).all()
