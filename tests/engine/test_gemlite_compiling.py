"""What Triton's real compiler makes of the kernels, for GPUs that are not there.

With GEMLITE_LONG set, each test takes in more cards, formats and layers.
"""

import os

import pytest

from low_bit.dry_run import CARDS, ask

LONG = bool(os.environ.get("GEMLITE_LONG"))
ONE_OF_EACH_ARCHITECTURE = ["a100", "a40", "4090", "h100", "b200", "5090"]
WITH_TABLES = [gpu for gpu in CARDS if gpu not in ("b200", "b300", "small-h100")]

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


@pytest.fixture(autouse=True)
def empty_triton_cache(testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.fixture(scope="module")
def released(testbed):
    return ask("start_alone", "h100")


@pytest.mark.parametrize(
    "job",
    [("h100",), ("4090", "float", 32), ("h100", "integer", 64, "pdl")]
    + [
        (gpu, zeros, group)
        for gpu in [*ONE_OF_EACH_ARCHITECTURE, "b300"]
        for zeros in ("integer", "float")
        for group in (32, 128)
        if LONG
    ],
    ids=str,
)
def test_the_int4_kernel_compiles_12_times_at_most_and_never_while_serving(job):
    counts = ask("start_int4", *job)
    print(job, counts)
    assert 0 < counts["compiles for Llama"] <= counts["compiles"] <= 12
    assert counts["compiles while serving"] == 0
    assert counts["most shared memory"] <= 1
    assert not counts["faults"]


def test_released_gemlite_compiles_again_for_each_kind_of_batch_size_and_ours_does_not():
    """The fault that batch-size-variants.patch fixes. Ours has one with masks and one without."""
    ours, released = ask("batch_size_variants", "h100")
    assert ours == 2 < released


def test_every_kernel_compiles_for_sm_80_to_sm_120():
    compiled = ask("every_kernel", "thorough" if LONG else "brief", *ONE_OF_EACH_ARCHITECTURE)
    assert list(compiled) == ["80", "86", "89", "90", "100", "120"]
    for capability, kernels in compiled.items():
        quantizers = QUANTIZERS | (FP8_QUANTIZERS if int(capability) >= 89 else set())
        assert set(kernels) == MATRIX_KERNELS | {f"scale_activations_{each}" for each in quantizers}


def test_weight_only_nvfp4_compiles_with_tall_tiles_on_blackwell():
    """The fault that nvfp4-weight-only.patch fixes."""
    assert ask("every_bucket", "b200", "tallest", "nvfp4.a16") == {"compiles": 4, "faults": []}


@pytest.fixture(scope="module")
def shared_triton_cache(tmp_path_factory):
    """Cards of one architecture have most tiles in common."""
    return tmp_path_factory.mktemp("triton")


@pytest.mark.skipif(not LONG, reason="takes some ten minutes for each card")
@pytest.mark.parametrize("gpu", [gpu for gpu in CARDS if gpu != "small-h100"])
def test_every_format_compiles_for_every_range_of_batch_sizes(
    gpu, shared_triton_cache, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(shared_triton_cache))
    counts = ask("every_bucket", gpu, "all")
    print(gpu, counts)
    assert counts["compiles"] > 100
    assert not counts["faults"]


@pytest.mark.parametrize("gpu", WITH_TABLES if LONG else ["h100"])
def test_a_cold_start_on_llama_8b_does_half_of_gemlites_work_and_leaves_none_for_later(
    tmp_path, gpu, released
):
    counts = ask("start", gpu, tmp_path)
    print(gpu, counts, released)
    assert 0 < counts["compiles"] <= released["compiles"] / 2
    assert counts["benchmarks"] <= released["benchmarks"] / 2
    assert counts["compiles while serving"] == 0
    assert counts["most shared memory"] <= 1


def test_a_shipped_tile_that_exceeds_the_cards_shared_memory_is_not_chosen(tmp_path):
    counts = ask("start", "small-h100", tmp_path, "off", "int8.int8", 1)
    assert counts["too large"] > 0, "This gpu should be too small for some of the H100's tiles."
    assert counts["most shared memory"] <= 1
    assert counts["compiles while serving"] == 0


def test_quantizing_activations_compiles_nothing_while_serving_either():
    formats = ["fp8.fp8_static", "fp8_block.fp8_block", "mxfp8.mxfp8", "mxfp4.mxfp4"] * LONG
    late = ask("serve", "4090", "nvfp4.nvfp4", *formats)
    assert set(late.values()) == {0}, late


def test_the_fixes_leave_the_machine_code_for_llama_8b_as_it_was():
    for gpu in ["h100", "a100", "4090"] if LONG else ["h100"]:
        layers = ask("cost_of_fixes", gpu, 4 if LONG else 1)
        print(gpu, layers)
        assert all(same and length > 100 for length, _, same in layers.values()), layers
