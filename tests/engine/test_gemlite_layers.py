"""Each checkpoint format, layer by layer: fused, with a bias, and as one of two ranks."""

import pytest
import torch

import layers
from low_bit import DEVICE, reference, require
from matrix import sample
from schemes import SCHEMES

INT4 = [f"gptq-v{version}-4-{zeros}" for version in (1, 2) for zeros in ("sym", "asym")]
INT4 += ["awq", "awq-row", "ct-4", "ct-4-row-asym"]


def check(layer, weight, scheme, dtype, shapes, bias=None):
    assert layers.taken_as(layer) == scheme.format
    kind = scheme.format.partition(".")[2]
    scale = scheme.input_scale and torch.tensor(scheme.input_scale, dtype=torch.float32)
    for shape in shapes:
        x = torch.randn(*shape, weight.shape[1], dtype=dtype)
        actual = layer(x.to(DEVICE))[0]
        if bias is not None:
            actual = actual - bias.to(DEVICE)
        assert reference.error(actual, x, weight, kind, scale) < reference.TOLERANCE


ROUTES = [(name, "auto") for name in SCHEMES] + [(name, "gemlite") for name in INT4]
MATRIX = [(*route, dtype) for route in ROUTES for dtype in ("float16", "bfloat16")]
IN_FLOAT16 = ["gptq-v1-4-asym", "gptq-v2-2-sym", "awq", "ct-4-row-asym", "ct-8-asym"]
IN_FLOAT16 += ["ct-int8-tensor", "ct-fp8-tensor-a16", "fp8-static", "fp8-block", "ct-mxfp8"]
IN_FLOAT16 += ["ct-mxfp4-a16", "ct-nvfp4-a16"]
USUAL = [(name, "auto", "float16") for name in IN_FLOAT16]
USUAL += [("ct-4", "auto", "bfloat16"), ("gptq-v2-4-sym", "gemlite", "bfloat16")]


@pytest.mark.parametrize(("name", "kernels", "dtype"), sample(MATRIX, *USUAL))
def test_a_layer_equals_dequantize_then_multiply(name, kernels, dtype):
    torch.manual_seed(0)
    scheme, dtype = SCHEMES[name], getattr(torch, dtype)
    require(scheme.format, dtype)
    head = 128 if "block" in name else 16
    matrices = {
        shard: scheme.write(heads * head, 256, dtype)
        for shard, heads in {"q": 4, "k": 2, "v": 2}.items()
    }
    biases = {shard: torch.randn(len(each[1])).to(dtype) / 2 for shard, each in matrices.items()}
    down_tensors, down_weight = scheme.write(128, 256, dtype)

    with layers.worker(dtype, rank=1, ranks=2, gemlite_kernels=kernels):
        config = layers.quantization(scheme.config)
        qkv, down = layers.qkv(config, 256, head), layers.down(config, 256, 128)
        for shard, (tensors, _) in matrices.items():
            layers.load(qkv, tensors | {"bias": biases[shard]}, shard)
        layers.load(down, down_tensors)

        weight = torch.cat([each.chunk(2)[1] for _, each in matrices.values()])
        bias = torch.cat([each.chunk(2)[1] for each in biases.values()])
        rows = [(3, 2)] if "block" in name else [(1,) if dtype == torch.float16 else (3, 2)]
        check(layers.finish(qkv), weight, scheme, dtype, rows, bias)
        rows = [(5,) if dtype == torch.float16 else (65,)]
        check(layers.finish(down), down_weight.chunk(2, 1)[1], scheme, dtype, rows)
        for layer in qkv, down:
            assert layers.runs_int4(layer) == (name in INT4 and kernels == "auto")


def test_float16_scales_that_the_int4_kernel_would_overflow_go_to_gemlites():
    scheme = SCHEMES["gptq-v2-4-asym"]
    tensors, weight = scheme.write(128, 128, torch.float16)
    for factor, is_int4 in (2**12, True), (2**13, False):
        scales = tensors["scales"] * factor
        assert (scales.max() < 128) == is_int4
        with layers.worker():
            layer = layers.down(layers.quantization(scheme.config), 128, 128)
            layers.load(layer, tensors | {"scales": scales})
            check(layers.finish(layer), weight * factor, scheme, torch.float16, [(40,)])
            assert layers.runs_int4(layer) == is_int4


@pytest.mark.parametrize(
    "name",
    sample([*SCHEMES, "a16w4_int4_hqq", "nvfp4_dynamic"], "fp8-static", "a16w4_int4_hqq"),
)
def test_torch_compile_traces_a_layer_with_no_graph_break(name, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    require("fp8.fp8")
    with layers.worker():
        if scheme := SCHEMES.get(name):
            layer = layers.down(layers.quantization(scheme.config), 128, 128)
            layers.load(layer, scheme.write(128, 128, torch.float16)[0])
        else:
            layer = layers.down(layers.CONFIGS[name](), 128, 128)
            layers.load(layer, {"weight": torch.randn(128, 128)})
        x = torch.randn(5, 128, device=DEVICE)
        expected = layers.finish(layer)(x)[0]
        torch._dynamo.reset()
        traced = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close(traced(x)[0], expected, atol=0.05, rtol=0.01)
