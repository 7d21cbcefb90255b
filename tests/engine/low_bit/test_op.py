"""The torch op: any input, torch.compile, and CUDA graphs."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from low_bit import DEVICE, long, reference, require
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm.gemlite import configs, launch, op
from vllm_gemlite.gemm.gemlite.problem import Problem

SOME = ["uint4.a16", "int8.int8", "fp8_block.fp8_block", "mxfp4.a16", "nvfp4.nvfp4"]


def layer(name, dtype=torch.bfloat16, inputs=128, outputs=16):
    require(name, dtype)
    torch.manual_seed(0)
    operands = reference.random_layer(FORMATS[name], dtype, inputs, outputs, 64, calibrated=False)
    weight = reference.dequantize(FORMATS[name], operands)

    def is_right(actual, x):
        return reference.error(actual, x, weight, FORMATS[name].activations) < reference.TOLERANCE

    return reference.to(DEVICE, operands), is_right


def random(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def test_any_shape_and_stride_of_input():
    operands, is_right = layer("uint4.a16")
    for x in random(128), random(2, 3, 128), random(128, 5).T, random(5, 131)[:, 3:]:
        assert is_right(op.linear(x, operands, "uint4.a16"), x)
    assert op.linear(random(2, 0, 128), operands, "uint4.a16").shape == (2, 0, 16)
    with pytest.raises(ValueError, match="128 input features, not 64"):
        op.linear(random(2, 64), operands, "uint4.a16")


@pytest.mark.parametrize("name", [*SOME, "int8.a16", "fp8.fp8"])
def test_an_input_of_another_type_is_refused(name):
    operands, _ = layer(name)
    others = [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float32]
    if FORMATS[name].packed_integers:
        others.append(torch.float16)
    for dtype in others:
        with pytest.raises(ValueError, match=f"takes .*torch.bfloat16, not {dtype}"):
            op.linear(random(2, 128).to(dtype), operands, name)


def test_a_batch_beyond_32_bit_offsets_is_split():
    operands, is_right = layer("uint4.a16")
    op.linear(x := random(50, 128), operands, "uint4.a16")
    with (
        mock.patch.object(op, "MAX_ELEMENTS", 20 * 128),
        mock.patch.object(launch, "multiply", wraps=launch.multiply) as multiply,
    ):
        assert is_right(op.linear(x, operands, "uint4.a16"), x)
    assert [len(call.args[0]) for call in multiply.call_args_list] == [17, 17, 16]


def test_hundreds_of_partial_sums_lose_nothing_in_bfloat16():
    format = FORMATS["uint4.a16"]
    operands = reference.random_layer(format, torch.bfloat16, 4096, 16, 128)
    problem, x = Problem.of(format, torch.bfloat16, operands), random(1, 4096)
    tile = configs.LaunchConfig(configs.GEMV_REVSPLITK, 1, 16, 8, warps=1)
    actual = launch.multiply(x, reference.to(DEVICE, operands), problem, tile)
    assert reference.error(actual, x, reference.dequantize(format, operands)) < 2


@pytest.mark.parametrize("name", [SOME[0], *long(*SOME[1:])])
def test_torch_compile_traces_one_graph_for_every_batch_size(name, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    operands, is_right = layer(name)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    bias = torch.zeros(16, device=DEVICE).bfloat16()
    traced = torch.compile(
        lambda x: op.linear(x, operands, name, bias), backend=backend, fullgraph=True
    )
    for rows in 3, 17, 70:
        torch._dynamo.mark_dynamic(x := random(rows, 128), 0)
        assert is_right(traced(x), x)
    assert [graph.code.count("vllm_gemlite.linear") for graph in graphs] == [1]
    torch.library.opcheck(
        torch.ops.vllm_gemlite.linear, (x[:3], *operands, name), test_utils="test_faketensor"
    )


@pytest.mark.parametrize("name", SOME)
def test_a_prepared_layer_keeps_no_memory_from_a_call(name):
    """What it kept from within a graph's capture would be overwritten by the next graph."""
    operands, _ = layer(name)
    op.linear(random(1, 128), operands, name)
    made = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                made.append(weakref.ref(result))
            return result

    x = random(33, 128)
    with Noting():
        op.run(x, operands, name)
    gc.collect()
    assert made
    assert not [each() for each in made if each() is not None]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", SOME)
def test_a_cuda_graph_replays_with_new_inputs(name):
    operands, is_right = layer(name, inputs=1024, outputs=256)
    op.linear(random(1, 1024), operands, name)
    for rows in 1, 3, 16, 24, 256:
        x, graph = random(rows, 1024), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = op.linear(x, operands, name)
        for _ in range(2):
            x.copy_(random(rows, 1024))
            graph.replay()
            assert is_right(output, x)
