"""The int4 kernel and its op. On the testbed, any access outside a kernel's tensors raises."""

from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

from low_bit import DEVICE, int4_sweep, long, reference
from low_bit.int4_sweep import is_right, random_layer
from vllm_gemlite.formats import int4
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.int4 import configs, counters, launch, op
from vllm_gemlite.gemm.int4.configs import Int4Problem

SMALL = Int4Problem(torch.bfloat16, 40, 320, 64, "integer")
LARGE = Int4Problem(torch.bfloat16, 4096, 4096, 128, "symmetric")
SEEDS = range(54)
MORE_SEEDS = range(len(SEEDS), 4 * len(int4_sweep.KINDS))

on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def random(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


@pytest.mark.parametrize("seed", [*SEEDS, *long(*MORE_SEEDS)])
def test_the_kernel_is_within_epsilon_of_float64_and_repeats_bit_for_bit(seed):
    try:
        case, (whole, worst), repeats = int4_sweep.run(seed)
    except OutOfResources:
        pytest.skip("this variant does not fit the GPU")
    assert whole < 1, case
    assert worst < 2.5, case
    assert repeats, case


def test_those_seeds_reach_every_tile_and_shapes_that_no_tile_divides():
    cases = [int4_sweep.draw(seed) for seed in SEEDS]
    grids = [case.config.grid(case.rows, case.problem, case.gpu) for case in cases]
    assert {case.config.m for case in cases} == {8, 16, 32, 64, 128} or DEVICE == "cuda"
    assert {case.config.n for case in cases} >= {32, 64, 128}
    assert {case.config.slices for case in cases} == {1, 2, 4, 8}
    assert {1, 2, 3} <= {grid.parts for grid in grids}
    assert any(0 < grid.split_tiles * grid.parts < grid.programs for grid in grids)
    assert any(
        grid.parts > 1 and case.rows > case.config.m
        for case, grid in zip(cases, grids, strict=True)
    )
    assert any(case.problem.k % 16 and case.problem.n % 2 for case in cases)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_default_tile_takes_symmetric_groups_of_32_with_scales_of_both_signs(dtype):
    gpu = device.current()
    weights, weight = random_layer(Int4Problem(dtype, 24, 160, 32, "symmetric"))
    assert weights.scales.min() < 0 < weights.scales.max()
    assert int4.can_hold(int4.unrepack(weights))
    x = random(3, 160).to(dtype)
    for config in {config for rows in configs.BUCKETS for config in configs.defaults(rows, gpu)}:
        assert is_right(launch.multiply(x, weights, None, config, gpu), x, weight), config


def test_a_batch_of_more_than_one_band_of_tiles_has_each_tile_once():
    weights, weight = random_layer(Int4Problem(torch.bfloat16, 136, 128, 128, "symmetric"))
    config, x = configs.Int4Config(8, programs_per_sm=0), random(8 * 11 - 3, 128)
    assert is_right(launch.multiply(x, weights, None, config, device.current()), x, weight)


def test_the_comparison_would_notice_one_misplaced_zero_point():
    weights, weight = random_layer(SMALL)
    x = random(4, SMALL.k)
    assert is_right(op.linear(x, weights), x, weight)
    weights.zeros[0, 0] ^= 1
    assert not is_right(op.linear(x, weights), x, weight)


@pytest.mark.parametrize(("dtype", "zeros", "group"), int4_sweep.KINDS[::2])
def test_the_layout_loses_nothing_and_the_plain_reference_reads_it(dtype, zeros, group):
    weights, weight = random_layer(Int4Problem(dtype, 136, 384 + max(group, 8), group, zeros))
    assert torch.equal(reference.dequantize(int4_sweep.FORMAT, int4.unrepack(weights)), weight)
    parts = [int4.dequantize(weights, *span) for span in ((0, 48), (48, 999))]
    torch.testing.assert_close(torch.cat(parts).cpu(), weight.float())


def test_the_layout_is_no_larger_than_the_checkpoint():
    weights, _ = random_layer(Int4Problem(torch.float16, 256, 512, 128, "integer"))
    assert [each.nbytes for each in weights[:3]] == [256 * 512 // 2, 256 * 4 * 2, 256 * 4 // 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [3, 70])
def test_tiny_and_huge_scales_neither_underflow_nor_overflow(dtype, rows):
    weights, weight = random_layer(Int4Problem(dtype, 16, 128, 128, "symmetric"))
    config = configs.defaults(8 if rows == 3 else 256, device.current())[0]
    tiny, huge = {torch.float16: (2.0**-14, 2.0**6), torch.bfloat16: (2.0**-60, 2.0**26)}[dtype]
    for scale, size in (tiny, 2.0**8), (huge, 2.0**-8):
        unit_weight = weight / weights.scales[0, :16, None].cpu()
        scaled = weights._replace(scales=torch.full_like(weights.scales, scale))
        x = (torch.randn(rows, 128) * size).to(DEVICE, dtype)
        actual = launch.multiply(x, scaled, None, config, device.current())
        assert is_right(actual, x, unit_weight * scale)
        assert int4.can_hold(int4.unrepack(scaled))
    too_large = weights._replace(scales=torch.full_like(weights.scales, -2 * huge))
    assert not int4.can_hold(int4.unrepack(too_large))


def test_any_shape_and_stride_of_input_and_bias():
    weights, weight = random_layer(SMALL)
    bias = random(81)[1::2]
    for x in random(320), random(2, 3, 320), random(320, 5).T, random(5, 323)[:, 3:]:
        assert is_right(op.linear(x, weights, bias), x, weight, bias)
    assert op.linear(random(2, 0, 320), weights).shape == (2, 0, 40)
    with pytest.raises(ValueError, match="320 input features, not 64"):
        op.linear(random(2, 64), weights)
    with pytest.raises(ValueError, match=r"takes torch\.bfloat16, not torch\.float16"):
        op.linear(random(2, 320).half(), weights)


def test_a_repeated_call_reuses_its_launch_and_follows_weights_that_change_or_move():
    """As after a reload, offloading or sleep. A buffer of offloaded weights may be misaligned."""
    (weights, weight), (others, other_weight) = random_layer(SMALL), random_layer(SMALL)
    x, bias = random(3, 320), random(40)
    assert is_right(op.linear(x, weights), x, weight)

    def misaligned(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    moved = int4.Int4Weights(*map(misaligned, others[:3]), *others[3:])
    kept = op.plans[SMALL].launch_for(3, x.device)
    with mock.patch.object(kept, "_run", wraps=kept._run) as run:
        assert is_right(op.linear(x, others, bias), x, other_weight, bias)
        assert is_right(op.linear(misaligned(x), moved), x, other_weight)
        for tensor, reloaded in zip(weights[:3], others[:3], strict=True):
            tensor.copy_(reloaded)
        assert is_right(op.linear(x, weights), x, other_weight)
    assert run.call_count == 3
    assert not any(
        tensor.data_ptr() % 16 for call in run.call_args_list for tensor in call.args[:4]
    )


def test_a_kept_launch_takes_the_stream_and_the_counters_of_each_call():
    x, (weights, _) = random(3, 320), random_layer(SMALL)
    gpu = device.current()
    kept = launch.Launch(SMALL, 3, configs.defaults(8, gpu)[0], gpu, x.device)
    with mock.patch.object(kept, "_run") as run:
        for stream, capturing in (1, False), (2, False), (2, True), (2, True):
            with (
                mock.patch.object(counters, "current_stream", return_value=stream),
                mock.patch.object(counters, "is_capturing", return_value=capturing),
            ):
                kept(x, weights, None)
    assert [call.kwargs["stream"] for call in run.call_args_list] == [1, 2, 2, 2]
    scratch = [tensor.data_ptr() for call in run.call_args_list for tensor in call.args[5:8]]
    assert len(set(scratch)) == len(scratch)


def test_a_plan_keeps_launches_apart_by_device_and_only_so_many(monkeypatch):
    gpu = device.current()
    plan = op.Plan(SMALL, gpu, [configs.defaults(rows, gpu)[0] for rows in configs.BUCKETS])
    monkeypatch.setattr(op, "Launch", lambda *_: object())
    first, second = torch.device("cuda", 0), torch.device("cuda", 1)
    kept = plan.launch_for(1, first)
    assert plan.launch_for(1, first) is kept is not plan.launch_for(1, second)
    for rows in range(2, 2000):
        plan.launch_for(rows, first)
    assert plan.launch_for(1, first) is not kept


def test_a_batch_beyond_32_bit_offsets_is_split():
    weights, weight = random_layer(SMALL)
    op.linear(x := random(50, 320), weights)
    with (
        mock.patch.object(configs, "most_rows", return_value=20),
        mock.patch.object(op.plans[SMALL], "launch_for", wraps=op.plans[SMALL].launch_for) as asked,
    ):
        assert is_right(op.linear(x, weights), x, weight)
    assert [call.args[0] for call in asked.call_args_list] == [17, 17, 16]
    for n, k in (128256, 4096), (8, 28672), (8, 8):
        assert (configs.most_rows(n, k) + 127) * max(n, k) + 128 < 2**31


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("rows", [4, 40])
def test_rubbish_in_the_rows_that_pad_a_batch_spoils_no_other(rows):
    weights, weight = random_layer(SMALL)
    x = random(rows, 320)
    x[2], x[3:] = torch.nan, torch.inf
    assert is_right(op.linear(x, weights)[:2], x[:2], weight)
    assert is_right(op.linear(x[:2], weights), x[:2], weight), "Nor does it linger."


def test_torch_compile_traces_one_graph_for_every_batch_size(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    (weights, weight), bias, graphs = random_layer(SMALL), random(40), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    traced = torch.compile(lambda x: op.linear(x, weights, bias), backend=backend, fullgraph=True)
    for rows in 3, 17, 70:
        torch._dynamo.mark_dynamic(x := random(rows, 320), 0)
        assert is_right(traced(x), x, weight, bias)
    assert [graph.code.count("vllm_gemlite.int4_linear") for graph in graphs] == [1]
    torch.library.opcheck(
        torch.ops.vllm_gemlite.int4_linear, (x[:3], bias, *weights), test_utils="test_faketensor"
    )


def addresses(tensor):
    return set(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, tensor.itemsize))


def test_launches_that_can_overlap_share_no_counter():
    """Two streams, and launches in graphs: more of those than there are counters in reserve."""
    where, taken = torch.device(DEVICE), []
    counters.reset()
    for stream in 1, 2:
        with mock.patch.object(counters, "current_stream", return_value=stream):
            taken.append(counters.take(64, where))
            assert counters.take(8, where) is taken[-1]
    with mock.patch.object(counters, "is_capturing", return_value=True):
        taken += [counters.take(100_000, where) for _ in range(4)]
    assert not any(each.any() for each in taken)
    assert len(set().union(*map(addresses, taken))) == sum(map(len, taken))


def test_a_graphs_counters_outlive_a_reset_unless_the_graph_was_only_for_timing():
    where = torch.device(DEVICE)

    def capture():
        counters.take(1, where)  # As the warm-up before any capture does.
        with mock.patch.object(counters, "is_capturing", return_value=True):
            return torch.multiprocessing.reductions.StorageWeakRef(
                counters.take(8, where).untyped_storage()
            )

    counters.reset()
    with counters.short_lived_graphs():
        timed = capture()
    served = capture()
    counters.reset()
    assert timed.expired()
    assert not served.expired()


@on_a_gpu
@pytest.mark.parametrize("problem", [SMALL, LARGE], ids=["small", "large"])
def test_cuda_graphs_replay_with_new_inputs_and_padding(problem):
    weights, weight = random_layer(problem)
    op.linear(random(1, problem.k), weights)
    for rows in 1, 8, 16, 24, 64, 512:
        x, graph = random(rows, problem.k), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = op.linear(x, weights)
        for used in rows, (rows + 1) // 2, rows:
            x.fill_(torch.nan)[:used] = random(used, problem.k)
            graph.replay()
            assert is_right(output[:used], x[:used], weight)


@on_a_gpu
@pytest.mark.parametrize("from_graphs", [False, True], ids=["eager", "graphs"])
def test_two_streams_at_once_give_the_bits_of_one(from_graphs):
    weights, _ = random_layer(LARGE)
    inputs = [random(16, LARGE.k) for _ in range(2)]
    alone = [op.linear(x, weights) for x in inputs]
    streams, graphs = (
        [torch.cuda.Stream() for _ in inputs],
        [torch.cuda.CUDAGraph() for _ in inputs],
    )
    outputs = [[], []]
    torch.cuda.synchronize()
    if from_graphs:
        for x, graph, own in zip(inputs, graphs, outputs, strict=True):
            with torch.cuda.graph(graph):
                own += [op.linear(x, weights) for _ in range(100)]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # So that the launches queue up, and then overlap.
    for _ in range(5 if from_graphs else 100):
        for x, stream, graph, own in zip(inputs, streams, graphs, outputs, strict=True):
            with torch.cuda.stream(stream):
                if from_graphs:
                    graph.replay()
                else:
                    own.append(op.linear(x, weights))
    torch.cuda.synchronize()
    for expected, own in zip(alone, outputs, strict=True):
        assert all(torch.equal(each, expected) for each in own)
