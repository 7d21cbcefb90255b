"""The first seeds of the sweep. On the testbed, any access outside a kernel's tensors raises."""

import pytest
import torch

from low_bit import DEVICE, long, reference, sweep
from vllm_gemlite.formats.catalog import FORMATS

_ROUND = 24
"""So many seeds take each format in turn."""


@pytest.mark.parametrize("seed", [*range(_ROUND), *long(*range(_ROUND, 4 * _ROUND))])
def test_a_kernel_equals_dequantize_then_multiply(seed):
    case, error = sweep.run(seed)
    if error is None:
        pytest.skip(f"{case.tile} does not fit this GPU")
    assert error < reference.TOLERANCE, case


@pytest.mark.parametrize("name", FORMATS)
def test_the_comparison_would_notice_one_misplaced_scale(name):
    torch.manual_seed(0)
    format = FORMATS[name]
    layer = reference.random_layer(format, torch.float16, 256, 256, group=32)
    x = torch.randn(4, 256).half()
    inputs = reference.quantize_activations(x, format.activations, layer.input_scale)
    scales = layer.scales.clone()
    scales[0, 0] = scales[scales.float() != scales[0, 0].float()][0]
    right, wrong = (
        reference.dequantize(format, layer._replace(scales=s)) for s in (layer.scales, scales)
    )
    errors = [
        reference.error(
            (inputs @ w.T).half().to(DEVICE), x, right, format.activations, layer.input_scale
        )
        for w in (right, wrong)
    ]
    assert errors[0] < reference.TOLERANCE < errors[1]
