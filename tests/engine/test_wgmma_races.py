"""No kernel overwrites the registers of an unfinished `wgmma`, by its machine code for an H100.

`ask` makes that check on all that a job compiles. These jobs reach each kernel that has a `wgmma`.
"""

import itertools

import pytest

from low_bit.compiler_process import BENCHMARKS, JobFailed, ask
from vllm_gemlite.formats.catalog import FORMATS

pytestmark = pytest.mark.usefixtures("testbed")

KERNELS = ["GEMM", "GEMM_SPLITK"]


@pytest.mark.parametrize(
    "layer",
    [("bfloat16", "symmetric", 128), ("float16", "integer", 32, "with PDL")],
    ids=str,
)
def test_the_int4_kernels_default_tiles(layer):
    dtype, zeros, group, *pdl = layer
    assert ask("wgmma.int4_tiles", "default", dtype, zeros, group, bool(pdl)) == 7


def test_the_check_fails_on_the_int4_kernel_without_its_wait():
    """Once it does not, Triton has a ptxas without the fault, and the wait can go."""
    with pytest.raises(JobFailed, match="int4_matmul overwrites a wgmma's operand"):
        ask("wgmma.int4_without_its_wait")


@pytest.mark.long
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("zeros", ["symmetric", "integer", "float"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_tile_that_a_search_tries_for_the_int4_kernel(dtype, zeros, group):
    # How many fit in shared memory depends on the layer.
    assert ask("wgmma.int4_tiles", "all", dtype, zeros, group) >= 20


def test_gemlites_kernels_with_every_format():
    """The formats take the kernels in turn. Those whose weights stay in registers take both."""
    cases = set(zip(FORMATS, itertools.cycle(KERNELS)))
    cases |= set(itertools.product(["mxfp4.a16", "nvfp4.a16"], KERNELS))
    assert ask("wgmma.gemlite_tiles", *sorted(cases)) == len(cases)


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_gemlites_kernels_with_tiles_that_a_search_can_reach(format):
    assert ask("wgmma.random_gemlite_tiles", format, 30) >= 8


MULTIPLY = "HGMMA.64x64x16.F32 R24, R88, gdesc[UR4], R24"
COMMIT = f"{MULTIPLY}, gsb0"
OTHER_GROUP = "QGMMA.64x64x32.F32.E4M3.E4M3 R24, R92, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, {}".format
WRITE = "LOP3.LUT P0, R91, R2, 0xf, RZ, 0xc0, !PT"


@pytest.mark.parametrize(
    ("lines", "is_race"),
    [
        ([COMMIT, WRITE], True),
        ([OTHER_GROUP, "LDS.128 R92, [R2]"], True),
        ([COMMIT, "LDS.128 R84, [R88]", "ISETP.GE.AND P0, PT, R88, R2, PT"], False),
        ([COMMIT, WAIT("0x0"), WRITE], False),
        ([COMMIT, WAIT("0x1"), WRITE], True),
        ([COMMIT, OTHER_GROUP, WAIT("0x1"), WRITE], False),
        ([MULTIPLY, WAIT("0x0"), WRITE], True),
        ([WRITE, COMMIT, "@P0 BRA 0x0", WAIT("0x0")], True),
        ([WRITE, COMMIT, WAIT("0x0"), "@P0 BRA 0x0"], False),
        ([COMMIT, "@P0 BRA 0x30", WAIT("0x0"), WRITE], True),
        ([COMMIT, "@P0 " + WAIT("0x0"), WRITE], True),
        ([COMMIT, "BRA 0x30", WRITE, "EXIT"], False),
    ],
)
def test_the_check_follows_groups_waits_and_branches(monkeypatch, lines, is_race):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import wgmma_races
    from machine_code import MachineCode, parse

    listing = "\n".join(f"/*{16 * number:04x}*/ {line} ;" for number, line in enumerate(lines))
    assert bool(wgmma_races.find(MachineCode(parse(listing), 0, 0))) == is_race
