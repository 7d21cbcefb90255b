"""Real compilations for GPUs that are not there. Triton checks each kernel, and launches none.

These are jobs for `compiler_process`, since the interpreter must be off.
"""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton.testing
from torch.utils._python_dispatch import TorchDispatchMode

from low_bit import gemlite_alone, reference
from vllm_cpu_testbed import pretend_gpu
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import api, configs, launch, op, shipped_configs, tuning
from vllm_gemlite.gemm.gemlite.problem import DTYPES, Problem
from vllm_gemlite.gemm.int4 import op as int4_op
from vllm_gemlite.gemm.int4 import self_check
from vllm_gemlite.gemm.int4.configs import Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner
from vllm_gemlite.gemm.tuning_cache import TuningCache

LLAMA_8B = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132),
    "a100": ("NVIDIA A100-SXM4-80GB", 80, 108),
    "a40": ("NVIDIA A40", 86, 84),
    "a6000": ("NVIDIA RTX A6000", 86, 84),
    "4090": ("NVIDIA GeForce RTX 4090", 89, 128),
    "6000_ada": ("NVIDIA RTX 6000 Ada Generation", 89, 142),
    "l4": ("NVIDIA L4", 89, 58),
    "l40": ("NVIDIA L40", 89, 142),
    "l40s": ("NVIDIA L40S", 89, 142),
    "5090": ("NVIDIA GeForce RTX 5090", 120, 170),
    "b200": ("NVIDIA B200", 100, 148),
    "b300": ("NVIDIA B300 SXM6 AC", 103, 148),
    "small-h100": ("NVIDIA H100 with a gaming gpu's shared memory", 86, 132),
}

# Formats, with the batch sizes to compile them for. The brief list reaches every kernel.
THOROUGH = dict.fromkeys(FORMATS, (1, 16, 256))
BRIEF = {"uint2.a16": (1, 16, 256), "int8.int8": (1,), "fp8_block.fp8_block": (1,)}
BRIEF |= {"mxfp4.a16": (256,), "mxfp4.mxfp4": (16,), "mxfp8.mxfp8": (16,), "nvfp4.nvfp4": (16,)}

compiled, launched = [], []


def plug_in(gpu):
    class Recording(pretend_gpu.Gpu):
        def launcher_cls(self, _source, metadata):
            return lambda *_: launched.append(metadata)

    gpu = pretend_gpu.installed = Recording(*CARDS[gpu])
    gemlite = api.load()
    triton.runtime.driver.set_active(gpu)
    # What gemlite works out as it is imported.
    gemlite.triton_kernels.utils.GPU_COMPUTE_CAPABILITY = gpu.capability // 10
    gemlite.set_ptx_fp4_pack(False)
    gemlite.auto_detect_ptx_fp4_pack()
    triton.testing.do_bench_cudagraph = lambda call, **_: call() or 1.0
    return gpu


def llama_layer(inputs, outputs, format="uint4.a16", group=128):
    if format == "int8.int8":
        return Operands(torch.empty(outputs, inputs, dtype=torch.int8).T, torch.empty(1, outputs))
    weight = torch.empty(inputs // 8, outputs, dtype=torch.int32)
    return Operands(weight, *torch.empty(2, inputs // group, outputs, dtype=torch.float16))


def every_kernel(gpu, extent):
    """The kernels that a card compiles, on a shape that needs every mask."""
    capability = plug_in(gpu).capability
    for name, batches in BRIEF.items() if extent == "brief" else THOROUGH.items():
        format = FORMATS[name]
        dtypes = [dtype for dtype in DTYPES if format.min_capability(dtype) <= capability]
        for dtype in dtypes[:1] if extent == "brief" else dtypes:
            _launch_each(format, dtype, batches)
    return sorted({kernel.name for kernel in compiled if kernel.asm["cubin"]})


def every_bucket(gpu, extent, *formats):
    """What fails to compile of all that a start tries unless it searches, and how much does not.

    Too much shared memory is no failure: the tuner then goes on to a smaller tile.
    """
    capability, faults = plug_in(gpu).capability, []
    for name, dtype in itertools.product(formats or FORMATS, DTYPES):
        if FORMATS[name].min_capability(dtype) > capability:
            continue
        operands = reference.random_layer(FORMATS[name], dtype, 4096, 1024, 128)
        problem = Problem.of(FORMATS[name], dtype, operands)
        if extent == "tallest":
            tiles = [(1024, configs.default_configs(problem, 1024, device.current())[0])]
        else:
            tiles = [(rows, tile) for rows in tuning.BUCKETS for tile in _tried(problem, rows)]
        for rows, tile in tiles:
            # A batch that fills its tiles gets a kernel without masks.
            for size in {min(rows, 2)} if tile.is_gemv else {1, min(rows, tile.m)}:
                try:
                    launch.multiply(torch.zeros(size, 4096, dtype=dtype), operands, problem, tile)
                except triton.OutOfResources:
                    pass
                except Exception as error:
                    faults.append(f"{problem.name} {tile}: {error}"[-300:])
        if extent != "tallest":
            op.prepare(problem, operands, tuning.Tuner(device.current()))
    return {"compiles": len(compiled), "faults": faults}


def warps_of_smallest_tile(gpu, format):
    """Ask for 8 warps on the fewest weights that a tile can hold, and return how many ran."""
    plug_in(gpu)
    operands = reference.random_layer(FORMATS[format], torch.bfloat16, 256, 64)
    problem = Problem.of(FORMATS[format], torch.bfloat16, operands)
    asked = configs.LaunchConfig(configs.GEMM, m=64, n=1, k=1, warps=8, stages=2)
    tile = configs.clamp_to_problem(asked, problem, 64)
    launch.multiply(torch.zeros(64, 256, dtype=torch.bfloat16), operands, problem, tile)
    return launched[-1].num_warps


def _tried(problem, rows):
    shipped = shipped_configs.nearest_config(problem, rows, device.current())
    return [shipped] if shipped else configs.default_configs(problem, rows, device.current())


def _launch_each(format, dtype, batches):
    gemlite = api.load()
    operands = reference.random_layer(format, dtype, 672, 200, 24 if format.bits == 2 else 96)
    problem = Problem.of(format, dtype, operands)
    for rows in batches:
        tile = configs.default_configs(problem, rows, device.current())[0]
        launch.multiply(torch.zeros(max(rows - 1, 1), 672, dtype=dtype), operands, problem, tile)
    if format.name in ("uint2.a16", "mxfp4.a16"):  # Only gemlite's own users run GEMV.
        config = gemlite_alone.tuner(gemlite, "GEMV", format).configs[0]
        with gemlite_alone.offering(gemlite, "GEMV", format, config):
            gemlite_alone.multiply(
                gemlite, "GEMV", torch.zeros(1, 672, dtype=dtype), format, operands
            )


class Forbidding(TorchDispatchMode):
    """What reads a value on the host, or copies one from it, cannot be captured in a graph."""

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        banned = "_local_scalar_dense|nonzero|lift_fresh|equal|masked_select|unique"
        assert not re.search(banned, function.name()), function
        return function(*args, **kwargs or {})


def start(gpu, cache, mode="fast", format="uint4.a16", layers=4):
    """Prepare Llama-8B's layers as a worker does, then serve batches of many sizes."""
    gpu = plug_in(gpu)
    tuner = tuning.Tuner(device.current(), mode, TuningCache(Path(cache), device.current()))
    model = [llama_layer(*shape, format) for shape in LLAMA_8B[:layers]]
    for operands in model:
        op.prepare(Problem.of(FORMATS[format], torch.float16, operands), operands, tuner)
    at_start = len(compiled)
    launched.clear()
    for operands in model:
        inputs = len(operands.weight) * FORMATS[format].per_word
        for rows in [*range(1, 300), 511, 512, 1000, 1024, 1025, 2048, 8191, 8192]:
            x = torch.empty(rows, inputs, dtype=torch.float16)
            with Forbidding():
                op.run(x, operands, format)
    return {
        "compiles": at_start,
        "benchmarks": tuner.benchmarks,
        "compiles while serving": len(compiled) - at_start,
        "sources": tuner.sources,
        "too large": sum(each.metadata.shared > gpu.shared_memory for each in compiled),
        "most shared memory": max(each.shared for each in launched) / gpu.shared_memory,
    }


def start_int4(gpu, zeros="symmetric", group=128, pdl=False):
    """The same for the int4 kernel. The usual kind of layer gets one of odd width as well."""
    driver = plug_in(gpu)
    tuner = Int4Tuner(device.current(), "fast", pdl=pdl)
    shapes = [*LLAMA_8B, (640, 1001)] if zeros == "symmetric" else LLAMA_8B
    problems = [Int4Problem(torch.bfloat16, n, k, group, zeros) for k, n in shapes]

    def launch_unchecked(sample, multiply, rows):
        multiply(torch.empty(rows, sample.weights.k, dtype=torch.bfloat16), None)

    counts = []
    with mock.patch.object(self_check.Sample, "check", launch_unchecked):
        for problem in problems:
            assert int4_op.prepare(problem, torch.device("cpu"), tuner), tuner.faults
            counts.append(len(compiled))
    for problem in problems:
        weights = self_check.random_weights(problem, torch.Generator())
        for rows in [*range(1, 300), 511, 512, 1000, 1024, 1025, 2048, 8191, 8192]:
            x = torch.empty(rows, problem.k, dtype=torch.bfloat16)
            bias = torch.empty(problem.n + 1, dtype=torch.bfloat16)[1:] if rows % 2 else None
            with Forbidding():
                int4_op.run(x, weights, bias)
    return {
        "compiles for Llama": counts[len(LLAMA_8B) - 1],
        "compiles": counts[-1],
        "compiles while serving": len(compiled) - counts[-1],
        "benchmarks": tuner.benchmarks,
        "faults": tuner.faults,
        "most shared memory": max(each.shared for each in launched) / driver.shared_memory,
    }


def start_alone(gpu, layers):
    """What released gemlite does for the same layers, at one batch size for each of its buckets."""
    plug_in(gpu)
    gemlite, benchmarks = gemlite_alone.released(), []
    bench = triton.runtime.Autotuner._bench

    def counted(autotuner, *args, **kwargs):
        benchmarks.append(None)
        autotuner.do_bench = lambda call, **_: call() or [1.0] * 3
        return bench(autotuner, *args, **kwargs)

    buckets = sorted({gemlite.triton_kernels.utils.get_closest_m(m) for m in range(1, 4097)})
    with mock.patch.object(triton.runtime.Autotuner, "_bench", counted), _compiling_each_once():
        for k, n in LLAMA_8B[:layers]:
            operands = llama_layer(k, n)
            for rows in buckets:
                kernel = gemlite.core.get_matmul_type(rows, 4, False)
                x = torch.empty(rows, k, dtype=torch.float16)
                gemlite_alone.multiply(gemlite, kernel, x, FORMATS["uint4.a16"], operands)
    return {"compiles": len(compiled), "benchmarks": len(benchmarks), "batch sizes": len(buckets)}


def batch_size_variants(gpu):
    """How often one config of one layer is compiled for 1 to 300 rows: ours, and as released."""
    plug_in(gpu)
    format, operands, counts = FORMATS["uint4.a16"], llama_layer(256, 64), []
    problem = Problem.of(format, torch.float16, operands)
    config = configs.default_configs(problem, 16, device.current())[0]
    for gemlite in api.load(), gemlite_alone.released():
        autotuner = gemlite_alone.tuner(gemlite, config.kernel, format)
        compiled.clear()
        with api.fixed_config(autotuner, launch.triton_config(problem, config)):
            for rows in range(1, 301):
                x = torch.empty(rows, 256, dtype=torch.float16)
                gemlite_alone.multiply(gemlite, config.kernel, x, format, operands)
        counts.append(len(compiled))
    return counts


def _compiling_each_once():
    """Triton still asks for each variant, and is given the first. Only the count matters."""
    compile, first = triton.compiler.compile, {}

    def once(source, *args, **kwargs):
        if source.name not in first:
            first[source.name] = compile(source, *args, **kwargs)
        return first[source.name]

    return mock.patch.object(triton.compiler, "compile", once)


def serve(gpu, *formats):
    """How many kernels each format compiles after its warm-up."""
    plug_in(gpu)
    late = {}
    for name in formats:
        format = FORMATS[name]
        operands = reference.random_layer(format, torch.float16, 128, 16, calibrated=False)
        op.prepare(
            Problem.of(format, torch.float16, operands), operands, tuning.Tuner(device.current())
        )
        before = len(compiled)
        for rows in range(1, 140):
            # The last is a slice, whose rows are neither aligned nor adjacent.
            for x in torch.empty(rows, 128).half(), torch.empty(rows, 129).half()[:, 1:]:
                with Forbidding():
                    op.run(x, operands, name)
        late[name] = len(compiled) - before
    return late


def cost_of_fixes(gpu):
    """For each Llama-8B layer and batch size: our instructions and released gemlite's."""
    plug_in(gpu)
    format, counts = FORMATS["uint4.a16"], {}
    both = api.load(), gemlite_alone.released()
    for inputs, outputs in LLAMA_8B:
        operands = llama_layer(inputs, outputs)
        problem = Problem.of(format, torch.float16, operands)
        for rows in 1, 4, 16, 64, 256:
            tile = shipped_configs.nearest_config(problem, rows, device.current())
            x, code = torch.empty(rows, inputs, dtype=torch.float16), []
            for gemlite in both:
                autotuner = gemlite_alone.tuner(gemlite, tile.kernel, format)
                autotuner.configs = [launch.triton_config(problem, tile)]
                launched.clear()
                gemlite_alone.multiply(gemlite, tile.kernel, x, format, operands)
                kernel = next(each for each in compiled if each.metadata.hash == launched[0].hash)
                code.append(_instructions(kernel))
            counts[f"{inputs}x{outputs} M={rows}"] = [*map(len, code), code[0] == code[1]]
    return counts


def _instructions(kernel):
    listing = re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", _disassemble(kernel.asm["cubin"]))
    return [each.strip() for each in listing if not each.startswith("NOP")]


def _disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def record_compilations():
    compile = triton.runtime.JITFunction._do_compile

    def counted(*args, **kwargs):
        compiled.append(compile(*args, **kwargs))
        return compiled[-1]

    triton.runtime.JITFunction._do_compile = counted
