"""What Triton's real compiler makes of the kernels, for GPUs that are not there."""

from itertools import product

import pytest

from low_bit import long
from low_bit.compiler_process import ask
from low_bit.dry_run import CARDS

pytestmark = pytest.mark.usefixtures("testbed")

ONE_OF_EACH_ARCHITECTURE = ["a100", "a40", "4090", "h100", "b200", "5090"]
WITH_TABLES = [gpu for gpu in CARDS if gpu not in ("b200", "b300", "small-h100")]
OTHER_INT4_LAYERS = [
    [gpu, zeros, group]
    for gpu in [*ONE_OF_EACH_ARCHITECTURE, "b300"]
    for zeros in ("integer", "float")
    for group in (32, 128)
]

MATRIX_KERNELS = {
    *(
        f"{kernel}_{kind}_kernel"
        for kernel in ("gemm", "gemm_splitK", "gemv")
        for kind in ("INT", "MX")
    ),
    *(f"gemv_INT_{split}_kernel" for split in ("revsplitK", "splitK")),
}
QUANTIZERS = {"per_token_triton_v3_kernel", "mxfp4_triton_kernel_v5"}
FP8_QUANTIZERS = {"per_block_triton_v2_kernel", "mxfp8_triton_kernel_v4", "nvfp4_triton_kernel_v5"}


@pytest.mark.parametrize(
    "job",
    [["h100"], *long(["h100", "integer", 64, True], *OTHER_INT4_LAYERS)],
    ids=str,
)
def test_the_int4_kernel_compiles_12_times_at_most_and_never_while_serving(job):
    counts = ask("dry_run.start_int4", *job)
    print(job, counts)
    assert 0 < counts["compiles for Llama"] <= counts["compiles"] <= 12
    assert counts["compiles while serving"] == 0
    assert counts["most shared memory"] <= 1
    assert not counts["faults"]


@pytest.mark.long
@pytest.mark.parametrize(
    "layer",
    [("bfloat16", "symmetric", 32), ("bfloat16", "float", 64), ("float16", "float", 32)],
    ids=str,
)
@pytest.mark.parametrize("gpu", ["a100", "4090", "h100", "b200", "5090"])
def test_every_default_int4_tile_fits_with_no_spills(gpu, layer):
    assert ask("int4_tiles.find_faults", gpu, *layer) == []


def test_released_gemlite_compiles_again_for_each_kind_of_batch_size_and_ours_does_not():
    """The fault that batch-size-variants.patch fixes. Ours has one with masks and one without."""
    ours, released = ask("dry_run.batch_size_variants", "h100")
    assert ours == 2 < released


@pytest.mark.parametrize(
    ("gpu", "extent"),
    [("4090", "brief"), *long(*product(ONE_OF_EACH_ARCHITECTURE, ["thorough"]))],
)
def test_every_kernel_compiles(gpu, extent):
    _, capability, _ = CARDS[gpu]
    quantizers = QUANTIZERS | (FP8_QUANTIZERS if capability >= 89 else set())
    expected = MATRIX_KERNELS | {f"scale_activations_{name}" for name in quantizers}
    assert set(ask("dry_run.every_kernel", gpu, extent)) == expected


def test_weight_only_nvfp4_compiles_with_tall_tiles_on_blackwell():
    """The fault that nvfp4-weight-only.patch fixes."""
    counts = ask("dry_run.every_bucket", "b200", "tallest", "nvfp4.a16")
    assert counts == {"compiles": 4, "faults": []}


@pytest.mark.parametrize(
    ("gpu", "format"),
    [
        ("h100", "mxfp4.fp8"),
        *long(("h100", "mxfp4.mxfp4"), ("h100", "nvfp4.nvfp4"), ("b200", "mxfp4.mxfp4")),
    ],
)
def test_the_smallest_fp4_tile_gets_no_more_warps_than_compile(gpu, format):
    assert ask("dry_run.warps_of_smallest_tile", gpu, format) == 4


@pytest.mark.long
@pytest.mark.parametrize("gpu", [gpu for gpu in CARDS if gpu != "small-h100"])
def test_every_format_compiles_for_every_range_of_batch_sizes(gpu):
    counts = ask("dry_run.every_bucket", gpu, "all")
    print(gpu, counts)
    assert counts["compiles"] > 100
    assert not counts["faults"]


@pytest.mark.parametrize(("gpu", "layers"), [("h100", 1), *long(*product(WITH_TABLES, [4]))])
def test_a_cold_start_on_llama_8b_does_half_of_gemlites_work_and_leaves_none_for_later(
    tmp_path, gpu, layers
):
    released = ask("dry_run.start_alone", "h100", layers)
    counts = ask("dry_run.start", gpu, tmp_path, "fast", "uint4.a16", layers)
    print(gpu, counts, released)
    assert 0 < counts["compiles"] <= released["compiles"] / 2
    assert counts["benchmarks"] <= released["benchmarks"] / 2
    assert counts["compiles while serving"] == 0
    assert counts["most shared memory"] <= 1


@pytest.mark.long
def test_a_shipped_tile_that_exceeds_the_cards_shared_memory_is_not_chosen(tmp_path):
    counts = ask("dry_run.start", "small-h100", tmp_path, "off", "int8.int8", 1)
    assert counts["too large"] > 0, "This gpu should be too small for some of the H100's tiles."
    assert counts["most shared memory"] <= 1
    assert counts["compiles while serving"] == 0


@pytest.mark.parametrize(
    "format",
    [
        "nvfp4.nvfp4",
        *long("fp8.fp8_static", "fp8_block.fp8_block", "mxfp8.mxfp8", "mxfp4.mxfp4"),
    ],
)
def test_quantizing_activations_compiles_nothing_while_serving_either(format):
    assert ask("dry_run.serve", "4090", format) == {format: 0}


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["h100", "a100", "4090"])
def test_the_fixes_leave_the_machine_code_for_llama_8b_as_it_was(gpu):
    launches = ask("dry_run.cost_of_fixes", gpu)
    print(gpu, launches)
    assert all(same and length > 100 for length, _, same in launches.values()), launches
